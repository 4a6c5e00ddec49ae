//! Decodes a unit of pages on the device, into a tree of Arrow arrays for each column.
//!
//! The arrays are `is_unpacked`: a string is a span of its page, a boolean is a byte, and a list of
//! fixed size has offsets. Every size is known from the survey, so nothing waits for the device.

mod plan;

use plan::{ColumnPlan, Plan};

use crate::cuda::abi::*;
use crate::cuda::{Buffer, Lane, Result};
use crate::pages::{ColumnPages, Unit};

pub struct Decoded {
    /// For each column, its lists and then its leaf. The unit's rows start at `first_row` of the first.
    pub columns: Vec<Vec<Array>>,
    /// In the lane's scratch. Unless it ends up 0, the pages are damaged and the values wrong.
    pub faults: Buffer<u32>,
}

/// The size of the block that `decode` leaves its result in.
pub fn block_size(unit: &Unit) -> usize {
    Plan::new(unit, Default::default()).block_size()
}

/// Queues the work on `lane`, whose scratch it takes. `block` must last until that is over.
pub fn decode(lane: &mut Lane, unit: &Unit, block: Buffer<u8>) -> Result<Decoded> {
    let sizes = Plan::new(unit, Default::default());
    let passing = lane.alloc::<u8>(sizes.passing.size)?;
    let shelved = lane.alloc::<u8>(sizes.shelved.size)?;
    let (lasting, results) = (
        block.slice(0..sizes.lasting.size),
        block.slice(sizes.lasting.size..sizes.block_size()),
    );
    let plan = Plan::new(unit, [passing, shelved, lasting, results].map(Buffer::ptr));
    lane.upload_bulk(&plan.passing.contents, passing)?;
    lane.upload_bulk(&plan.lasting.contents, lasting)?;
    lane.upload_shelved(&plan.shelved.contents, shelved)?;

    let faults = lane.filled::<u32>(1, 0)?;
    let mut columns = Vec::new();
    for (column, plan) in unit.columns.iter().zip(plan.columns) {
        for validity in &plan.validities {
            lane.fill(results.slice(validity.clone()), 0)?;
        }
        lane.scoped(|lane| decode_column(lane, column, &plan, faults))?;
        columns.push(plan.arrays);
    }
    Ok(Decoded { columns, faults })
}

fn decode_column(
    lane: &mut Lane,
    column: &ColumnPages,
    plan: &ColumnPlan,
    faults: Buffer<u32>,
) -> Result<()> {
    let (shape, leaf) = (&column.shape, &plan.arrays[plan.arrays.len() - 1]);
    let pages = EncodedPages {
        pages: lane.upload(&plan.pages)?.ptr(),
        count: plan.pages.len() as u64,
    };
    let mut value_slots = Buffer::<u32>::default();
    for (index, (depth, array)) in shape.depths.iter().zip(&plan.arrays).enumerate() {
        let is_leaf = depth.offset_size == 0;
        if is_leaf && array.validity == 0 {
            break;
        } else if is_leaf {
            value_slots = lane.alloc(plan.values)?;
        }
        lane.scoped(|lane| {
            let (words, counts) = (
                lane.alloc::<LevelWord>(plan.words)?,
                lane.alloc(plan.words + 1)?,
            );
            let args = MarkLevelsArgs {
                column: pages,
                words: words.ptr(),
                counts: counts.ptr(),
                word_count: plan.words as u32,
                depth: index as u32,
                slot_level: depth.slot_level,
                valid_level: depth.valid_level,
                is_leaf: is_leaf.into(),
            };
            lane.launch_threads(plan.words, args)?;
            lane.scan(counts)?;
            let args = PlaceSlotsArgs {
                words: words.ptr(),
                counts: counts.ptr(),
                validity: array.validity,
                offsets: if is_leaf { 0 } else { array.values },
                value_slots: value_slots.ptr(),
                word_count: plan.words as u32,
                offset_size: depth.offset_size,
            };
            lane.launch_threads(plan.words + 1, args)
        })?;
    }

    for join in &plan.joins {
        lane.launch_threads(join.count as usize, *join)?;
    }
    let mut delta_sums = Buffer::default();
    if plan.pages.iter().any(|page| page.encoding == VALUES_DELTAS) {
        delta_sums = lane.alloc(plan.values + 1)?;
        lane.launch(
            plan.tiles,
            UnpackDeltasArgs {
                column: pages,
                deltas: delta_sums.ptr(),
            },
        )?;
        lane.scan(delta_sums)?;
    }
    let args = DecodeValuesArgs {
        column: pages,
        dictionary: plan.dictionary,
        delta_sums: delta_sums.ptr(),
        value_slots: value_slots.ptr(),
        out: leaf.values,
        faults: faults.ptr(),
        store: shape.store,
        stored_size: shape.stored_size as u32,
        plain_size: shape.plain_size as u64,
    };
    lane.launch(plan.tiles, args)
}
