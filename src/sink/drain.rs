//! Empties closed windows: has the engine order each, cuts it into parts, and has those encoded a
//! slice at a time.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::Shared;
use super::files::{Files, Piece};
use super::runs::{RunPiece, Runs};
use super::sizing::Limits;
use super::tasks::Threads;
use super::windows::Lease;
use crate::engine::{CORES, Engine, Part};
use crate::format::RowGroup;

/// Slices that may wait for their files, beside those being encoded.
const SLICES_WAITING: u64 = 7;
/// Each part costs a slice some tables and pages of its own, whatever its weight.
const LEAST_WEIGHT_PER_LEAF: u64 = 512;

#[derive(Clone, Copy)]
pub enum Purpose {
    Files {
        is_last: bool,
    },
    /// One of several windows that ORDER BY has to merge, with the weight of a full one.
    Run {
        number: u32,
        weight: u64,
    },
}

/// Where a part belongs.
#[derive(Clone, Copy)]
struct Origin {
    key: usize,
    /// Among all rows of its key in the write, or in the run.
    first_row: u64,
    ends_key: bool,
}

/// The window's memory goes before its lease.
struct Ordered<E: Engine> {
    window: E::Window,
    _lease: Lease,
}

pub struct Drain<E: Engine> {
    shared: Arc<Shared>,
    engine: Arc<E>,
    limits: Limits,
    workers: usize,
    orderer: Threads,
    encoders: Threads,
    /// By key, the rows that earlier windows sent to its files.
    rows_sent: Mutex<Vec<u64>>,
    pub files: Arc<Files>,
    runs: Option<Runs>,
}

impl<E: Engine> Drain<E> {
    pub(super) fn new(shared: &Arc<Shared>, engine: &Arc<E>, workers: usize) -> Result<Self> {
        let limits = Limits::new(&shared.spec)?;
        Ok(Self {
            shared: Arc::clone(shared),
            engine: Arc::clone(engine),
            limits,
            workers,
            orderer: Threads::new("gpu-sink-order", 1),
            encoders: Threads::new("gpu-sink-encode", engine.appetite().slices_at_once),
            rows_sent: Mutex::default(),
            files: Arc::new(Files::new(shared, limits, workers)),
            runs: (!shared.spec.sort.is_empty())
                .then(|| Runs::new(&shared.spec.held))
                .transpose()?,
        })
    }

    pub fn take_runs(&self) -> Vec<RunPiece> {
        self.runs.as_ref().map(Runs::take).unwrap_or_default()
    }

    /// `staged` waits for the window's batches, and gives none if one of them failed the write.
    pub fn start(
        self: &Arc<Self>,
        purpose: Purpose,
        lease: Lease,
        staged: impl FnOnce() -> Option<Vec<E::Batch>> + Send + 'static,
    ) {
        let this = Arc::clone(self);
        self.shared.metrics.windows.add(1);
        self.orderer.run(
            self.shared.tasks.job(move || {
                staged().map_or(Ok(()), |batches| this.drain(batches, purpose, lease))
            }),
        );
    }

