//! Reads some columns of a row group side by side, in units of bounded size.
//!
//! Pages of different columns end at different rows, so a unit's first and last pages may hold rows
//! beyond it, and then belong to two units.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use parquet::column::page::PageReader;
use parquet::errors::Result;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::serialized_reader::SerializedPageReader;

use super::source::ChunkBytes;
use super::{FileBytes, Page, Shape, Values, damaged, without_panic};
use crate::cuda::Shelf;

/// It keeps every count and offset of a unit within 32 bits.
const LARGEST_UNIT: usize = 1 << 30;
/// Enough to fill a device with work, and to make a unit's launches and requests count for little.
pub const BEST_UNIT: usize = 32 << 20;
const SMALLEST_UNIT: usize = 64 << 10;

/// The cost at which `readers` can all have a unit under way within `budget`.
pub fn unit_cost(readers: usize, budget: usize) -> usize {
    (budget / 2 / readers).clamp(SMALLEST_UNIT, BEST_UNIT)
}

/// The pages that hold some rows of a row group.
pub struct Unit {
    pub rows: Range<u64>,
    pub columns: Vec<ColumnPages>,
}

#[derive(Clone)]
pub struct ColumnPages {
    pub shape: Arc<Shape>,
    pub dictionary: Option<Arc<Page>>,
    pub pages: VecDeque<Arc<Page>>,
}

impl Unit {
    pub fn page_count(&self) -> usize {
        self.columns.iter().map(|column| column.pages.len()).sum()
    }

    /// The decompressed bytes that it keeps in memory which is not pinned.
    pub fn host_size(&self) -> usize {
        let pages = self
            .columns
            .iter()
            .flat_map(|column| column.dictionary.iter().chain(&column.pages));
        let pages = pages.filter(|page| !page.is_shelved);
        pages.map(|page| page.data.len()).sum()
    }
}

impl ColumnPages {
    pub fn cost(&self) -> usize {
        let pages = self.dictionary.iter().chain(&self.pages);
        pages.map(|page| page.cost(&self.shape)).sum()
    }
}

pub struct GroupReader {
    chunks: Vec<Chunk>,
    end: u64,
    unit_cost: usize,
    /// For pages that go to a device.
    pub shelf: Option<Shelf>,
}

impl GroupReader {
    /// Reads `leaves` for `rows` of a row group, in units that cost about `unit_cost`. Where
    /// `metadata` has the offset index, no other page is fetched.
    pub fn open(
        file: &Arc<FileBytes>,
        (metadata, group): (&ParquetMetaData, usize),
        leaves: &[(usize, Arc<Shape>)],
        rows: Range<u64>,
        unit_cost: usize,
    ) -> Result<Self> {
        without_panic(|| {
            let (group_rows, columns) = (
                metadata.row_group(group).num_rows(),
                metadata.row_group(group).columns(),
            );
            let total: f64 = leaves
                .iter()
                .map(|(leaf, _)| columns[*leaf].compressed_size() as f64)
                .sum();
            let (mut sources, mut chunks) = (Vec::new(), Vec::new());
            for (leaf, shape) in leaves {
                let index = metadata
                    .offset_index()
                    .and_then(|index| index.get(group)?.get(*leaf));
                let locations = index
                    .map(|index| index.page_locations())
                    .filter(|pages| !pages.is_empty() && rows != (0..group_rows as u64));
                let (start, size) = columns[*leaf].byte_range();
                let window = (unit_cost as f64 / 2.0 * size as f64 / total) as u64;
                let stretches = stretches(start..start + size, locations, &rows);
                let source = ChunkBytes::new(file, stretches, window);
                sources.push(source.clone());
                chunks.push(Chunk {
                    reader: SerializedPageReader::new(
                        Arc::new(source),
                        &columns[*leaf],
                        group_rows as usize,
                        locations.cloned(),
                    )?,
                    held: ColumnPages {
                        shape: Arc::clone(shape),
                        dictionary: None,
                        pages: VecDeque::new(),
                    },
                    may_split_rows: shape.most_repetition() > 0 && locations.is_none(),
                    ahead: None,
                    begun: 0,
                    complete: 0,
                    rows: group_rows as u64,
                });
            }
            ChunkBytes::prefetch(file, &sources)?;
            Ok(Self {
                chunks,
                end: rows.end,
                unit_cost,
                shelf: None,
            })
        })
    }

