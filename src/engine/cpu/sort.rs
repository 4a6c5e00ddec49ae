//! Orders row ids on the host.

use std::cmp::Ordering;

use datafusion::arrow::array::BinaryArray;
use rayon::prelude::*;

use super::HostRows;

/// This many bytes of each sort key ride along with its row, and settle most comparisons.
const START: usize = 11;

impl HostRows {
    /// Row ids in stable order of key id, then sort key. `sort_keys` has an array for each batch.
    pub fn sort(&self, key_ids: &[u32], sort_keys: Option<&[&BinaryArray]>) -> Vec<u32> {
        let Some(sort_keys) = sort_keys else {
            return by_key(key_ids);
        };
        let numbered = key_ids
            .par_iter()
            .enumerate()
            .map(|(row, key)| (*key, row as u32));
        let sort_key = |row| {
            let (batch, index) = self.find(row);
            sort_keys[batch].value(index)
        };
        let with_start = |(key, row): (u32, u32)| {
            let (bytes, mut entry) = (sort_key(row), [0; 16]);
            let size = bytes.len().min(START);
            entry[..4].copy_from_slice(&key.to_be_bytes());
            entry[4..4 + size].copy_from_slice(&bytes[..size]);
            entry[15] = u8::from(bytes.len() > START);
            let entry = u128::from_be_bytes(entry);
            ([(entry >> 64) as u64, entry as u64], row)
        };
        let mut rows: Vec<_> = numbered.map(with_start).collect();
        rows.par_sort_unstable_by(|(a, row_a), (b, row_b)| {
            let is_longer = a[1] & 1 == 1;
            let rest = || {
                if is_longer {
                    sort_key(*row_a).cmp(sort_key(*row_b))
                } else {
                    Ordering::Equal
                }
            };
            a.cmp(b).then_with(rest).then(row_a.cmp(row_b))
        });
        rows.into_par_iter().map(|(_, row)| row).collect()
    }
}

/// A counting sort.
fn by_key(key_ids: &[u32]) -> Vec<u32> {
    let mut next = vec![0; key_ids.iter().max().map_or(0, |key| *key as usize + 1)];
    key_ids.iter().for_each(|key| next[*key as usize] += 1);
    let mut start = 0;
    for count in &mut next {
        start += std::mem::replace(count, start);
    }
    let mut rows = vec![0; key_ids.len()];
    for (row, key) in key_ids.iter().enumerate() {
        rows[next[*key as usize]] = row as u32;
        next[*key as usize] += 1;
    }
    rows
}
