//! Lays chunks out as a file, and ends it with the page index and the footer.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::{BoundaryOrder, Encoding, EncodingMask, PageType, Type};
use parquet::data_type::{ByteArray, FixedLenByteArray};
use parquet::file::metadata::{
    ColumnChunkMetaData, ColumnIndexBuilder, FileMetaData, OffsetIndexBuilder, PageEncodingStats,
    ParquetMetaData, ParquetMetaDataBuilder, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::file::properties::EnabledStatistics;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::file::writer::TrackedWrite;

use super::{Bounds, Chunk, ChunkMeta, DictionaryKind, Layout, Leaf};

const MAGIC: Bytes = Bytes::from_static(b"PAR1");

/// One chunk for each leaf. A chunk whose bytes are already in the file has only its description.
#[derive(Clone, Debug)]
pub struct RowGroup {
    pub rows: u64,
    pub chunks: Vec<Chunk>,
}

impl RowGroup {
    pub fn stored_size(&self) -> u64 {
        self.chunks
            .iter()
            .map(|chunk| chunk.meta.stored_size())
            .sum()
    }

    /// At least what this group adds to a file beside its pages: filters, index and footer.
    pub fn overhead_bound(&self, layout: &Layout) -> u64 {
        let of_chunk = |(chunk, leaf): (&Chunk, &Leaf)| {
            let meta = &chunk.meta;
            let path: usize = leaf
                .descr
                .path()
                .parts()
                .iter()
                .map(|part| part.len() + 5)
                .sum();
            let index: usize = meta.pages.iter().map(|page| 48 + page.bounds.size()).sum();
            let filter = meta
                .bloom_filter
                .as_ref()
                .map_or(0, |filter| 32 * (filter.num_blocks() + 1));
            (220 + path + 2 * meta.bounds.size() + 12 * meta.encodings.len() + index + filter)
                as u64
        };
        64 + self
            .chunks
            .iter()
            .zip(&layout.leaves)
            .map(of_chunk)
            .sum::<u64>()
    }
}

#[derive(Clone)]
struct PlacedGroup {
    start: u64,
    rows: u64,
    /// With the offset and size of each chunk's Bloom filter.
    chunks: Vec<(ChunkMeta, Option<(i64, i32)>)>,
}

/// Produces a file's bytes in order, and remembers what its footer needs.
#[derive(Clone)]
pub struct FileBuilder {
    /// Bytes that the caller has yet to take.
    pub output: Vec<Bytes>,
    groups: Vec<PlacedGroup>,
    /// Where the next row group starts.
    size: u64,
    rows: u64,
}

impl Default for FileBuilder {
    fn default() -> Self {
        Self {
            output: vec![MAGIC],
            groups: Vec::new(),
            size: MAGIC.len() as u64,
            rows: 0,
        }
    }
}

impl FileBuilder {
    /// Readers number row groups in 16 bits.
    pub const MAX_GROUPS: usize = i16::MAX as usize;

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn groups(&self) -> usize {
        self.groups.len()
    }

    /// The size of the last row group, if there is one.
    pub fn last_group_size(&self) -> Option<u64> {
        self.groups.last().map(|group| self.size - group.start)
    }

    pub fn add(&mut self, mut group: RowGroup) -> Result<()> {
        let start = self.size;
        self.size += group.stored_size();
        self.rows += group.rows;
        self.output
            .extend(group.chunks.iter_mut().flat_map(Chunk::take_bytes));
        let mut chunks = Vec::with_capacity(group.chunks.len());
        for Chunk { mut meta, .. } in group.chunks {
            let mut place = None;
            if let Some(filter) = meta.bloom_filter.take() {
                let mut bytes = Vec::new();
                filter.write(&mut bytes)?;
                place = Some((self.size as i64, bytes.len() as i32));
                self.size += bytes.len() as u64;
                self.output.push(bytes.into());
            }
            chunks.push((meta, place));
        }
        self.groups.push(PlacedGroup {
            start,
            rows: group.rows,
            chunks,
        });
        Ok(())
    }

    /// Adds the page index and the footer. Nothing may follow.
    pub fn finish(&mut self, layout: &Layout) -> Result<()> {
        /// parquet counts the index's offsets from the start of its writer, so that is first given
        /// as many bytes as the file has, to throw away.
        struct Skip<'a>(u64, &'a mut Vec<u8>);

        impl Write for Skip<'_> {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                let skipped = self.0.min(bytes.len() as u64);
                self.0 -= skipped;
                self.1.extend(&bytes[skipped as usize..]);
                Ok(bytes.len())
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        let mut footer = Vec::new();
        let mut writer = TrackedWrite::new(Skip(self.size, &mut footer));
        for start in (0..self.size as usize).step_by(ZEROS.len()) {
            writer.write_all(&ZEROS[..ZEROS.len().min(self.size as usize - start)])?;
        }
        ParquetMetaDataWriter::new_with_tracked(writer, &self.metadata(layout)?).finish()?;
        self.size += footer.len() as u64;
        self.output.push(footer.into());
        Ok(())
    }

    fn metadata(&self, layout: &Layout) -> Result<ParquetMetaData> {
        let (mut groups, mut column_indexes, mut offset_indexes) =
            (Vec::new(), Vec::new(), Vec::new());
        for (ordinal, group) in self.groups.iter().enumerate() {
            let (mut columns, mut column_index, mut offset_index) =
                (Vec::new(), Vec::new(), Vec::new());
            let mut start = group.start;
            for ((meta, filter), leaf) in group.chunks.iter().zip(&layout.leaves) {
                let column = meta.describe(leaf, start)?.into_builder();
                let column = column.set_bloom_filter_offset(filter.map(|(offset, _)| offset));
                columns.push(
                    column
                        .set_bloom_filter_length(filter.map(|(_, size)| size))
                        .build()?,
                );
                column_index.push(meta.column_index(leaf)?);
                offset_index.push(meta.offset_index(start));
                start += meta.stored_size();
            }
            groups.push(
                RowGroupMetaData::builder(Arc::clone(&layout.descr))
                    .set_total_byte_size(
                        columns
                            .iter()
                            .map(ColumnChunkMetaData::uncompressed_size)
                            .sum(),
                    )
                    .set_column_metadata(columns)
                    .set_num_rows(group.rows as i64)
                    .set_sorting_columns(layout.sorting_columns.clone())
                    .set_ordinal(ordinal as i16)
                    .set_file_offset(group.start as i64)
                    .build()?,
            );
            column_indexes.push(column_index);
            offset_indexes.push(offset_index);
        }
        let file = FileMetaData::new(
            layout.properties.writer_version().as_num(),
            self.rows as i64,
            Some(layout.properties.created_by().to_string()),
            layout.properties.key_value_metadata().cloned(),
            Arc::clone(&layout.descr),
            None,
        );
        Ok(ParquetMetaDataBuilder::new(file)
            .set_row_groups(groups)
            .set_column_index(Some(column_indexes))
            .set_offset_index(Some(offset_indexes))
            .build())
    }
}

