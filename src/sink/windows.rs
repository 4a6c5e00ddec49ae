//! Admits rows to the window that is filling, closes it when it is worth encoding, and makes the
//! input wait while the budgets are spent.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use crossbeam_channel::{Receiver, Sender};
use datafusion::common::{Result, resources_err};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::drain::{Drain, Purpose};
use super::pace::Turn;
use super::sizing::{Profile, Sizing};
use super::{Shared, files::Sealed, runs};
use crate::engine::gpu::out_of_device_memory;
use crate::engine::{CORES, Engine, Footprint, PATIENCE, RETRY_INTERVAL, Rows};
use crate::memory::Charge;

/// One thread stages this much, so that large batches are spread over the cores.
const STAGED_WEIGHT: u64 = 6 << 20;
/// What staging takes of a semaphore with two permits a core. While a window is being written,
/// most cores are left to that.
const SHARE_ALONE: u32 = 2;
const SHARE_BESIDE_WRITERS: u32 = 5;
/// Row ids have 32 bits.
const MOST_ROWS: usize = 1 << 30;

/// A write with its engine chosen.
#[async_trait]
pub trait Pipeline: Send + Sync {
    /// `turn` is dropped when the rows are staged.
    async fn push(&self, rows: Rows, turn: Turn) -> Result<()>;

    /// Waits until no row that was pushed is still being staged.
    async fn finish_staging(&self);

    /// Has the rows that were pushed encoded, however few they are.
    fn close_window(&self);

    /// Writes what is left, and closes every file.
    async fn seal(&self) -> Result<Vec<Sealed>>;

    fn engine(&self) -> Arc<dyn Any + Send + Sync>;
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

enum Room<E: Engine> {
    /// The batch's position in its window, and where to send it once it is staged.
    At(usize, Sender<Staged<E>>),
    AfterAWindow,
    TakenByOthers,
}

#[derive(Clone, Copy, Default)]
struct Size {
    rows: usize,
    weight: u64,
}

/// As many rows as one thread stages, in the form that the engine takes.
pub struct Prepared<E: Engine> {
    batch: E::Batch,
    size: Size,
    footprint: Footprint,
    is_lent: bool,
}

pub fn prepare<E: Engine>(engine: &E, rows: Rows) -> impl Iterator<Item = Result<Prepared<E>>> {
    let slices = rows.split(STAGED_WEIGHT.min(engine.appetite().slice_weight / 4));
    slices.into_iter().map(|rows| {
        let size = Size {
            rows: rows.len(),
            weight: rows.weight,
        };
        let is_lent = rows.is_lent;
        let (batch, footprint) = engine.prepare(rows)?;
        Ok(Prepared {
            batch,
            size,
            footprint,
            is_lent,
        })
    })
}

struct Filling<E: Engine> {
    space: E::Space,
    staged: (Sender<Staged<E>>, Receiver<Staged<E>>),
    batches: usize,
    size: Size,
    footprint: Footprint,
    charge: Charge,
}

struct State<E: Engine> {
    filling: Filling<E>,
    closed_weight: u64,
    last_weight: u64,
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
    workers: usize,

    /// Not an async lock: a task woken by its holder would wait for that one's next batch.
    state: Mutex<State<E>>,
    draining: watch::Sender<Draining>,
    staging: Arc<Semaphore>,
    staging_permits: u32,
}

impl<E: Engine> Filling<E> {
    fn new(engine: &E, shared: &Shared) -> Self {
        Self {
            space: engine.new_space(),
            staged: crossbeam_channel::unbounded(),
            batches: 0,
            size: Size::default(),
            footprint: Footprint::default(),
            charge: shared.memory.charge(0),
        }
    }
}

impl<E: Engine> Windows<E> {
    /// Each of the write's `workers` has an equal share of its keys and host memory.
    pub(super) fn new(
        shared: &Arc<Shared>,
        engine: E,
        profile: Profile,
        workers: usize,
    ) -> Result<Self> {
        let (appetite, engine) = (engine.appetite(), Arc::new(engine));
        let state = State {
            filling: Filling::new(&*engine, shared),
            closed_weight: 0,
            last_weight: 0,
            runs: 0,
            heaviest_run: 0,
            is_merging: false,
        };
        let staged_at_once = (shared.memory.for_output() / workers / STAGED_WEIGHT as usize)
            .clamp(1, CORES.current_num_threads());
        let staging_permits = (staged_at_once as u32 * SHARE_ALONE).max(2 * SHARE_BESIDE_WRITERS);
        Ok(Self {
            shared: Arc::clone(shared),
            drain: Arc::new(Drain::new(shared, &engine, workers)?),
            engine,
            workers,
            sizing: Sizing::new(shared, profile, appetite),

            state: Mutex::new(state),
            draining: watch::Sender::default(),
            staging: Arc::new(Semaphore::new(staging_permits as usize)),
            staging_permits,
        })
    }

    /// For all windows together.
    fn budget(&self) -> Footprint {
        Footprint {
            host: self.shared.memory.for_windows() / self.workers,
            device: self.engine.appetite().device_memory.unwrap_or(0),
        }
    }

    fn is_sorting(&self) -> bool {
        !self.shared.spec.sort.is_empty()
    }

