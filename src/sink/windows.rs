//! Admits rows to the window that is filling, closes it when it is worth encoding, and makes the
//! input wait while the budgets are spent.

use std::sync::Arc;

use async_trait::async_trait;
use crossbeam_channel::{Receiver, Sender};
use datafusion::common::{Result, internal_datafusion_err, resources_err};
use tokio::sync::{Mutex, Semaphore, watch};

use super::drain::{Drain, Purpose};
use super::sizing::{Profile, Sizing};
use super::{Shared, files::Sealed, runs};
use crate::engine::{CORES, Engine, Footprint, Rows};
use crate::memory::Charge;

/// One thread stages this much, so that large batches are spread over the cores.
const STAGED_WEIGHT: u64 = 6 << 20;
/// Row ids have 32 bits.
const MOST_ROWS: usize = 1 << 30;

/// A write with its engine chosen.
#[async_trait]
pub trait Pipeline: Send + Sync {
    async fn push(&self, rows: Rows) -> Result<()>;

    /// Writes what is left, and closes every file.
    async fn seal(&self) -> Result<Vec<Sealed>>;
}

/// The windows that are closed, and not yet encoded.
#[derive(Clone, Copy, Default)]
struct Draining {
    windows: usize,
    footprint: Footprint,
}

/// A closed window's hold on the budgets.
pub struct Lease {
    draining: watch::Sender<Draining>,
    footprint: Footprint,
    charge: Option<Charge>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.charge = None;
        self.draining.send_modify(|draining| {
            draining.windows -= 1;
            draining.footprint = draining.footprint - self.footprint;
        });
    }
}

/// Batches with their places in a window, as their staging ends.
type Staged<E> = (usize, <E as Engine>::Batch);

struct Filling<E: Engine> {
    space: E::Space,
    staged: (Sender<Staged<E>>, Receiver<Staged<E>>),
    batches: usize,
    rows: usize,
    weight: u64,
    footprint: Footprint,
    charge: Charge,
}

struct State<E: Engine> {
    filling: Filling<E>,
    closed_weight: u64,
    runs: u32,
    heaviest_run: u64,
    /// Set while runs are merged, when only the merge knows where a window may end.
    is_merging: bool,
}

pub struct Windows<E: Engine> {
    shared: Arc<Shared>,
    engine: Arc<E>,
    drain: Arc<Drain<E>>,
    sizing: Sizing,
    /// For all windows together. One takes three quarters at most, so the next can begin.
    budget: Footprint,
    state: Mutex<State<E>>,
    draining: watch::Sender<Draining>,
    staging: Arc<Semaphore>,
}

impl<E: Engine> Filling<E> {
    fn new(engine: &E, shared: &Shared) -> Self {
        Self {
            space: engine.new_space(),
            staged: crossbeam_channel::unbounded(),
            batches: 0,
            rows: 0,
            weight: 0,
            footprint: Footprint::default(),
            charge: shared.memory.charge(0),
        }
    }
}

impl<E: Engine> Windows<E> {
    pub(super) fn new(shared: &Arc<Shared>, engine: E, profile: Profile) -> Result<Self> {
        let (appetite, engine) = (engine.appetite(), Arc::new(engine));
        let state = State {
            filling: Filling::new(&*engine, shared),
            closed_weight: 0,
            runs: 0,
            heaviest_run: 0,
            is_merging: false,
        };
        let staged_at_once = (shared.memory.for_output() / STAGED_WEIGHT as usize)
            .clamp(1, 2 * CORES.current_num_threads());
        Ok(Self {
            shared: Arc::clone(shared),
            drain: Arc::new(Drain::new(shared, &engine)?),
            engine,
            sizing: Sizing::new(&shared.spec, profile, appetite.slice_weight),
            budget: Footprint {
                host: shared.memory.for_windows(),
                device: appetite.device_memory.unwrap_or(0),
            },
            state: Mutex::new(state),
            draining: watch::Sender::default(),
            staging: Arc::new(Semaphore::new(staged_at_once)),
        })
    }

    fn is_sorting(&self) -> bool {
        !self.shared.spec.sort.is_empty()
    }

