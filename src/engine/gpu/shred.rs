//! Turns one leaf of a slice's rows into pages of levels and values, not yet encoded.

use std::ops::Range;

use super::columns::{LeafPath, PathStep};
use super::order::{Window, cut_ranges};
use crate::cuda::abi::*;
use crate::cuda::{Arena, Buffer, Kernel, Lane, Result};
use crate::engine::CutLimits;
use crate::engine::dictionary::takes_all_bytes;
use crate::format::{Layout, Leaf};

/// What each of the threads that share a slot should have to copy.
const BYTES_PER_THREAD: u64 = 32;

/// The rows of a slice, numbered from 0.
pub struct Selected<'a> {
    pub window: &'a Window,
    pub slots: Buffer<Slot>,
    /// The rows of each part.
    pub parts: Vec<Range<u32>>,
    pub weight: u64,
}

pub struct PageRanges {
    pub rows: u32,
    pub entries: Range<usize>,
    pub values: Range<usize>,
    /// In the gathered values.
    pub bytes: Range<usize>,
}

impl PageRanges {
    pub fn value_range(&self) -> ValueRange {
        value_range(self.values.clone())
    }
}

pub struct Shredded {
    pub pages: Vec<PageRanges>,
    /// The pages of each part.
    pub chunks: Vec<Range<usize>>,
    /// A byte an entry; empty where the leaf has no such levels.
    pub repetitions: Buffer<u8>,
    pub definitions: Buffer<u8>,
    pub values: Values,
    pub data: Buffer<u8>,
    /// Whether 8-bit values were left at one byte, as indices into the dictionary of all bytes.
    pub is_direct: bool,
}

impl Shredded {
    pub fn page_values(&self) -> Vec<ValueRange> {
        self.pages.iter().map(PageRanges::value_range).collect()
    }

    pub fn chunk_values(&self) -> Vec<ValueRange> {
        let of_chunk = |pages: &Range<usize>| {
            value_range(self.pages[pages.start].values.start..self.pages[pages.end - 1].values.end)
        };
        self.chunks.iter().map(of_chunk).collect()
    }
}

fn value_range(values: Range<usize>) -> ValueRange {
    ValueRange {
        first: values.start as u32,
        count: values.len() as u32,
    }
}

/// The slots at one depth, with the running sums of their entries, values and string bytes.
struct Depth {
    slots: Buffer<Slot>,
    /// Each row's first slot; absent while slots are rows.
    row_slots: Buffer<u32>,
    counts: Buffer<u64>,
    bytes: Buffer<u64>,
}

/// The values go in `kept`, and the rest in the lane's scratch.
pub fn shred(
    lane: &mut Lane,
    kept: &mut Arena,
    layout: &Layout,
    leaf: &Leaf,
    path: &LeafPath,
    rows: &Selected<'_>,
) -> Result<Shredded> {
    let leaf_node = path.steps[path.steps.len() - 1].node;
    let source_for = |value_size| {
        let (read, size) = path.reading(leaf, value_size);
        Source {
            arrays: rows.window.order().arrays(leaf_node),
            read,
            size,
        }
    };
    let plain_size = leaf.value_size().unwrap_or(0);
    let depth = descend_to_leaf(
        lane,
        path,
        rows,
        source_for(plain_size),
        leaf.value_size().is_none(),
    )?;

    let limits = CutLimits {
        rows: layout
            .properties
            .data_page_row_count_limit()
            .try_into()
            .unwrap_or(u32::MAX),
        weight: layout.page_size() as u64,
    };
    let sums = CutRangesArgs {
        row_slots: depth.row_slots.ptr(),
        counts: depth.counts.ptr(),
        bytes: depth.bytes.ptr(),
        value_size: plain_size as u32,
        ..Default::default()
    };
    let cuts = cut_ranges(lane, &rows.parts, limits, rows.weight, sums)?;
    let total = cuts[cuts.len() - 1];

    let is_direct = path.is_eight_bit()
        && takes_all_bytes(layout, leaf, total.values as usize / rows.parts.len());
    let value_size = if is_direct { 1 } else { plain_size };
    let bytes_at = |cut: &Cut| {
        if is_direct {
            cut.values as usize
        } else {
            cut.bytes as usize
        }
    };

    let data = kept.alloc::<u8>(bytes_at(&total))?;
    let offsets = if value_size == 0 {
        lane.alloc::<u32>(total.values as usize + 1)?
    } else {
        Buffer::default()
    };
    let values = Values {
        data: data.ptr(),
        offsets: offsets.ptr(),
        size: value_size as u32,
        count: total.values,
    };
    let count = depth.slots.len();
    let team = (data.len() as u64 / count as u64 / BYTES_PER_THREAD)
        .clamp(1, GatherValuesArgs::THREADS.into());
    let team_bits = team.ilog2();
    let (slots, counts) = (depth.slots.ptr(), depth.counts.ptr());
    let args = GatherValuesArgs {
        slots,
        counts,
        bytes: depth.bytes.ptr(),
        source: source_for(value_size),
        values,
        count: count as u32,
        team_bits,
    };
    lane.launch_threads(count << team_bits, args)?;

    // Most entries are values inside a list, so the levels start out as theirs.
    let mut levels = |most: i16| {
        if most > 0 {
            lane.filled(total.entries as usize, most as u8)
        } else {
            Ok(Buffer::default())
        }
    };
    let (repetitions, definitions) = (
        levels(leaf.descr.max_rep_level())?,
        levels(leaf.descr.max_def_level())?,
    );
    if !repetitions.is_empty() || total.entries > total.values {
        let args = WriteLevelsArgs {
            slots,
            counts,
            definitions: definitions.ptr(),
            repetitions: repetitions.ptr(),
            count: count as u64,
        };
        lane.launch_threads(count, args)?;
    }

    let page = |[start, end]: &[Cut; 2]| PageRanges {
        rows: (end.row - start.row) as u32,
        entries: start.entries as usize..end.entries as usize,
        values: start.values as usize..end.values as usize,
        bytes: bytes_at(start)..bytes_at(end),
    };
    let page_at = |row: u32| cuts.partition_point(|cut| cut.row < row.into());
    Ok(Shredded {
        pages: cuts.array_windows().map(page).collect(),
        chunks: rows
            .parts
            .iter()
            .map(|part| page_at(part.start)..page_at(part.end))
            .collect(),
        repetitions,
        definitions,
        values,
        data,
        is_direct,
    })
}

