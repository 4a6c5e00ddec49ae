//! Takes a write's input, and chooses its engine once the first rows are known. No row is on a
//! device before that, so falling back to the CPU needs no second reading.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_datafusion_err};
use futures::{Stream, StreamExt, TryStreamExt};

use super::dealer::Dealer;
use super::files::Sealed;
use super::pace::{Pace, Turn};
use super::sizing::Profile;
use super::windows::{Pipeline, Windows};
use super::{Input, Shared};
use crate::engine::cpu::CpuEngine;
use crate::engine::gpu::{self, GpuEngine};
use crate::engine::{CORES, Rows};
use crate::memory::Charge;
use crate::options::Engine;

/// The weight of a slice's heaviest column: enough to fill a GPU, or to keep a core from idling.
const CPU_SLICE: u64 = 8 << 20;
/// With the slices at once. A table takes many small launches, which leave the GPU room for more.
const GPU_SLICES_OF_VECTORS: (u64, usize) = (16 << 20, 4);
const GPU_SLICES_OF_TABLES: (u64, usize) = (24 << 20, 8);

pub struct Feeder {
    pub(super) shared: Arc<Shared>,
    /// The first rows, until there are enough to choose an engine by, and their weight.
    first_rows: tokio::sync::Mutex<(Vec<Rows>, u64)>,
    pipeline: parking_lot::RwLock<Option<Arc<dyn Pipeline>>>,
    takes_pages: AtomicBool,
    is_small: AtomicBool,
    pace: Pace,
}

/// What is known of the input when the engine is chosen.
enum Outlook {
    /// It has ended, and so is small.
    Ended,
    Sample(Box<Rows>),
    Estimate(Profile),
}

impl Feeder {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: Arc::clone(shared),
            first_rows: Default::default(),
            pipeline: Default::default(),
            takes_pages: AtomicBool::new(false),
            is_small: AtomicBool::new(false),
            pace: Pace::new(),
        }
    }

    fn pipeline(&self) -> Option<Arc<dyn Pipeline>> {
        self.pipeline.read().clone()
    }

    /// Dropping the result gives back the engine's memory.
    pub(super) fn take_pipeline(&self) -> Option<Arc<dyn Pipeline>> {
        self.pipeline.write().take()
    }

    /// Takes batches in order, working on up to `at_once` of them. Many streams may be fed at
    /// the same time. An error fails the whole write.
    pub async fn feed(
        &self,
        batches: impl Stream<Item = Result<Input>> + Send,
        at_once: usize,
    ) -> Result<()> {
        let take_in = |(batch, turn): (Input, Turn)| {
            let shared = Arc::clone(&self.shared);
            let work = async move { Ok((shared.take_in(batch)?, turn)) };
            async move {
                if at_once == 1 {
                    return work.await;
                }
                let task = SpawnedTask::spawn(work);
                task.join_unwind()
                    .await
                    .map_err(|error| internal_datafusion_err!("{error}"))?
            }
        };
        let rows = self.pace.paced(batches).map_ok(take_in);
        let rows = rows.try_buffered(at_once).boxed();
        self.shared
            .tasks
            .unless_failed(rows.try_for_each(|(rows, turn)| self.push(rows, turn)))
            .await
    }

    /// Returns once lent rows that were fed are out of their lender's memory.
    pub(super) async fn finish_staging(&self) -> Result<()> {
        match self.pipeline() {
            Some(pipeline) => pipeline.finish_staging().await,
            None => self
                .first_rows
                .lock()
                .await
                .0
                .iter_mut()
                .for_each(Rows::make_own),
        }
        self.shared.tasks.check()
    }

    pub(super) fn close_window(&self) {
        self.pipeline().inspect(|pipeline| pipeline.close_window());
    }

    async fn push(&self, rows: Rows, turn: Turn) -> Result<()> {
        // Columns that share a buffer count it twice, and those on the device have only a weight.
        let size = rows.column_sizes.iter().sum::<usize>();
        self.pace.note_size(&turn, size.min(rows.weight as usize));
        if let Some(pipeline) = self.pipeline() {
            return pipeline.push(rows, turn).await;
        }
        let mut first = self.first_rows.lock().await;
        if let Some(pipeline) = self.pipeline() {
            drop(first);
            // The next to get the lock was woken on this thread, and must not wait for our batch.
            tokio::task::yield_now().await;
            return pipeline.push(rows, turn).await;
        }
        first.1 += rows.weight;
        first.0.push(rows);
        if first.1 >= self.enough_to_choose() {
            let sample = first
                .0
                .iter()
                .max_by_key(|rows| rows.weight)
                .expect("pushed above");
            let outlook = Outlook::Sample(Box::new(sample.clone()));
            self.start(std::mem::take(&mut first.0), outlook).await?;
            drop(first);
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn wanted_engine(&self) -> Engine {
        match self.shared.spec.options.engine {
            Engine::Auto if self.is_small.load(Relaxed) => Engine::Cpu,
            asked => asked,
        }
    }

    fn enough_to_choose(&self) -> u64 {
        let enough = if self.wanted_engine() == Engine::Auto {
            self.shared.spec.options.min_input_size
        } else {
            1 << 20
        };
        enough.min(self.shared.memory.for_windows()) as u64
    }

    /// Says, before any row is fed, that some will come as Parquet pages.
    pub fn expect_pages(&self) {
        self.takes_pages.store(true, Relaxed);
    }

    /// Says, before any row is fed, that the input is under `gpu.min_input_size`.
    pub fn expect_little(&self) {
        self.is_small.store(true, Relaxed);
    }

    /// The host memory for pages on their way to the device.
    pub fn page_budget(&self) -> usize {
        // Rows that the device decodes take none of the windows' share.
        self.shared.memory.for_windows() / 2
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.shared.memory.charge(bytes)
    }

    /// The engine to give rows of this weight to on the device, unless the host is to take them.
    pub async fn device_for(
        &self,
        weight: u64,
        profile: Profile,
    ) -> Result<Option<Arc<GpuEngine>>> {
        if self.pipeline().is_none() {
            let mut first = self.first_rows.lock().await;
            let is_worth_it = self.shared.spec.options.engine == Engine::Gpu
                || first.1.saturating_add(weight) >= self.enough_to_choose();
            if is_worth_it && self.pipeline().is_none() {
                self.start(std::mem::take(&mut first.0), Outlook::Estimate(profile))
                    .await?;
            }
            drop(first);
            tokio::task::yield_now().await;
        }
        Ok(self
            .pipeline()
            .and_then(|pipeline| pipeline.engine().downcast().ok()))
    }

    async fn start(&self, first_rows: Vec<Rows>, outlook: Outlook) -> Result<()> {
        let (shared, takes_pages) = (Arc::clone(&self.shared), self.takes_pages.load(Relaxed));
        let wanted = self.wanted_engine();
        let choose = move || {
            Ok((
                choose_engine(&shared, wanted, outlook, takes_pages, &first_rows)?,
                first_rows,
            ))
        };
        let (pipeline, first_rows) = self.blocking(choose).await?;
        for rows in first_rows {
            pipeline.push(rows, Turn::default()).await?;
        }
        *self.pipeline.write() = Some(pipeline.into());
        self.pace.note_start();
        Ok(())
    }

    /// Runs blocking work as one of the write's jobs.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (send, receive) = tokio::sync::oneshot::channel();
        tokio::task::spawn_blocking(self.shared.tasks.job(move || {
            let _ = send.send(work());
            Ok(())
        }));
        receive
            .await
            .unwrap_or_else(|_| Err(exec_datafusion_err!("the write was stopped")))
    }

    /// Ends the input, and closes every file.
    pub(super) async fn seal(&self) -> Result<Vec<Sealed>> {
        if self.pipeline().is_none() {
            let first_rows = std::mem::take(&mut self.first_rows.lock().await.0);
            self.start(first_rows, Outlook::Ended).await?;
        }
        self.pipeline().expect("started above").seal().await
    }
}

