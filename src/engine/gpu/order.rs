//! A window on the device: its batches, and its row ids in order.

use std::ops::Range;
use std::sync::Arc;

use super::stage::Batch;
use crate::cuda::abi::{self, *};
use crate::cuda::{Arena, Buffer, DevicePool, Lane, Result};
use crate::engine::cpu::HostRows;
use crate::engine::{CORES, CutLimits, Part};

/// A radix sort takes a pass for each byte, so longer sort keys are compared on the host.
const LONGEST_RADIX_KEY: usize = 256;

pub struct Window {
    batches: Vec<Batch>,
    pub host: HostRows,
    /// By node: whether any batch has a NULL there.
    pub has_nulls: Vec<bool>,
    pool: Arc<DevicePool>,
    order: Option<Order>,
}

pub struct Order {
    pub batches: Batches,
    pub rows: Buffer<u32>,
    /// By node, then by batch.
    arrays: Buffer<abi::Array>,
    _arena: Arena,
}

impl Order {
    /// The address of a node's arrays.
    pub fn arrays(&self, node: usize) -> u64 {
        self.arrays.item(node * self.batches.count as usize)
    }
}

impl Window {
    pub fn new(mut batches: Vec<Batch>, pool: &Arc<DevicePool>) -> Self {
        let mut host = HostRows::default();
        for batch in &mut batches {
            batch.order.first_row = host.len().into();
            host.push(std::mem::take(&mut batch.host_columns), batch.rows);
        }
        let has_nulls = (0..batches[0].arrays.len())
            .map(|node| batches.iter().any(|batch| batch.arrays[node].validity != 0));
        Self {
            has_nulls: has_nulls.collect(),
            batches,
            host,
            pool: Arc::clone(pool),
            order: None,
        }
    }

    pub fn order(&self) -> &Order {
        self.order
            .as_ref()
            .expect("the engine hands out only sorted windows")
    }

    pub fn set_order(&mut self, order: Order) {
        self.order = Some(order);
    }

    fn longest_sort_key(&self) -> usize {
        self.batches
            .iter()
            .map(|batch| batch.longest_sort_key)
            .max()
            .unwrap_or(0)
    }

    pub fn sort_on_host_if_needed(&self) -> Option<Vec<u32>> {
        let keys: Option<Vec<_>> = self
            .batches
            .iter()
            .map(|batch| batch.host_keys.as_ref())
            .collect();
        let keys = keys.filter(|_| self.longest_sort_key() > LONGEST_RADIX_KEY)?;
        let key_ids: Vec<_> = keys
            .iter()
            .flat_map(|(ids, _)| ids.iter().copied())
            .collect();
        let sort_keys: Vec<_> = keys.iter().map(|(_, sort_keys)| sort_keys).collect();
        Some(CORES.install(|| self.host.sort(&key_ids, Some(&sort_keys))))
    }

    /// Returns the order, and where the rows of each key id end in it.
    pub fn sort(
        &self,
        lane: &mut Lane,
        keys: usize,
        sorted_on_host: Option<&[u32]>,
    ) -> Result<(Order, Vec<u32>)> {
        let count = self.host.len() as usize;
        let batches: Vec<_> = self.batches.iter().map(|batch| batch.order).collect();
        let by_node = |node| self.batches.iter().map(move |batch| batch.arrays[node]);
        let arrays: Vec<_> = (0..self.has_nulls.len()).flat_map(by_node).collect();
        let mut arena = Arena::new(&self.pool);
        let (batch_table, array_table) = (arena.alloc(batches.len())?, arena.alloc(arrays.len())?);
        let window = Batches {
            batches: batch_table.ptr(),
            count: batches.len() as u64,
        };
        let order = Order {
            batches: window,
            rows: arena.alloc(count)?,
            arrays: array_table,
            _arena: arena,
        };

        let mut work = || {
            lane.upload_to(&batches, batch_table)?;
            lane.upload_to(&arrays, array_table)?;
            let mut sort = RadixSort::new(lane, window, order.rows)?;
            if let Some(rows) = sorted_on_host {
                lane.upload_to(rows, order.rows)?;
                sort.load(lane, KEY_ID_WORD)?;
            } else {
                lane.launch_threads(
                    count,
                    NumberRowsArgs {
                        rows: order.rows.ptr(),
                        count: count as u64,
                    },
                )?;
                for word in (0..self.longest_sort_key().div_ceil(4) as u32)
                    .rev()
                    .chain([KEY_ID_WORD])
                {
                    sort.sort_by(lane, word)?;
                }
                if sort.rows[0].ptr() != order.rows.ptr() {
                    lane.launch_threads(
                        count,
                        CopyWordsArgs {
                            from: sort.rows[0].ptr(),
                            to: order.rows.ptr(),
                            count: count as u64,
                        },
                    )?;
                }
            }
            let ends = lane.alloc::<u32>(keys)?;
            let args = FindKeysArgs {
                sorted_key_ids: sort.words[0].ptr(),
                ends: ends.ptr(),
                count: count as u32,
                keys: keys as u32,
            };
            lane.launch_threads(keys, args)?;
            lane.download(ends)
        };
        let ends = work();
        // Also after a failure, the kernels must be done before the order's memory is reused.
        lane.wait()?;
        Ok((order, ends?))
    }