impl ChunkMeta {
    /// The footer's entry for this chunk, if its bytes begin at `start`.
    pub fn describe(&self, leaf: &Leaf, start: u64) -> Result<ColumnChunkMetaData> {
        let has_dictionary = self.dictionary != DictionaryKind::None;
        let dictionary_page = PageEncodingStats {
            page_type: PageType::DICTIONARY_PAGE,
            encoding: Encoding::PLAIN,
            count: 1,
        };
        let pages: Vec<_> = has_dictionary
            .then_some(dictionary_page)
            .into_iter()
            .chain(self.encodings.clone())
            .collect();
        let encodings = pages
            .iter()
            .map(|run| &run.encoding)
            .chain([&Encoding::RLE]);
        let mut column = ColumnChunkMetaData::builder(Arc::clone(&leaf.descr))
            .set_compression(leaf.compression)
            .set_encodings_mask(EncodingMask::new_from_encodings(encodings))
            .set_page_encoding_stats(pages)
            .set_num_values(self.entries as i64)
            .set_total_compressed_size(self.stored_size() as i64)
            .set_total_uncompressed_size((self.dictionary_size.1 + self.uncompressed_size) as i64)
            .set_dictionary_page_offset(has_dictionary.then_some(start as i64))
            .set_data_page_offset((start + self.dictionary_size.0) as i64);
        if leaf.statistics != EnabledStatistics::None {
            column = column.set_statistics(self.statistics(leaf));
        }
        Ok(column.build()?)
    }

