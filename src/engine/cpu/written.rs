//! Takes a column chunk that parquet's writers made, and mends its bounds.

use bytes::Bytes;
use datafusion::common::{Result, internal_datafusion_err};
use parquet::basic::PageType;
use parquet::bloom_filter::Sbbf;
use parquet::data_type::AsBytes;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;

use crate::format::{Bound, Bounds, Chunk, ChunkMeta, DictionaryKind, Leaf, PageMeta};

pub struct Written<'a> {
    pub column: &'a ColumnChunkMetaData,
    pub rows: u64,
    pub column_index: Option<&'a ColumnIndexMetaData>,
    pub offset_index: Option<&'a OffsetIndexMetaData>,
    pub bloom_filter: Option<Sbbf>,
    pub has_nan: bool,
}

impl Written<'_> {
    /// `file` holds the chunk at the offsets that its metadata gives.
    pub fn into_chunk(self, leaf: &Leaf, file: &Bytes) -> Result<Chunk> {
        let missing =
            || internal_datafusion_err!("parquet did not describe the pages that it wrote");
        let locations = self.offset_index.ok_or_else(missing)?.page_locations();
        let ends = locations
            .iter()
            .skip(1)
            .map(|page| page.first_row_index)
            .chain([self.rows as i64]);
        let pages = locations
            .iter()
            .zip(ends)
            .enumerate()
            .map(|(page, (location, end))| {
                let (nulls, bounds) = self
                    .page_statistics(leaf, page)
                    .unwrap_or((0, Bounds::Unknown));
                PageMeta {
                    size: location.compressed_page_size as u32,
                    rows: (end - location.first_row_index) as u32,
                    nulls,
                    bounds,
                }
            });
        let mut encodings = self
            .column
            .page_encoding_stats()
            .ok_or_else(missing)?
            .clone();
        encodings.retain(|run| run.page_type != PageType::DICTIONARY_PAGE);

        let (start, _) = self.column.byte_range();
        let dictionary_size = self.column.data_page_offset() as u64 - start;
        let nulls = self
            .column
            .statistics()
            .and_then(|statistics| statistics.null_count_opt())
            .unwrap_or(0);
        let meta = ChunkMeta {
            dictionary: if dictionary_size > 0 {
                DictionaryKind::Own
            } else {
                DictionaryKind::None
            },
            // The sum of the uncompressed sizes is all that is known, and all that a footer needs.
            dictionary_size: (dictionary_size, 0),
            uncompressed_size: self.column.uncompressed_size() as u64,
            pages: pages.collect(),
            encodings,
            entries: self.column.num_values() as u64,
            nulls,
            bounds: match self.chunk_bounds() {
                Some(bounds) => bounds,
                None if nulls == self.column.num_values() as u64 => Bounds::Empty,
                None => Bounds::Unknown,
            },
            bloom_filter: self.bloom_filter,
        };
        let mut chunk = Chunk {
            meta,
            ..Chunk::default()
        };
        chunk.restore_bytes(&mut file.slice(start as usize..));
        Ok(chunk)
    }

    fn chunk_bounds(&self) -> Option<Bounds> {
        let statistics = self.column.statistics().filter(|_| !self.has_nan)?;
        Some(Bounds::Known {
            min: Bound {
                bytes: statistics.min_bytes_opt()?.to_vec(),
                exact: statistics.min_is_exact(),
            },
            max: Bound {
                bytes: statistics.max_bytes_opt()?.to_vec(),
                exact: statistics.max_is_exact(),
            },
        })
    }

    fn page_statistics(&self, leaf: &Leaf, page: usize) -> Option<(u32, Bounds)> {
        let index = self.column_index.filter(|_| !self.has_nan)?;
        macro_rules! read {
            ($index:ident) => {
                (
                    &**$index,
                    $index.min_value(page).map(|v| v.as_bytes()),
                    $index.max_value(page).map(|v| v.as_bytes()),
                )
            };
        }
        let (pages, min, max) = match index {
            ColumnIndexMetaData::BOOLEAN(index) => read!(index),
            ColumnIndexMetaData::INT32(index) => read!(index),
            ColumnIndexMetaData::INT64(index) => read!(index),
            ColumnIndexMetaData::FLOAT(index) => read!(index),
            ColumnIndexMetaData::DOUBLE(index) => read!(index),
            ColumnIndexMetaData::BYTE_ARRAY(index)
            | ColumnIndexMetaData::FIXED_LEN_BYTE_ARRAY(index) => read!(index),
            ColumnIndexMetaData::NONE | ColumnIndexMetaData::INT96(_) => return None,
        };
        let bound = |bytes: &[u8]| Bound {
            bytes: bytes.to_vec(),
            exact: false,
        };
        let bounds = match min.zip(max) {
            Some((min, max)) => Bounds::Known {
                min: bound(min),
                max: bound(max),
            },
            // parquet calls a page empty when it has as many NULLs as rows, as a page of lists may by chance.
            None if pages.definition_level_histogram(page)?
                [leaf.descr.max_def_level() as usize]
                > 0 =>
            {
                return None;
            }
            None => Bounds::Empty,
        };
        Some((pages.null_count(page)? as u32, bounds))
    }
}