    pub fn cut(
        &self,
        lane: &mut Lane,
        ranges: &[Range<u32>],
        limits: CutLimits,
    ) -> Result<Vec<Part>> {
        let Order {
            batches: window,
            rows,
            ..
        } = *self.order();
        let weights = lane.alloc::<u64>(rows.len() + 1)?;
        lane.launch_threads(
            rows.len(),
            WeighRowsArgs {
                window,
                rows: rows.ptr(),
                weights: weights.ptr(),
                count: rows.len() as u64,
            },
        )?;
        lane.scan(weights)?;
        let total = self.batches.iter().map(|batch| batch.weight).sum();
        let cuts = cut_ranges(
            lane,
            ranges,
            limits,
            total,
            CutRangesArgs {
                bytes: weights.ptr(),
                ..Default::default()
            },
        )?;
        let part = |[start, end]: &[Cut; 2]| Part {
            rows: start.row as u32..end.row as u32,
            weight: end.bytes - start.bytes,
        };
        Ok(cuts.array_windows().map(part).collect())
    }
}

/// Cuts ranges that follow each other from row 0, by the running sums named in `sums`, which end
/// at no more than `total`. Returns the totals at row 0 and at the end of each cut, in order.
pub fn cut_ranges(
    lane: &mut Lane,
    ranges: &[Range<u32>],
    limits: CutLimits,
    total: u64,
    sums: CutRangesArgs,
) -> Result<Vec<Cut>> {
    let rows = ranges.last().map_or(0, |range| range.end) as usize;
    let table: Vec<_> = ranges
        .iter()
        .map(|range| RowRange {
            first: range.start,
            end: range.end,
        })
        .collect();
    // Uneven rows can make more cuts than this; then the count tells how many.
    let mut capacity = rows
        .min(2 * (ranges.len() + rows / limits.rows as usize + (total / limits.weight) as usize));
    loop {
        let (cuts, cut_count) = (
            lane.filled::<Cut>(capacity + 1, 0)?,
            lane.filled::<u32>(1, 0)?,
        );
        let args = CutRangesArgs {
            ranges: lane.upload(&table)?.ptr(),
            cuts: cuts.item(1),
            cut_count: cut_count.ptr(),
            max_bytes: limits.weight,
            max_rows: limits.rows,
            range_count: ranges.len() as u32,
            capacity: capacity as u32,
            ..sums
        };
        lane.launch_threads(ranges.len(), args)?;
        let mut cuts = lane.download(cuts)?;
        let needed = if cuts[capacity].row == 0 {
            0
        } else {
            lane.download(cut_count)?[0] as usize
        };
        if needed <= capacity {
            cuts.sort_unstable_by_key(|cut| cut.row);
            cuts.dedup_by_key(|cut| cut.row);
            return Ok(cuts);
        }
        capacity = needed;
    }
}

/// The first of each pair of buffers holds the present order.
struct RadixSort {
    window: Batches,
    rows: [Buffer<u32>; 2],
    words: [Buffer<u32>; 2],
    offsets: Buffer<u64>,
    tiles: usize,
}

impl RadixSort {
    fn new(lane: &mut Lane, window: Batches, rows: Buffer<u32>) -> Result<Self> {
        let tiles = rows.len().div_ceil(SORT_TILE as usize);
        Ok(Self {
            window,
            rows: [rows, lane.alloc(rows.len())?],
            words: [lane.alloc(rows.len())?, lane.alloc(rows.len())?],
            offsets: lane.alloc((tiles << DIGIT_BITS) + 1)?,
            tiles,
        })
    }

    /// Reads a word of each row's key, and returns the bits in which any two differ.
    fn load(&self, lane: &mut Lane, word: u32) -> Result<u32> {
        let (differing, count) = (lane.filled::<u32>(1, 0)?, self.rows[0].len());
        let args = LoadWordsArgs {
            window: self.window,
            rows: self.rows[0].ptr(),
            words: self.words[0].ptr(),
            differing: differing.ptr(),
            count: count as u32,
            word,
        };
        lane.launch_threads(count, args)?;
        Ok(lane.download(differing)?[0])
    }

    fn sort_by(&mut self, lane: &mut Lane, word: u32) -> Result<()> {
        let mut differing = u64::from(self.load(lane, word)?);
        while differing != 0 {
            let shift = differing.trailing_zeros();
            let bits = DIGIT_BITS.min(differing.bit_width() - shift);
            let digits = Digits {
                words: self.words[0].ptr(),
                offsets: self.offsets.ptr(),
                count: self.rows[0].len() as u64,
                shift,
                bits,
            };
            lane.launch(self.tiles, CountDigitsArgs { digits })?;
            lane.scan(self.offsets.slice(0..(self.tiles << bits) + 1))?;
            let [rows, sorted_rows] = self.rows.map(Buffer::ptr);
            lane.launch(
                self.tiles,
                ScatterDigitsArgs {
                    digits,
                    rows,
                    sorted_words: self.words[1].ptr(),
                    sorted_rows,
                },
            )?;
            self.rows.reverse();
            self.words.reverse();
            differing &= !0 << (shift + bits);
        }
        Ok(())
    }
}
