//! Encoded pages of one leaf column, not yet placed in a row group.

use std::io::{self, Write};

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::{Compression, Encoding, PageType};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::PageEncodingStats;
use parquet::file::properties::WriterVersion;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::{Bounds, Layout, Leaf, ValueOrder};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DictionaryKind {
    #[default]
    None,
    /// Of this chunk's values.
    Own,
    /// Of all 256 byte values, and so the same in every chunk.
    Direct,
}

#[derive(Clone, Debug)]
pub struct PageMeta {
    /// As stored, header included.
    pub size: u32,
    pub rows: u32,
    pub nulls: u32,
    pub bounds: Bounds,
}

/// The counts in a data page's header.
#[derive(Clone, Copy)]
pub struct DataPage {
    pub rows: u32,
    /// Values and NULLs.
    pub entries: u32,
    pub nulls: u32,
    /// Repetition, then definition.
    pub level_sizes: [u32; 2],
}

impl DataPage {
    fn with(self, layout: &Layout, leaf: &Leaf, encoding: Encoding, buf: Bytes) -> Page {
        match layout.properties.writer_version() {
            WriterVersion::PARQUET_1_0 => Page::DataPage {
                buf,
                num_values: self.entries,
                encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            },
            WriterVersion::PARQUET_2_0 => Page::DataPageV2 {
                buf,
                num_values: self.entries,
                encoding,
                num_nulls: self.nulls,
                num_rows: self.rows,
                rep_levels_byte_len: self.level_sizes[0],
                def_levels_byte_len: self.level_sizes[1],
                is_compressed: leaf.compression != Compression::UNCOMPRESSED,
                statistics: None,
            },
        }
    }
}

/// What the footer and the page index will say of a chunk.
#[derive(Clone, Debug, Default)]
pub struct ChunkMeta {
    pub dictionary: DictionaryKind,
    /// As stored and uncompressed, header included.
    pub dictionary_size: (u64, u64),
    pub pages: Vec<PageMeta>,
    /// Runs of data pages by encoding.
    pub encodings: Vec<PageEncodingStats>,
    /// Of the data pages, headers included.
    pub uncompressed_size: u64,
    /// Values and NULLs.
    pub entries: u64,
    pub nulls: u64,
    pub bounds: Bounds,
    pub bloom_filter: Option<Sbbf>,
}

impl ChunkMeta {
    pub fn stored_size(&self) -> u64 {
        self.dictionary_size.0
            + self
                .pages
                .iter()
                .map(|page| u64::from(page.size))
                .sum::<u64>()
    }

    /// Whether the data pages of `next` can follow these as they are. Readers expect that pages
    /// which use the dictionary come first.
    pub fn can_append(&self, next: &Self) -> bool {
        let only_indices = self
            .encodings
            .iter()
            .all(|run| run.encoding == Encoding::RLE_DICTIONARY);
        self.bloom_filter.is_none()
            && match next.dictionary {
                DictionaryKind::None => true,
                DictionaryKind::Own => false,
                DictionaryKind::Direct => self.dictionary == DictionaryKind::Direct && only_indices,
            }
    }

    pub fn append(&mut self, order: ValueOrder, next: Self) {
        self.pages.extend(next.pages);
        next.encodings
            .into_iter()
            .for_each(|run| self.count_pages(run));
        self.uncompressed_size += next.uncompressed_size;
        self.entries += next.entries;
        self.nulls += next.nulls;
        self.bounds.widen(order, &next.bounds);
    }

    fn count_pages(&mut self, run: PageEncodingStats) {
        match self.encodings.last_mut() {
            Some(last) if last.encoding == run.encoding => last.count += run.count,
            _ => self.encodings.push(run),
        }
    }
}

/// A chunk's pages with their headers, in as many parts as their producer finds cheapest.
#[derive(Clone, Debug, Default)]
pub struct Chunk {
    pub meta: ChunkMeta,
    pub dictionary: Vec<Bytes>,
    pub data: Vec<Bytes>,
}

impl Chunk {
    pub fn set_dictionary(
        &mut self,
        kind: DictionaryKind,
        body: Bytes,
        uncompressed_size: usize,
        entries: u32,
    ) -> Result<()> {
        let page = Page::DictionaryPage {
            buf: body.clone(),
            num_values: entries,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        };
        let header = page_header(page, uncompressed_size)?;
        self.meta.dictionary = kind;
        self.meta.dictionary_size = (
            (header.len() + body.len()) as u64,
            (header.len() + uncompressed_size) as u64,
        );
        self.dictionary = vec![header, body];
        Ok(())
    }

    /// Adds a data page: its body as stored, and the size of that before compression. `bounds`
    /// are from `Bounds::of_extremes`, and `truncate_bounds` must follow the last page.
    pub fn push_page(
        &mut self,
        (layout, leaf): (&Layout, &Leaf),
        counts: DataPage,
        encoding: Encoding,
        bounds: Bounds,
        (body, uncompressed_size): (Bytes, usize),
    ) -> Result<()> {
        let page = counts.with(layout, leaf, encoding, body.clone());
        self.meta.count_pages(PageEncodingStats {
            page_type: page.page_type(),
            encoding,
            count: 1,
        });
        self.meta.entries += u64::from(counts.entries);
        self.meta.nulls += u64::from(counts.nulls);
        self.meta.bounds.widen(leaf.order, &bounds);
        let header = page_header(page, uncompressed_size)?;
        self.meta.uncompressed_size += (header.len() + uncompressed_size) as u64;
        self.meta.pages.push(PageMeta {
            size: (header.len() + body.len()) as u32,
            rows: counts.rows,
            nulls: counts.nulls,
            bounds: bounds.truncated(leaf.order, layout.properties.column_index_truncate_length()),
        });
        self.data.extend([header, body]);
        Ok(())
    }

    pub fn truncate_bounds(&mut self, layout: &Layout, leaf: &Leaf) {
        let length = layout.properties.statistics_truncate_length();
        self.meta.bounds = self.meta.bounds.truncated(leaf.order, length);
    }

    pub fn append(&mut self, order: ValueOrder, next: Self) {
        self.meta.append(order, next.meta);
        self.data.extend(next.data);
    }

    /// Moves the bytes out, in file order, and leaves the description.
    pub fn take_bytes(&mut self) -> impl Iterator<Item = Bytes> + use<> {
        std::mem::take(&mut self.dictionary)
            .into_iter()
            .chain(std::mem::take(&mut self.data))
    }

    /// Undoes `take_bytes` from the front of `bytes`.
    pub fn restore_bytes(&mut self, bytes: &mut Bytes) {
        let mut stored = bytes.split_to(self.meta.stored_size() as usize);
        self.dictionary = vec![stored.split_to(self.meta.dictionary_size.0 as usize)];
        self.data = vec![stored];
    }
}

/// parquet keeps its page header private, so it writes the page to a sink that keeps only the start.
fn page_header(page: Page, uncompressed_size: usize) -> Result<Bytes> {
    struct Start(Vec<u8>);

    impl Write for Start {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            const LONGEST_HEADER: usize = 64;
            self.0
                .extend(&bytes[..bytes.len().min(LONGEST_HEADER - self.0.len())]);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    debug_assert!(page.page_type() == PageType::DICTIONARY_PAGE || page.statistics().is_none());
    let body_size = page.buffer().len();
    let mut sink = TrackedWrite::new(Start(Vec::new()));
    let written = SerializedPageWriter::new(&mut sink)
        .write_page(CompressedPage::new(page, uncompressed_size))?;
    let mut header = sink.into_inner()?.0;
    header.truncate(written.compressed_size - body_size);
    Ok(header.into())
}
