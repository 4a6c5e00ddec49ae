//! The CPU engine, which encodes on every core.

mod column;
mod recode;
mod sample;
mod shallow;
mod sort;
mod written;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::Result;
use rayon::prelude::*;

use super::rows::without_dictionaries;
use super::{Appetite, CORES, CutLimits, Engine, Footprint, Part, Rows, SLICES_PER_WINDOW};
use crate::format::{Chunk, Layout, RowGroup};
use crate::metrics::Metrics;
pub use recode::recode;

/// Key id and weight, and the sort's entry with its result.
const BYTES_PER_ROW: usize = 40;

pub struct CpuEngine {
    pub slice_weight: u64,
    pub metrics: Arc<Metrics>,
}

/// Rows in host memory, numbered through their batches.
#[derive(Default)]
pub struct HostRows {
    /// The columns of each batch; those that live on a device are absent.
    batches: Vec<Vec<Option<ArrayRef>>>,
    ends: Vec<u32>,
}

impl HostRows {
    pub fn push(&mut self, columns: Vec<Option<ArrayRef>>, rows: usize) {
        self.batches.push(columns);
        self.ends.push(self.len() + rows as u32);
    }

    pub fn len(&self) -> u32 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// A row's batch, and its place there.
    fn find(&self, row: u32) -> (usize, usize) {
        let batch = self.ends.partition_point(|end| *end <= row);
        (
            batch,
            (row - batch.checked_sub(1).map_or(0, |before| self.ends[before])) as usize,
        )
    }

    /// Encodes some columns of each part's rows, and returns a chunk for each of their leaves.
    pub fn encode(
        &self,
        layout: &Layout,
        columns: &[usize],
        parts: &[&[u32]],
        metrics: &Metrics,
    ) -> Result<Vec<Vec<Chunk>>> {
        CORES.install(|| {
            let parts: Vec<_> = parts.par_iter().map(|ids| self.locate(ids)).collect();
            // A column at a time, so that one part finds in the cache what another has read.
            let encode_column = |column: &usize| {
                let encode = |(batches, places): &Located| {
                    let of_batch = |batch: &usize| self.batches[*batch][*column].as_deref();
                    let sources: Vec<_> = batches.iter().filter_map(of_batch).collect();
                    let _timer = metrics.encode_time.timer();
                    column::encode(layout, *column, &sources, places)
                };
                parts.par_iter().map(encode).collect::<Result<Vec<_>>>()
            };
            let by_column: Vec<_> = columns
                .par_iter()
                .map(encode_column)
                .collect::<Result<_>>()?;
            let leaves = columns.iter().map(|it| layout.columns[*it].len()).sum();
            let mut by_part: Vec<_> = parts.iter().map(|_| Vec::with_capacity(leaves)).collect();
            for of_column in by_column {
                for (of_part, chunks) in by_part.iter_mut().zip(of_column) {
                    metrics
                        .cpu_pages
                        .add(chunks.iter().map(|it| it.meta.pages.len()).sum());
                    of_part.extend(chunks);
                }
            }
            Ok(by_part)
        })
    }

    /// Gathering costs time for each batch that it is given, so it is given only those in use.
    fn locate(&self, ids: &[u32]) -> Located {
        let (mut used, mut numbers) = (Vec::new(), vec![usize::MAX; self.batches.len()]);
        let (mut batch, mut rows_of_batch) = (0, 0..0);
        let place_of = |id: &u32| {
            if !rows_of_batch.contains(id) {
                let (found, row) = self.find(*id);
                (batch, rows_of_batch) = (found, id - row as u32..self.ends[found]);
            }
            if numbers[batch] == usize::MAX {
                numbers[batch] = used.len();
                used.push(batch);
            }
            (numbers[batch], (id - rows_of_batch.start) as usize)
        };
        let places = ids.iter().map(place_of).collect();
        (used, places)
    }
}

/// The batches that hold some rows, and for each row its batch among those and its place there.
type Located = (Vec<usize>, Vec<(usize, usize)>);

/// What the rows take once encoded, as one row group.
pub fn stored_size(layout: &Layout, rows: &Rows) -> Result<u64> {
    let places: Vec<_> = (0..rows.len()).map(|row| (0, row)).collect();
    let of_column = |column: usize| {
        let chunks = column::encode(
            layout,
            column,
            &[&without_dictionaries(&rows.columns[column])?],
            &places,
        )?;
        Ok(chunks
            .iter()
            .map(|chunk| chunk.meta.stored_size())
            .sum::<u64>())
    };
    CORES.install(|| {
        (0..layout.columns.len())
            .into_par_iter()
            .map(of_column)
            .sum()
    })
}

