//! When a column chunk gets a dictionary. Both engines decide here.

use parquet::basic::Compression;

use crate::cuda::abi::{SAMPLE_SIZE, Sample};
use crate::format::{DictionaryUse, Layout, Leaf};

/// Compression takes much of what a dictionary saves, so it has to save more than a little.
const WORTHWHILE_SHARE: f64 = 0.75;
/// A sorted column's repeats are neighbours, which compress better than indices do, until their
/// runs are this long.
const LEAST_RUN_IF_SORTED: u64 = 32;
/// The dictionary of all bytes costs a page of 1 KiB, so a chunk should be much larger.
const LEAST_VALUES_FOR_ALL_BYTES: usize = 4096;

/// Some values of one leaf: all those of a chunk, or its distinct ones.
#[derive(Clone, Copy)]
pub struct Tally {
    pub count: u64,
    pub plain_size: u64,
}

pub fn index_bits(entries: u64) -> u32 {
    entries.max(2).next_power_of_two().ilog2()
}

/// The dictionary in which an 8-bit value is its own index.
pub fn all_bytes(leaf: &Leaf) -> [i32; 256] {
    std::array::from_fn(|byte| leaf.order.widen_byte(byte as i8))
}

/// Whether a chunk of so many 8-bit values should use `all_bytes`.
pub fn takes_all_bytes(layout: &Layout, leaf: &Leaf, values: usize) -> bool {
    leaf.descr.max_rep_level() > 0
        && leaf.dictionary != DictionaryUse::Never
        && leaf.bloom_filter.is_none()
        && layout.properties.dictionary_page_size_limit() >= size_of::<[i32; 256]>()
        && values >= LEAST_VALUES_FOR_ALL_BYTES
}

/// Whether a chunk should use a dictionary, given what would be in it.
pub fn is_wanted(layout: &Layout, leaf: &Leaf, all: Tally, distinct: Tally) -> bool {
    let encoded_size = distinct.plain_size + all.count * u64::from(index_bits(distinct.count)) / 8;
    let fits = all.count > 0
        && distinct.plain_size <= layout.properties.dictionary_page_size_limit() as u64;
    match leaf.dictionary {
        DictionaryUse::Never => false,
        DictionaryUse::WhereItPays
            if layout.is_sorted_by(leaf)
                && leaf.compression != Compression::UNCOMPRESSED
                && all.count < LEAST_RUN_IF_SORTED * distinct.count =>
        {
            false
        }
        DictionaryUse::WhereItPays => {
            fits && (encoded_size as f64) < all.plain_size as f64 * WORTHWHILE_SHARE
        }
        DictionaryUse::Always => fits,
    }
}

/// Estimates the distinct values from a sample: all values if they are few, else `SAMPLE_SIZE`
/// drawn at random. Chao's estimator errs low, so a dictionary that would pay is rarely missed.
pub fn estimate_distinct(all: Tally, sample: Sample) -> Tally {
    let (once, twice) = (u64::from(sample.seen_once), u64::from(sample.seen_twice));
    let unseen = if all.count <= SAMPLE_SIZE.into() {
        0
    } else {
        once * once.saturating_sub(1) / (2 * (twice + 1))
    };
    let count = (u64::from(sample.distinct) + unseen).min(all.count);
    Tally {
        count,
        plain_size: all.plain_size * count / all.count.max(1),
    }
}
