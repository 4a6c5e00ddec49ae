//! How large windows, slices, parts and row groups are.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::common::Result;

use super::files::Piece;
use super::{Shared, WriteSpec};
use crate::engine::cpu::stored_size;
use crate::engine::{Appetite, CutLimits, Footprint, Rows, weight_of};
use crate::format::{DictionaryKind, FileBuilder};

/// Readers pay for each row group, so only a file's last may be smaller.
pub const SMALLEST_GROUP: u64 = 1 << 20;
const DEFAULT_GROUP_BYTES: usize = 128 << 20;
/// A long write's next row group is at least this share of what its key has written.
pub const GROWTH: u64 = 16;
/// Where pages go straight to their file, what makes a call of `write` worth its cost. With many
/// keys it is less, since the first window and the last overlap with nothing.
const STREAMED_BYTES_PER_KEY: RangeInclusive<usize> = 128 << 10..=512 << 10;
const STREAMED_WINDOW: usize = 1 << 30;
/// Rows that compress better than this do not earn a larger window.
const LEAST_RATIO: f64 = 0.02;

/// What the first rows suggest about the rest.
#[derive(Clone, Copy)]
pub struct Profile {
    /// Stored bytes for each byte of weight.
    ratio: f64,
    /// The weight of all columns over that of the heaviest.
    spread: f64,
}

impl Profile {
    /// For an input that has ended, and is too small for any of this to matter.
    pub const UNMEASURED: Self = Self {
        ratio: 0.25,
        spread: 1.0,
    };
    const SAMPLE_WEIGHT: u64 = 256 << 10;

    pub(super) fn measure(shared: &Shared, rows: &Rows) -> Result<Self> {
        let count = (rows.len() as u64 * Self::SAMPLE_WEIGHT / rows.weight)
            .clamp(1, rows.len() as u64) as usize;
        let sample = rows.slice(0, count);
        let weights: Vec<_> = sample
            .columns
            .iter()
            .map(|column| weight_of(column) as f64)
            .collect();
        Ok(Self::of_sizes(
            &weights,
            stored_size(&shared.spec.layout, &sample)? as f64,
        ))
    }

    /// From the weight of each column of some rows, and their stored size.
    pub fn of_sizes(weights: &[f64], stored: f64) -> Self {
        let total = weights.iter().sum::<f64>().max(1.0);
        Self {
            ratio: (stored / total).clamp(LEAST_RATIO, 1.0),
            spread: total / weights.iter().copied().fold(1.0, f64::max),
        }
    }

    /// Whether one column is nearly all of the rows, as an embedding is.
    pub fn is_mostly_one_column(&self) -> bool {
        self.spread < 1.2
    }

    /// A slice in which the heaviest column weighs `per_column`, as launches are made by column.
    pub fn slice_weight(&self, per_column: u64) -> u64 {
        (per_column as f64 * self.spread.min(8.0)) as u64
    }
}

/// What the pieces encoded so far have shown. It overrules the first rows.
#[derive(Default)]
pub struct Observed {
    weight: AtomicU64,
    stored: AtomicU64,
    with_dictionary: AtomicU64,
}

impl Observed {
    pub fn add(&self, piece: &Piece) {
        let stored = piece.group.stored_size();
        if piece.group.chunks[0].meta.dictionary == DictionaryKind::Own {
            self.with_dictionary.fetch_add(stored, Relaxed);
        }
        self.stored.fetch_add(stored, Relaxed);
        self.weight.fetch_add(piece.weight, Relaxed);
    }
}

pub struct Sizing {
    shared: Arc<Shared>,
    profile: Profile,
    appetite: Appetite,
}

impl Sizing {
    pub(super) fn new(shared: &Arc<Shared>, profile: Profile, appetite: Appetite) -> Self {
        Self {
            shared: Arc::clone(shared),
            profile,
            appetite,
        }
    }

    /// Whether pages go straight to their files, however few a window has for each key.
    fn streams(&self) -> bool {
        let Shared { spec, observed, .. } = &*self.shared;
        spec.sort.is_empty()
            && matches!(&spec.layout.leaves[..], [leaf] if leaf.bloom_filter.is_none())
            && observed.with_dictionary.load(Relaxed) <= observed.stored.load(Relaxed) / 8
    }

    fn ratio(&self) -> f64 {
        let Observed { weight, stored, .. } = &self.shared.observed;
        match weight.load(Relaxed) {
            weight if weight < self.appetite.slice_weight => self.profile.ratio,
            weight => (stored.load(Relaxed) as f64 / weight as f64).clamp(LEAST_RATIO, 1.0),
        }
    }