    fn drain(
        self: &Arc<Self>,
        batches: Vec<E::Batch>,
        purpose: Purpose,
        lease: Lease,
    ) -> Result<()> {
        let timer = self.shared.metrics.order_time.timer();
        let (window, key_ends) = self.engine.order(batches, self.shared.keys.len())?;
        let parts = self.cut(&window, &key_ends, purpose)?;
        timer.done();

        let ordered = Arc::new(Ordered::<E> {
            window,
            _lease: lease,
        });
        let appetite = self.engine.appetite();
        let most_output = (appetite.slice_weight
            * (appetite.slices_at_once as u64 + SLICES_WAITING)
            * self.workers as u64)
            .min(self.shared.memory.for_output() as u64);
        let cost = |part: &Part| {
            part.weight
                .max(LEAST_WEIGHT_PER_LEAF * self.shared.spec.layout.leaves.len() as u64)
        };
        let mut parts = parts.into_iter().peekable();
        while parts.peek().is_some() {
            let (mut slice, mut origins, mut weight) = (Vec::new(), Vec::new(), 0);
            while let Some((part, origin)) = parts
                .next_if(|(part, _)| weight == 0 || weight + cost(part) <= appetite.slice_weight)
            {
                weight += cost(&part);
                slice.push(part);
                origins.push(origin);
            }
            let permit = self.shared.tasks.reserve_output(weight, most_output)?;
            // An engine with a device puts its output in pinned memory, which it charges itself.
            let charge = self
                .shared
                .memory
                .charge(if appetite.device_memory.is_none() {
                    weight as usize
                } else {
                    0
                });
            let (this, ordered) = (Arc::clone(self), Arc::clone(&ordered));
            self.encoders.run(self.shared.tasks.job(move || {
                let layout = this
                    .runs
                    .as_ref()
                    .filter(|_| matches!(purpose, Purpose::Run { .. }))
                    .map_or(&this.shared.spec.layout, Runs::layout);
                let groups = this.engine.encode(&ordered.window, layout, &slice)?;
                drop(ordered);
                let hold = Arc::new((charge, permit));
                let deliver = |(part, origin, groups)| {
                    this.deliver(purpose, part, origin, groups, Arc::clone(&hold) as _)
                };
                let encoded = slice
                    .iter()
                    .zip(origins)
                    .zip(groups)
                    .map(|((part, origin), groups)| (part, origin, groups));
                let encoded: Vec<_> = encoded.collect();
                match purpose {
                    Purpose::Files { .. } => encoded.into_iter().try_for_each(deliver),
                    // Each piece of a run gets a footer, which is too much for the few encoders.
                    Purpose::Run { .. } => {
                        CORES.install(|| encoded.into_par_iter().try_for_each(deliver))
                    }
                }
            }));
        }
        Ok(())
    }

    fn cut(
        &self,
        window: &E::Window,
        key_ends: &[u32],
        purpose: Purpose,
    ) -> Result<Vec<(Part, Origin)>> {
        let rows_of =
            |key: usize| key.checked_sub(1).map_or(0, |before| key_ends[before])..key_ends[key];
        let slice_weight = self.engine.appetite().slice_weight;
        let mut earlier = vec![0; key_ends.len()];
        let mut ranges: Vec<Range<u32>> = Vec::new();
        let limits = match purpose {
            Purpose::Files { .. } => {
                let mut sent = self.rows_sent.lock();
                sent.resize(key_ends.len(), 0);
                earlier.clone_from(&sent);
                for (key, sent) in sent.iter_mut().enumerate() {
                    self.limits
                        .split_at_counts(rows_of(key), *sent, &mut ranges);
                    *sent += rows_of(key).len() as u64;
                }
                self.limits.for_parts(&self.shared.spec, slice_weight)
            }
            Purpose::Run { weight, .. } => {
                ranges.extend(
                    (0..key_ends.len())
                        .map(rows_of)
                        .filter(|rows| !rows.is_empty()),
                );
                Runs::part_limits(weight, slice_weight)
            }
        };

        let mut turns = vec![0u32; key_ends.len()];
        let locate = |part: Part| {
            let key = key_ends.partition_point(|end| *end <= part.rows.start);
            let first_row = earlier[key] + u64::from(part.rows.start - rows_of(key).start);
            let ends_key = matches!(purpose, Purpose::Files { is_last: true })
                && part.rows.end == key_ends[key];
            turns[key] += 1;
            (
                turns[key],
                (
                    part,
                    Origin {
                        key,
                        first_row,
                        ends_key,
                    },
                ),
            )
        };
        // Keys take turns, since each file is written by one thread.
        let mut parts: Vec<_> = self
            .engine
            .cut(window, &ranges, limits)?
            .into_iter()
            .map(locate)
            .collect();
        parts.sort_by_key(|(turn, _)| *turn);
        Ok(parts.into_iter().map(|(_, part)| part).collect())
    }

    fn deliver(
        &self,
        purpose: Purpose,
        part: &Part,
        origin: Origin,
        groups: Vec<RowGroup>,
        hold: Arc<dyn Send + Sync>,
    ) -> Result<()> {
        let Origin {
            key,
            mut first_row,
            ends_key,
        } = origin;
        let end = first_row + part.rows.len() as u64;
        for group in groups {
            let rows = group.rows;
            match (purpose, &self.runs) {
                (Purpose::Run { number, .. }, Some(runs)) => {
                    runs.keep(&self.shared, (key, number, first_row), part.weight, group)?
                }
                _ => {
                    let piece = Piece {
                        group,
                        weight: part.weight,
                        ends_key: ends_key && first_row + rows == end,
                    };
                    self.files.deliver(key, first_row, piece, Arc::clone(&hold));
                }
            }
            first_row += rows;
        }
        Ok(())
    }
}