pub struct Window {
    rows: HostRows,
    order: Vec<u32>,
    weights: Vec<u32>,
}

impl Engine for CpuEngine {
    type Batch = Rows;
    type Space = ();
    type Window = Window;

    fn appetite(&self) -> Appetite {
        let slices_at_once = CORES.current_num_threads() + 1;
        Appetite {
            device_memory: None,
            slice_weight: self.slice_weight,
            slices_at_once,
            // A larger window would only be further from the caches, and overlap less with the input.
            slices_per_window: slices_at_once.min(SLICES_PER_WINDOW),
        }
    }

    fn prepare(&self, rows: Rows) -> Result<(Rows, Footprint)> {
        let columns = rows
            .columns
            .iter()
            .map(without_dictionaries)
            .collect::<Result<Vec<_>>>()?;
        let is_unchanged = columns
            .iter()
            .zip(&rows.columns)
            .all(|(a, b)| Arc::ptr_eq(a, b));
        let rows = if is_unchanged {
            rows
        } else {
            Rows {
                is_lent: rows.is_lent,
                ..Rows::new(columns, rows.is_sorted_by_last, rows.key_ids.to_vec())
            }
        };
        let host = rows.column_sizes.iter().sum::<usize>() + rows.len() * BYTES_PER_ROW;
        Ok((rows, Footprint { host, device: 0 }))
    }

    fn new_space(&self) {}

    fn place(&self, _: &mut (), _: &mut Rows) -> Result<bool> {
        Ok(true)
    }

    fn stage(&self, rows: &mut Rows) -> Result<()> {
        rows.make_own();
        Ok(())
    }

    fn order(&self, batches: Vec<Rows>, keys: usize) -> Result<(Window, Vec<u32>)> {
        let mut rows = HostRows::default();
        let (mut key_ids, mut weights) = (Vec::new(), Vec::new());
        for batch in &batches {
            rows.push(
                batch.columns.iter().cloned().map(Some).collect(),
                batch.len(),
            );
            key_ids.extend_from_slice(&batch.key_ids);
            weights.extend_from_slice(&batch.weights);
        }
        let sort_keys: Option<Vec<_>> = batches.iter().map(Rows::sort_keys).collect();
        let order = CORES.install(|| rows.sort(&key_ids, sort_keys.as_deref()));
        let end_of = |key| order.partition_point(|row| key_ids[*row as usize] <= key) as u32;
        let ends = (0..keys as u32).map(end_of).collect();
        Ok((
            Window {
                rows,
                order,
                weights,
            },
            ends,
        ))
    }

    fn cut(&self, window: &Window, ranges: &[Range<u32>], limits: CutLimits) -> Result<Vec<Part>> {
        let cut_range = |range: &Range<u32>| {
            let ids = &window.order[range.start as usize..range.end as usize];
            let weights = ids.iter().map(|id| u64::from(window.weights[*id as usize]));
            let (mut left, mut weights) = (weights.clone().sum::<u64>(), weights.peekable());
            let (mut parts, mut start) = (Vec::new(), range.start);
            while start < range.end {
                let even_share = |total: u64, limit: u64| total.div_ceil(total.div_ceil(limit));
                let most_rows = even_share((range.end - start).into(), limits.rows.into()) as u32;
                let most_weight = even_share(left, limits.weight);
                let mut part = Part {
                    rows: start..start,
                    weight: 0,
                };
                while let Some(weight) = weights.next_if(|weight| {
                    part.rows.is_empty()
                        || part.rows.end - start < most_rows && part.weight + weight <= most_weight
                }) {
                    part.rows.end += 1;
                    part.weight += weight;
                }
                (start, left) = (part.rows.end, left - part.weight);
                parts.push(part);
            }
            parts
        };
        Ok(CORES.install(|| ranges.par_iter().flat_map_iter(cut_range).collect()))
    }

    fn encode(
        &self,
        window: &Window,
        layout: &Layout,
        parts: &[Part],
    ) -> Result<Vec<Vec<RowGroup>>> {
        let columns: Vec<_> = (0..layout.columns.len()).collect();
        let ids_of = |part: &Part| &window.order[part.rows.start as usize..part.rows.end as usize];
        let ids: Vec<_> = parts.iter().map(ids_of).collect();
        let encoded = window.rows.encode(layout, &columns, &ids, &self.metrics)?;
        let group = |(chunks, ids): (_, &[u32])| {
            let rows = ids.len() as u64;
            vec![RowGroup { rows, chunks }]
        };
        Ok(encoded.into_iter().zip(ids).map(group).collect())
    }
}