    fn statistics(&self, leaf: &Leaf) -> Statistics {
        fn number<T: bytemuck::Pod>(bytes: &[u8]) -> T {
            bytemuck::pod_read_unaligned(bytes)
        }
        let string = |bytes: &[u8]| ByteArray::from(bytes.to_vec());
        match leaf.descr.physical_type() {
            Type::BOOLEAN => self.typed_statistics(leaf, |bytes| bytes[0] != 0).into(),
            Type::INT32 => self.typed_statistics(leaf, number::<i32>).into(),
            Type::INT64 => self.typed_statistics(leaf, number::<i64>).into(),
            Type::FLOAT => self.typed_statistics(leaf, number::<f32>).into(),
            Type::DOUBLE => self.typed_statistics(leaf, number::<f64>).into(),
            Type::BYTE_ARRAY => self.typed_statistics(leaf, string).into(),
            Type::FIXED_LEN_BYTE_ARRAY | Type::INT96 => self
                .typed_statistics(leaf, |bytes| FixedLenByteArray::from(string(bytes)))
                .into(),
        }
    }

    fn typed_statistics<T>(&self, leaf: &Leaf, read: impl Fn(&[u8]) -> T) -> ValueStatistics<T> {
        let Bounds::Known { min, max } = &self.bounds else {
            return ValueStatistics::new(None, None, None, Some(self.nulls), false);
        };
        ValueStatistics::new(
            Some(read(&min.bytes)),
            Some(read(&max.bytes)),
            None,
            Some(self.nulls),
            false,
        )
        .with_min_is_exact(min.exact)
        .with_max_is_exact(max.exact)
        .with_backwards_compatible_min_max(leaf.descr.sort_order().is_signed())
    }

    fn column_index(&self, leaf: &Leaf) -> Result<ColumnIndexMetaData> {
        if leaf.statistics != EnabledStatistics::Page {
            return Ok(ColumnIndexMetaData::NONE);
        }
        let mut index = ColumnIndexBuilder::new(leaf.descr.physical_type());
        let (mut ascending, mut descending, mut previous) = (true, true, None);
        for page in &self.pages {
            match &page.bounds {
                Bounds::Unknown => return Ok(ColumnIndexMetaData::NONE),
                Bounds::Empty => index.append(true, Vec::new(), Vec::new(), page.nulls.into()),
                Bounds::Known { min, max } => {
                    index.append(
                        false,
                        min.bytes.clone(),
                        max.bytes.clone(),
                        page.nulls.into(),
                    );
                    for (before, now) in previous
                        .replace([min, max])
                        .into_iter()
                        .flatten()
                        .zip([min, max])
                    {
                        let step = leaf.order.compare(&before.bytes, &now.bytes);
                        ascending &= step.is_le();
                        descending &= step.is_ge();
                    }
                }
            }
        }
        index.set_boundary_order(match (ascending, descending) {
            (true, _) => BoundaryOrder::ASCENDING,
            (_, true) => BoundaryOrder::DESCENDING,
            _ => BoundaryOrder::UNORDERED,
        });
        Ok(index.build()?)
    }

    fn offset_index(&self, start: u64) -> OffsetIndexMetaData {
        let mut index = OffsetIndexBuilder::new();
        let mut offset = (start + self.dictionary_size.0) as i64;
        for page in &self.pages {
            index.append_offset_and_size(offset, page.size as i32);
            index.append_row_count(page.rows.into());
            offset += i64::from(page.size);
        }
        index.build()
    }
}
