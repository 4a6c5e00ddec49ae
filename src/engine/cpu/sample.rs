//! Decides on a dictionary from a sample of a chunk's first values.

use hashbrown::HashMap;

use crate::cuda::abi::{SAMPLE_SIZE, Sample};
use crate::engine::dictionary::{self, Tally};
use crate::format::{Layout, Leaf};

/// The places to look at among `count` values.
pub fn draws(count: usize) -> impl Iterator<Item = usize> {
    let count = count as u64;
    let draw = move |n: u64| {
        let mixed = (n ^ n << 17).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        if count <= SAMPLE_SIZE.into() {
            n
        } else {
            ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32) % count
        }
    };
    (0..count.min(SAMPLE_SIZE.into())).map(move |n| draw(n) as usize)
}

/// The values that were drawn.
pub struct Drawn {
    pub hashes: Vec<u64>,
    /// Their mean PLAIN size.
    pub value_size: u64,
    /// The values that they were drawn from, without NULLs.
    pub among: usize,
    /// The chunk has this many times as many.
    pub scale: f64,
}

impl Drawn {
    pub fn wants_dictionary(self, layout: &Layout, leaf: &Leaf) -> bool {
        let mut counts = HashMap::<u64, u32>::with_capacity(2 * self.hashes.len());
        // How many values have been seen at least once, twice and three times.
        let mut seen = [0; 4];
        for hash in &self.hashes {
            let count = counts.entry(*hash).or_default();
            seen[(*count as usize).min(3)] += 1;
            *count += 1;
        }
        let sample = Sample {
            distinct: seen[0],
            seen_once: seen[0] - seen[1],
            seen_twice: seen[1] - seen[2],
        };
        let tally = |count: f64| Tally {
            count: count as u64,
            plain_size: count as u64 * self.value_size,
        };
        let present = self.among as f64;
        let mut distinct = dictionary::estimate_distinct(tally(present), sample);
        // More rows bring more values while most are still new, or if the old ones cannot return.
        if distinct.count as f64 > present / 2.0 || layout.is_sorted_by(leaf) {
            distinct = tally(distinct.count as f64 * self.scale);
        }
        dictionary::is_wanted(layout, leaf, tally(present * self.scale), distinct)
    }
}
