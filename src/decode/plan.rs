//! Gives every page, table and result of a unit its address on the device.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use bytes::Bytes;

use crate::cuda::abi::*;
use crate::pages::{ColumnPages, Page, Shape, Unit, Values};

const ALIGNMENT: usize = 16;

pub struct Region<'a, Content: ?Sized = [u8]> {
    start: u64,
    pub size: usize,
    /// What to upload, each with its place in the region.
    pub contents: Vec<(usize, &'a Content)>,
}

impl<'a, Content: AsRef<[u8]> + ?Sized> Region<'a, Content> {
    fn at(start: u64) -> Self {
        Self {
            start,
            size: 0,
            contents: Vec::new(),
        }
    }

    fn add_bytes(&mut self, content: &'a Content) -> u64 {
        self.contents.push((self.size, content));
        self.reserve(content.as_ref().len())
    }

    fn reserve(&mut self, size: usize) -> u64 {
        let at = self.start + self.size as u64;
        self.size += size.next_multiple_of(ALIGNMENT);
        at
    }
}

impl<'a> Region<'a> {
    fn add<T: Pod>(&mut self, items: &'a [T]) -> u64 {
        self.add_bytes(cast_slice(items))
    }

    fn add_runs(&mut self, table: &'a [Run]) -> Runs {
        Runs {
            runs: self.add(table),
            count: table.len() as u64,
        }
    }
}

pub struct Plan<'a> {
    /// Pages and tables that only the decoding needs.
    pub passing: Region<'a>,
    /// Such pages that are in pinned memory already.
    pub shelved: Region<'a, Bytes>,
    /// Pages that decoded strings point into.
    pub lasting: Region<'a>,
    results: Region<'a>,
    pub columns: Vec<ColumnPlan>,
}

#[derive(Default)]
pub struct ColumnPlan {
    pub pages: Vec<EncodedPage>,
    pub dictionary: EncodedPage,
    pub joins: Vec<JoinPrefixesArgs>,
    pub arrays: Vec<Array>,
    /// The bitmaps, by their place in the results.
    pub validities: Vec<Range<usize>>,
    pub words: usize,
    pub tiles: usize,
    pub values: usize,
}

impl<'a> Plan<'a> {
    /// `starts` are those of the four regions. Their sizes do not depend on them.
    pub fn new(unit: &'a Unit, starts: [u64; 4]) -> Self {
        let [passing, shelved, lasting, results] = starts;
        let mut plan = Self {
            passing: Region::at(passing),
            shelved: Region::at(shelved),
            lasting: Region::at(lasting),
            results: Region::at(results),
            columns: Vec::new(),
        };
        for column in &unit.columns {
            let mut planned = plan.place_pages(column);
            plan.place_arrays(column, &mut planned);
            planned.arrays[0].first_row = (unit.rows.start - column.pages[0].rows.start) as u32;
            plan.columns.push(planned);
        }
        plan
    }

    pub fn block_size(&self) -> usize {
        self.lasting.size + self.results.size
    }

    fn place_pages(&mut self, column: &'a ColumnPages) -> ColumnPlan {
        let mut plan = ColumnPlan::default();
        let has_indices = column
            .pages
            .iter()
            .any(|page| matches!(page.values, Values::Indices(_)));
        if let Some(dictionary) = column.dictionary.as_ref().filter(|_| has_indices) {
            plan.dictionary = self.place_page(dictionary, &column.shape, &mut plan.joins);
        }
        for page in &column.pages {
            plan.pages.push(EncodedPage {
                first_word: plan.words as u32,
                first_tile: plan.tiles as u32,
                first_value: plan.values as u64,
                ..self.place_page(page, &column.shape, &mut plan.joins)
            });
            plan.words += page.entries.div_ceil(32) as usize;
            plan.tiles += page.value_count.div_ceil(VALUE_TILE) as usize;
            plan.values += page.value_count as usize;
        }
        plan
    }

    fn place_page(
        &mut self,
        page: &'a Page,
        shape: &Shape,
        joins: &mut Vec<JoinPrefixesArgs>,
    ) -> EncodedPage {
        let data = match page.values {
            Values::Strings { .. } => self.lasting.add(&page.data),
            _ if page.is_shelved => self.shelved.add_bytes(&page.data),
            _ => self.passing.add(&page.data),
        };
        let plain = EncodedPage {
            data,
            values: data,
            repetitions: self.passing.add_runs(&page.repetitions.table),
            definitions: self.passing.add_runs(&page.definitions.table),
            encoding: VALUES_PLAIN,
            entries: page.entries,
            value_count: page.value_count,
            ..Default::default()
        };
        let mut packed = |encoding, table| EncodedPage {
            encoding,
            packed: self.passing.add_runs(table),
            ..plain
        };
        match &page.values {
            Values::Booleans(runs) => packed(VALUES_PACKED, &runs.table),
            Values::Indices(runs) => packed(VALUES_INDICES, &runs.table),
            Values::Deltas(runs) => packed(VALUES_DELTAS, &runs.table),
            Values::Plain { at } => EncodedPage {
                values: data + *at as u64,
                ..plain
            },
            Values::Split { at } => EncodedPage {
                values: data + *at as u64,
                encoding: VALUES_SPLIT,
                ..plain
            },
            Values::Strings {
                starts,
                header_size,
            } => EncodedPage {
                starts: self.passing.add(starts),
                header_size: *header_size,
                ..plain
            },
            Values::Suffixes { suffixes, starts } => {
                let join = JoinPrefixesArgs {
                    data,
                    suffixes: self.passing.add(suffixes),
                    starts: self.passing.add(starts),
                    joined: self.results.reserve(starts[suffixes.len()] as usize),
                    count: suffixes.len() as u64,
                };
                joins.push(join);
                let starts = if shape.store == STORE_SPAN {
                    join.starts
                } else {
                    0
                };
                EncodedPage {
                    values: join.joined,
                    starts,
                    ..plain
                }
            }
        }
    }

    fn place_arrays(&mut self, column: &ColumnPages, plan: &mut ColumnPlan) {
        let total = |levels: &dyn Fn(&Page) -> &[u32]| {
            let counts = column.pages.iter().flat_map(|page| levels(page));
            counts.map(|count| *count as usize).sum::<usize>()
        };
        for (index, depth) in column.shape.depths.iter().enumerate() {
            let (slot_level, valid_level) = (depth.slot_level as usize, depth.valid_level as usize);
            // Exact for the rows and the leaf, and an upper bound between them.
            let slots = total(&|page| &page.by_repetition[..=index])
                .min(total(&|page| &page.by_definition[slot_level..]));
            let mut array = Array {
                is_unpacked: 1,
                ..Default::default()
            };
            if total(&|page| &page.by_definition[slot_level..valid_level]) > 0 {
                let start = self.results.size;
                array.validity = self.results.reserve(slots.div_ceil(8));
                plan.validities.push(start..self.results.size);
            }
            array.values = self.results.reserve(match depth.offset_size {
                0 => slots * column.shape.stored_size,
                size => (slots + 1) * size as usize,
            });
            plan.arrays.push(array);
        }
    }
}