    /// What the next window may take in while one of `draining` is encoded. Beside a window that
    /// had to grow to whole row groups, it is just enough to keep the source at work.
    pub fn lookahead(&self, draining: u64) -> u64 {
        if self.streams() || draining <= 2 * self.smallest_window() {
            u64::MAX
        } else {
            self.smallest_window()
        }
    }

    /// The most of a budget that one window takes. The rest lets the next begin, and where nothing
    /// is gained by a larger window, the two get equal shares.
    pub fn largest_window(&self, budget: Footprint) -> Footprint {
        let quarters = if self.streams() { 2 } else { 3 };
        Footprint {
            host: budget.host / 4 * quarters,
            device: budget.device / 4 * quarters,
        }
    }

    fn smallest_window(&self) -> u64 {
        self.appetite.slices_per_window as u64 * self.appetite.slice_weight
    }

    /// The weight that gives each key a whole row group, so that no page has to wait for the
    /// next window. The budgets may close a window sooner.
    pub fn window_weight(&self, keys: usize, weight_so_far: u64) -> u64 {
        let ratio = self.ratio();
        // The better a sample compresses, the more a whole chunk gains on it.
        let margin = 1.1 + (1.0 - ratio).powi(2) * 1.5;
        let per_key = if self.streams() {
            (STREAMED_WINDOW / keys.max(1)).clamp(
                *STREAMED_BYTES_PER_KEY.start(),
                *STREAMED_BYTES_PER_KEY.end(),
            ) as f64
        } else {
            SMALLEST_GROUP as f64 * margin
        };
        let for_growth = if self.streams() {
            0
        } else {
            weight_so_far / (GROWTH - 2)
        };
        ((keys as f64 * per_key / ratio) as u64)
            .max(for_growth)
            .max(self.smallest_window())
    }
}

/// What the options allow a row group and a file.
#[derive(Clone, Copy)]
pub struct Limits {
    pub group_rows: u64,
    pub group_bytes: u64,
    pub file_rows: u64,
    pub file_bytes: u64,
    /// The size of a file with no rows.
    pub empty_file: u64,
}

impl Limits {
    pub fn new(spec: &WriteSpec) -> Result<Self> {
        let mut empty = FileBuilder::default();
        empty.finish(&spec.layout)?;
        let unless_single = |limit: Option<usize>| {
            limit
                .filter(|_| !spec.destination.single_file)
                .map_or(u64::MAX, |limit| limit as u64)
        };
        Ok(Self {
            group_rows: spec
                .layout
                .properties
                .max_row_group_row_count()
                .map_or(u64::MAX, |rows| rows as u64),
            group_bytes: spec
                .layout
                .properties
                .max_row_group_bytes()
                .unwrap_or(DEFAULT_GROUP_BYTES) as u64,
            file_rows: unless_single(spec.options.max_file_rows),
            file_bytes: unless_single(Some(spec.options.max_file_size)),
            empty_file: empty.size(),
        })
    }

    /// A part is at most an eighth of a file, so that files end up nearly full.
    pub fn for_parts(&self, spec: &WriteSpec, slice_weight: u64) -> CutLimits {
        // A page's header and index entries, generously.
        const PAGE_OVERHEAD: u64 = 400;
        let properties = &spec.layout.properties;
        let of_file = self.file_bytes.saturating_sub(self.empty_file) / 8;
        let pages = (of_file / PAGE_OVERHEAD / spec.layout.leaves.len() as u64).max(1);
        let rows = pages
            .saturating_mul(properties.data_page_row_count_limit() as u64)
            .min(self.group_rows);
        let of_file = of_file / (1 + PAGE_OVERHEAD / properties.data_page_size_limit() as u64);
        CutLimits {
            rows: rows.try_into().unwrap_or(u32::MAX),
            weight: slice_weight.min(self.group_bytes).min(of_file).max(1),
        }
    }

    /// Splits a key's rows in a window, which follow `earlier` others, where a count that the user
    /// asked for ends. The default count is left to even cuts, which leave no runts.
    pub fn split_at_counts(&self, rows: Range<u32>, earlier: u64, ranges: &mut Vec<Range<u32>>) {
        let is_asked_for =
            self.group_rows < parquet::file::properties::DEFAULT_MAX_ROW_GROUP_ROW_COUNT as u64;
        let group_rows = if is_asked_for {
            self.group_rows
        } else {
            u64::MAX
        };
        let mut start = rows.start;
        while start < rows.end {
            let in_file = (earlier + u64::from(start - rows.start)) % self.file_rows;
            let room = (self.file_rows - in_file).min(group_rows - in_file % group_rows);
            let end = start + room.min((rows.end - start).into()) as u32;
            ranges.push(start..end);
            start = end;
        }
    }
}