    async fn admit(&self, rows: Rows) -> Result<()> {
        let (count, weight) = (rows.len(), rows.weight);
        let (mut batch, footprint) = self.engine.prepare(rows)?;
        let permit = Arc::clone(&self.staging)
            .acquire_owned()
            .await
            .map_err(|error| internal_datafusion_err!("{error}"))?;

        let mut state = self.state.lock().await;
        let mut changes = self.draining.subscribe();
        let mut is_charged = false;
        loop {
            let draining = *changes.borrow_and_update();
            let can_close = state.filling.batches > 0 && !state.is_merging;
            if can_close && self.is_full(&state, count, weight, footprint) {
                self.close(&mut state, false);
                is_charged = false;
                continue;
            }
            let filling = &mut state.filling;
            // Enough is taken in ahead to keep the cores busy, and no more.
            let may_fill_ahead = draining.windows == 1
                && (self.is_sorting() || filling.weight < self.sizing.smallest_window())
                && (draining.footprint + filling.footprint + footprint).fits(self.budget);
            if draining.windows == 0 || may_fill_ahead {
                is_charged = is_charged || filling.charge.try_grow(footprint.host);
                // When others hold the pool, a write goes on with a small window rather than none.
                if !is_charged
                    && draining.windows == 0
                    && (!can_close || filling.footprint.host < self.budget.host / 8)
                {
                    filling.charge.grow(footprint.host);
                    is_charged = true;
                }
                if is_charged && self.engine.place(&mut filling.space, &mut batch)? {
                    break;
                }
            }
            match draining.windows {
                0 if can_close => {
                    self.close(&mut state, false);
                    is_charged = false;
                }
                0 => {
                    return resources_err!(
                        "not enough free device memory for {} more bytes of rows; free some, raise gpu.memory_limit, or SET gpu.engine = 'cpu'",
                        footprint.device
                    );
                }
                _ => changes.changed().await.expect("this holds the sender"),
            }
        }

        let filling = &mut state.filling;
        let (position, staged) = (filling.batches, filling.staged.0.clone());
        filling.batches += 1;
        filling.rows += count;
        filling.weight += weight;
        filling.footprint = filling.footprint + footprint;
        drop(state);

        let (engine, metrics) = (Arc::clone(&self.engine), Arc::clone(&self.shared.metrics));
        let stage = self.shared.tasks.job(move || {
            let (_timer, _permit) = (metrics.stage_time.timer(), permit);
            engine.stage(&mut batch)?;
            let _ = staged.send((position, batch));
            Ok(())
        });
        if footprint.device == 0 {
            stage()
        } else {
            CORES.spawn(stage)
        }
        Ok(())
    }

    fn is_full(&self, state: &State<E>, rows: usize, weight: u64, footprint: Footprint) -> bool {
        let filling = &state.filling;
        let largest = Footprint {
            host: self.budget.host / 4 * 3,
            device: self.budget.device / 4 * 3,
        };
        let wanted = || {
            self.sizing
                .window_weight(self.shared.keys.len(), state.closed_weight)
        };
        !(filling.footprint + footprint).fits(largest)
            || filling.rows + rows > MOST_ROWS
            || !self.is_sorting() && filling.weight + weight > wanted()
    }

    fn close(&self, state: &mut State<E>, is_last: bool) {
        let filling = std::mem::replace(
            &mut state.filling,
            Filling::new(&*self.engine, &self.shared),
        );
        let Filling {
            staged: (_, staged),
            batches: count,
            weight,
            footprint,
            charge,
            ..
        } = filling;
        if count == 0 {
            return;
        }
        state.closed_weight += weight;
        let purpose = if !self.is_sorting() || state.is_merging || is_last && state.runs == 0 {
            Purpose::Files { is_last }
        } else {
            state.runs += 1;
            state.heaviest_run = state.heaviest_run.max(weight);
            Purpose::Run {
                number: state.runs,
                weight: state.heaviest_run,
            }
        };
        self.draining.send_modify(|draining| {
            draining.windows += 1;
            draining.footprint = draining.footprint + footprint;
        });
        let lease = Lease {
            draining: self.draining.clone(),
            footprint,
            charge: Some(charge),
        };
        self.drain.start(purpose, lease, move || {
            let mut batches: Vec<_> = staged.iter().collect();
            batches.sort_unstable_by_key(|(position, _)| *position);
            (batches.len() == count).then(|| batches.into_iter().map(|(_, batch)| batch).collect())
        });
    }
}

#[async_trait]
impl<E: Engine> Pipeline for Windows<E> {
    async fn push(&self, rows: Rows) -> Result<()> {
        for rows in rows.split(STAGED_WEIGHT.min(self.sizing.smallest_window() / 8)) {
            self.admit(rows).await?;
        }
        Ok(())
    }

    async fn seal(&self) -> Result<Vec<Sealed>> {
        let mut state = self.state.lock().await;
        self.close(&mut state, true);
        state.is_merging = true;
        let (runs, heaviest_run) = (state.runs, state.heaviest_run);
        drop(state);

        if runs > 0 {
            self.shared.idle().await?;
            let mut merge =
                runs::Merge::new(&self.shared, self.drain.take_runs(), runs, heaviest_run);
            while merge.push_next_window(self).await? {
                self.close(&mut *self.state.lock().await, false);
            }
        }
        self.shared.idle().await?;
        self.drain.files.seal_all();
        self.shared.idle().await?;
        Ok(self.drain.files.take_sealed())
    }
}