fn descend_to_leaf(
    lane: &mut Lane,
    path: &LeafPath,
    rows: &Selected<'_>,
    source: Source,
    is_string: bool,
) -> Result<Depth> {
    let with_arrays = |step: &PathStep| Step {
        arrays: rows.window.order().arrays(step.node),
        ..step.step
    };
    let table = lane.upload(&path.steps.iter().map(with_arrays).collect::<Vec<_>>())?;
    let mut stretches: Vec<_> = path.steps.split_inclusive(PathStep::is_list).collect();
    let is_solid =
        |step: &PathStep| step.step.kind == STEP_INTO && !rows.window.has_nulls[step.node];
    if stretches.len() > 1 && !is_string && stretches[stretches.len() - 1].iter().all(is_solid) {
        // Every item of the innermost list is a value, so its slots need not be expanded.
        stretches.pop();
    }

    let (mut from, mut slots, mut row_slots) =
        (rows.slots, lane.alloc(rows.slots.len())?, Buffer::default());
    let mut first_step = 0;
    for (lists_entered, steps) in stretches.iter().enumerate() {
        let is_last = lists_entered + 1 == stretches.len();
        let counts = lane.alloc::<u64>(slots.len() + 1)?;
        let bytes = if is_last && is_string {
            lane.alloc::<u64>(slots.len() + 1)?
        } else {
            Buffer::default()
        };
        let args = DescendArgs {
            from: from.ptr(),
            slots: slots.ptr(),
            steps: table.item(first_step),
            counts: counts.ptr(),
            bytes: bytes.ptr(),
            source,
            step_count: steps.len() as u32,
            count: slots.len() as u32,
        };
        lane.launch_threads(slots.len(), args)?;
        lane.scan(counts)?;
        if !bytes.is_empty() {
            lane.scan(bytes)?;
        }
        if is_last {
            return Ok(Depth {
                slots,
                row_slots,
                counts,
                bytes,
            });
        }

        let count = lane.download(counts.slice(slots.len()..slots.len() + 1))?[0] as u32;
        let (items, item_row_slots) = (
            lane.alloc(count as usize)?,
            lane.alloc(rows.slots.len() + 1)?,
        );
        let args = ExpandArgs {
            parents: slots.ptr(),
            counts: counts.ptr(),
            parent_row_slots: row_slots.ptr(),
            slots: items.ptr(),
            row_slots: item_row_slots.ptr(),
            parent_count: slots.len() as u32,
            count,
            rows: rows.slots.len() as u32,
            repetition: lists_entered as u32 + 1,
        };
        lane.launch_threads(count as usize + 1, args)?;
        (from, slots, row_slots) = (items, items, item_row_slots);
        first_step += steps.len();
    }
    unreachable!("a path ends in a leaf")
}