    pub async fn admit(&self, rows: Prepared<E>, turn: Turn) -> Result<()> {
        let Prepared {
            mut batch,
            size,
            footprint,
            is_lent,
        } = rows;
        let is_copied = is_lent || footprint.device > 0;
        let share = if self.draining.borrow().windows == 0 {
            SHARE_ALONE
        } else {
            SHARE_BESIDE_WRITERS
        };
        let permit = match is_copied {
            false => None,
            true => Arc::clone(&self.staging)
                .acquire_many_owned(share)
                .await
                .ok(),
        };
        let mut changes = self.draining.subscribe();
        let mut waited = Duration::ZERO;
        let (position, staged) = loop {
            match self.try_place(&mut batch, size, footprint)? {
                Room::At(position, staged) => break (position, staged),
                Room::AfterAWindow => changes.changed().await.expect("this holds the sender"),
                Room::TakenByOthers if waited < PATIENCE => {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    waited += RETRY_INTERVAL;
                }
                Room::TakenByOthers => return Err(out_of_device_memory(footprint.device)),
            }
        };

        let (engine, metrics) = (Arc::clone(&self.engine), Arc::clone(&self.shared.metrics));
        let stage = self.shared.tasks.job(move || {
            let _held = (metrics.stage_time.timer(), permit, turn);
            engine.stage(&mut batch)?;
            let _ = staged.send((position, batch));
            Ok(())
        });
        if is_copied {
            CORES.spawn(stage)
        } else {
            stage()
        }
        Ok(())
    }

    fn try_place(&self, batch: &mut E::Batch, size: Size, footprint: Footprint) -> Result<Room<E>> {
        let mut state = self.state.lock();
        loop {
            if state.runs >= runs::MOST_RUNS && !state.is_merging {
                return resources_err!(
                    "ORDER BY takes at most {} times the rows that fit in memory; raise gpu.memory_limit or DataFusion's memory limit",
                    runs::MOST_RUNS
                );
            }
            let draining = *self.draining.borrow();
            let can_close = state.filling.batches > 0 && !state.is_merging;
            if can_close && self.is_full(&state, size, footprint) {
                self.close(&mut state, false);
                continue;
            }
            let filling = &state.filling;
            // Enough is taken in ahead to keep the cores busy, and no more.
            let may_fill_ahead = draining.windows == 1
                && (self.is_sorting()
                    || filling.size.weight < self.sizing.lookahead(state.last_weight))
                && (draining.footprint + filling.footprint + footprint).fits(self.budget());
            if draining.windows > 0 && !may_fill_ahead {
                return Ok(Room::AfterAWindow);
            }

            let (filling, mut charge) = (&mut state.filling, self.shared.memory.charge(0));
            // When others hold the pool, a write goes on with a small window rather than none.
            let must_go_on = draining.windows == 0
                && (!can_close || filling.footprint.host < self.budget().host / 8);
            if must_go_on {
                charge.grow(footprint.host);
            }
            if (must_go_on || charge.try_grow(footprint.host))
                && self.engine.place(&mut filling.space, batch)?
            {
                filling.charge.absorb(charge);
                filling.batches += 1;
                filling.size.rows += size.rows;
                filling.size.weight += size.weight;
                filling.footprint = filling.footprint + footprint;
                return Ok(Room::At(filling.batches - 1, filling.staged.0.clone()));
            }
            match draining.windows {
                0 if can_close => self.close(&mut state, false),
                0 => return Ok(Room::TakenByOthers),
                _ => return Ok(Room::AfterAWindow),
            }
        }
    }

    fn is_full(&self, state: &State<E>, size: Size, footprint: Footprint) -> bool {
        let filling = &state.filling;
        let largest = self.sizing.largest_window(self.budget());
        let wanted = || {
            self.sizing.window_weight(
                self.shared.keys.len().div_ceil(self.workers),
                state.closed_weight,
            )
        };
        !(filling.footprint + footprint).fits(largest)
            || filling.size.rows + size.rows > MOST_ROWS
            || !self.is_sorting() && filling.size.weight + size.weight > wanted()
    }

    fn close(&self, state: &mut State<E>, is_last: bool) {
        let filling = std::mem::replace(
            &mut state.filling,
            Filling::new(&*self.engine, &self.shared),
        );
        let Filling {
            staged: (_, staged),
            batches: count,
            size: Size { weight, .. },
            footprint,
            charge,
            ..
        } = filling;
        if count == 0 {
            return;
        }
        state.closed_weight += weight;
        state.last_weight = weight;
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
    async fn finish_staging(&self) {
        drop(self.staging.acquire_many(self.staging_permits).await);
    }

    fn close_window(&self) {
        self.close(&mut self.state.lock(), false);
    }

    async fn push(&self, rows: Rows, turn: Turn) -> Result<()> {
        for rows in prepare(&*self.engine, rows) {
            self.admit(rows?, turn.clone()).await?;
        }
        Ok(())
    }

    fn engine(&self) -> Arc<dyn Any + Send + Sync> {
        Arc::clone(&self.engine) as _
    }

    async fn seal(&self) -> Result<Vec<Sealed>> {
        let (runs, heaviest_run) = {
            let mut state = self.state.lock();
            self.close(&mut state, true);
            state.is_merging = true;
            (state.runs, state.heaviest_run)
        };

        if runs > 0 {
            self.shared.idle().await?;
            let mut merge =
                runs::Merge::new(&self.shared, self.drain.take_runs(), runs, heaviest_run);
            while merge.push_next_window(self, &self.engine).await? {
                self.close(&mut self.state.lock(), false);
            }
        }
        self.shared.idle().await?;
        self.drain.files.seal_all();
        self.shared.idle().await?;
        Ok(self.drain.files.take_sealed())
    }
}