    /// The unit that starts at `row`, which must not go back or pass the end. Each of its rows
    /// adds `row_cost`.
    pub fn unit_at(&mut self, row: u64, row_cost: usize) -> Result<Unit> {
        for chunk in &mut self.chunks {
            chunk.held.pages.retain(|page| page.rows.end > row);
        }
        // As much again as is decoded twice, so that one huge page is not decoded many times.
        let carried: usize = self.chunks.iter().map(|chunk| chunk.held.cost()).sum();
        let (wanted, mut fresh) = (self.unit_cost.max(carried.min(LARGEST_UNIT / 4)), 0);
        loop {
            let slowest = self.chunks.iter_mut().min_by_key(|chunk| chunk.complete);
            let slowest = slowest.expect("a reader has columns");
            let end = slowest.complete.min(self.end);
            if end == self.end || end > row && fresh + (end - row) as usize * row_cost >= wanted {
                let columns = self.chunks.iter().map(|chunk| chunk.held.clone()).collect();
                return Ok(Unit {
                    rows: row..end,
                    columns,
                });
            }
            fresh += without_panic(|| slowest.advance(row, &mut self.shelf))?;
            if carried + fresh > LARGEST_UNIT {
                return damaged("the pages of one row are too large");
            }
        }
    }
}

/// The parts of a column chunk that hold its dictionary, and the pages with `rows`.
fn stretches(
    chunk: Range<u64>,
    pages: Option<&Vec<PageLocation>>,
    rows: &Range<u64>,
) -> Vec<Range<u64>> {
    let Some(pages) = pages else {
        return vec![chunk];
    };
    let begun_before = |row| pages.partition_point(|page| (page.first_row_index as u64) < row);
    let start_of = |page: usize| pages.get(page).map_or(chunk.end, |page| page.offset as u64);
    let (first, end) = (
        begun_before(rows.start + 1).saturating_sub(1),
        begun_before(rows.end),
    );
    let mut stretches = match first {
        0 => Vec::from_iter(std::iter::once(chunk.start..start_of(end))),
        _ => vec![chunk.start..start_of(0), start_of(first)..start_of(end)],
    };
    stretches.retain(|stretch| !stretch.is_empty());
    stretches
}

struct Chunk {
    reader: SerializedPageReader<ChunkBytes>,
    held: ColumnPages,
    /// Whether only the next page tells if a page's last row is whole.
    may_split_rows: bool,
    ahead: Option<Page>,
    /// The rows that begin in the pages read so far.
    begun: u64,
    /// The rows that end in the held pages or before them.
    complete: u64,
    rows: u64,
}

impl Chunk {
    /// Takes the next page, and holds it unless it ends before `row`. Returns the cost added.
    fn advance(&mut self, row: u64, shelf: &mut Option<Shelf>) -> Result<usize> {
        let page = match self.ahead.take() {
            Some(page) => Some(page),
            None => self.read(row, shelf)?,
        };
        let Some(page) = page else {
            return damaged("a column has fewer rows than its row group");
        };
        if self.may_split_rows {
            self.ahead = self.read(row, shelf)?;
        }
        let goes_on = self.ahead.as_ref().is_some_and(|next| next.continues_row);
        self.complete = page.rows.end - u64::from(goes_on);
        if page.rows.end <= row {
            return Ok(0);
        }
        let cost = page.cost(&self.held.shape);
        self.held.pages.push_back(Arc::new(page));
        Ok(cost)
    }

    /// The next data page, past any that are known to end before `row`.
    fn read(&mut self, row: u64, shelf: &mut Option<Shelf>) -> Result<Option<Page>> {
        let shape = Arc::clone(&self.held.shape);
        while let Some(next) = self.reader.peek_next_page()? {
            let rows = next
                .num_rows
                .or(next.num_levels.filter(|_| shape.most_repetition() == 0));
            let end = rows.map(|rows| self.begun.saturating_add(rows as u64));
            if let Some(end) = end.filter(|end| !next.is_dict && self.begun < row && *end <= row) {
                self.reader.skip_next_page()?;
                self.begun = end;
                continue;
            }
            let Some(raw) = self.reader.get_next_page()? else {
                break;
            };
            let mut page = Page::survey(&raw, &shape, self.begun)?;
            if raw.is_dictionary_page() {
                if self.begun > 0 || self.held.dictionary.replace(Arc::new(page)).is_some() {
                    return damaged("a dictionary is not the first page of its column chunk");
                }
                continue;
            }
            let may_continue = self.may_split_rows && self.begun > 0;
            if page.rows.end > self.rows
                || end.is_some_and(|end| end != page.rows.end)
                || page.continues_row && !may_continue
            {
                return damaged("the rows of a page contradict its row group");
            }
            if matches!(page.values, Values::Indices(_)) && self.held.dictionary.is_none() {
                return damaged("a column has indices and no dictionary");
            }
            self.begun = page.rows.end;
            if page.entries > 0 {
                if let Some(shelf) = shelf {
                    page.shelve(shelf);
                }
                return Ok(Some(page));
            }
        }
        Ok(None)
    }
}