fn choose_engine(
    shared: &Arc<Shared>,
    wanted: Engine,
    outlook: Outlook,
    takes_pages: bool,
    first_rows: &[Rows],
) -> Result<Box<dyn Pipeline>> {
    let Shared {
        spec,
        memory,
        metrics,
        ..
    } = &**shared;
    let is_large = !matches!(outlook, Outlook::Ended);
    let profile = match outlook {
        Outlook::Ended => Profile::UNMEASURED,
        Outlook::Sample(rows) => Profile::measure(shared, &rows)?,
        Outlook::Estimate(profile) => profile,
    };
    let slice_weight = |per_column, at_once: usize| {
        profile
            .slice_weight(per_column)
            .min((memory.for_output() / at_once).max(256 << 10) as u64)
    };
    if wanted == Engine::Gpu || wanted == Engine::Auto && is_large {
        let workers = spec.devices().len();
        let (per_column, lanes) = match profile.is_mostly_one_column() {
            true => GPU_SLICES_OF_VECTORS,
            false => GPU_SLICES_OF_TABLES,
        };
        let settings = |ordinal| gpu::Settings {
            ordinal,
            memory_limit: spec.options.memory_limit,
            schema: &spec.held,
            sort_keys_vary: spec.sort_keys_vary,
            slice_weight: slice_weight(per_column, 6 * workers),
            lanes,
            transfer_budget: memory.for_transfers() / workers,
            takes_pages,
        };
        let open = |ordinal: &usize| {
            GpuEngine::new(settings(*ordinal), memory, metrics).map_err(|error| error.to_string())
        };
        let engines: Result<Vec<_>, _> = spec
            .reason_against_gpu()
            .map_or_else(|| spec.devices().iter().map(open).collect(), Err);
        match engines {
            Ok(engines) => {
                let start =
                    |engine| Ok(Box::new(Windows::new(shared, engine, profile, workers)?) as _);
                let mut pipelines = engines.into_iter().map(start).collect::<Result<Vec<_>>>()?;
                return Ok(match workers {
                    1 => pipelines.remove(0),
                    _ => Box::new(Dealer::new(shared, pipelines, first_rows)),
                });
            }
            Err(reason) if wanted == Engine::Gpu => {
                return exec_err!("gpu.engine is 'gpu', but {reason}");
            }
            Err(reason) => warn_once(reason),
        }
    }
    let engine = CpuEngine {
        slice_weight: slice_weight(CPU_SLICE, CORES.current_num_threads()),
        metrics: Arc::clone(metrics),
    };
    Ok(Box::new(Windows::new(shared, engine, profile, 1)?))
}

fn warn_once(reason: String) {
    static SAID: parking_lot::Mutex<BTreeSet<String>> = parking_lot::Mutex::new(BTreeSet::new());
    if SAID.lock().insert(reason.clone()) {
        log::warn!("writing with the CPU engine: {reason}");
    }
}
