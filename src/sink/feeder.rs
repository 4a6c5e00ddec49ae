//! Takes a write's input, and chooses its engine once the first rows are known. No row is on a
//! device before that, so falling back to the CPU needs no second reading.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_datafusion_err};
use futures::{Stream, StreamExt, TryStreamExt};

use super::Shared;
use super::files::Sealed;
use super::sizing::Profile;
use super::windows::{Pipeline, Windows};
use crate::engine::cpu::CpuEngine;
use crate::engine::gpu::{self, GpuEngine};
use crate::engine::{CORES, Rows};
use crate::options::Engine;

/// The weight of a slice's heaviest column: enough to fill a GPU, or to keep a core from idling.
const GPU_SLICE: u64 = 24 << 20;
const CPU_SLICE: u64 = 8 << 20;

pub struct Feeder {
    shared: Arc<Shared>,
    /// The first rows, until there are enough to choose an engine by, and their weight.
    first_rows: tokio::sync::Mutex<(Vec<Rows>, u64)>,
    pipeline: parking_lot::RwLock<Option<Arc<dyn Pipeline>>>,
}

impl Feeder {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: Arc::clone(shared),
            first_rows: Default::default(),
            pipeline: Default::default(),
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
        batches: impl Stream<Item = Result<RecordBatch>> + Send,
        at_once: usize,
    ) -> Result<()> {
        let take_in = |batch: RecordBatch| {
            let shared = Arc::clone(&self.shared);
            async move {
                if at_once == 1 {
                    return shared.take_in(&batch);
                }
                let task = SpawnedTask::spawn(async move { shared.take_in(&batch) });
                task.join_unwind()
                    .await
                    .map_err(|error| internal_datafusion_err!("{error}"))?
            }
        };
        let rows = batches.map_ok(take_in).try_buffered(at_once).boxed();
        self.shared
            .tasks
            .unless_failed(rows.try_for_each(|rows| self.push(rows)))
            .await
    }

    async fn push(&self, rows: Rows) -> Result<()> {
        if let Some(pipeline) = self.pipeline() {
            return pipeline.push(rows).await;
        }
        let mut first = self.first_rows.lock().await;
        if let Some(pipeline) = self.pipeline() {
            drop(first);
            // The next to get the lock was woken on this thread, and must not wait for our batch.
            tokio::task::yield_now().await;
            return pipeline.push(rows).await;
        }
        first.1 += rows.weight;
        first.0.push(rows);
        let options = &self.shared.spec.options;
        let enough = if options.engine == Engine::Auto {
            options.min_input_size
        } else {
            1 << 20
        };
        if first.1 >= enough.min(self.shared.memory.for_windows()) as u64 {
            self.start(std::mem::take(&mut first.0), false).await?;
            drop(first);
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn start(&self, first_rows: Vec<Rows>, has_ended: bool) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let sample = first_rows
            .iter()
            .max_by_key(|rows| rows.weight)
            .filter(|_| !has_ended)
            .cloned();
        let pipeline = self
            .blocking(move || choose_engine(&shared, sample))
            .await?;
        for rows in first_rows {
            pipeline.push(rows).await?;
        }
        *self.pipeline.write() = Some(pipeline.into());
        Ok(())
    }

    /// Runs blocking work as one of the write's jobs.
    async fn blocking<T: Send + 'static>(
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
            self.start(first_rows, true).await?;
        }
        self.pipeline().expect("started above").seal().await
    }
}

/// `sample` is absent when the input has ended, and so is small.
fn choose_engine(shared: &Arc<Shared>, sample: Option<Rows>) -> Result<Box<dyn Pipeline>> {
    let Shared {
        spec,
        memory,
        metrics,
        ..
    } = &**shared;
    let profile = sample.as_ref().map_or(Ok(Profile::UNMEASURED), |rows| {
        Profile::measure(shared, rows)
    })?;
    let slice_weight = |per_column, at_once: usize| {
        profile
            .slice_weight(per_column)
            .min((memory.for_output() / at_once).max(256 << 10) as u64)
    };
    if spec.options.engine == Engine::Gpu || spec.options.engine == Engine::Auto && sample.is_some()
    {
        let settings = gpu::Settings {
            ordinal: spec.options.devices[0],
            memory_limit: spec.options.memory_limit,
            schema: &spec.held,
            sort_keys_vary: spec.sort_keys_vary,
            slice_weight: slice_weight(GPU_SLICE, 6),
        };
        let engine = spec.reason_against_gpu().map_or_else(
            || GpuEngine::new(settings, memory, metrics).map_err(|error| error.to_string()),
            Err,
        );
        match engine {
            Ok(engine) => return Ok(Box::new(Windows::new(shared, engine, profile)?)),
            Err(reason) if spec.options.engine == Engine::Gpu => {
                return exec_err!("gpu.engine is 'gpu', but {reason}");
            }
            Err(reason) => warn_once(reason),
        }
    }
    let engine = CpuEngine {
        slice_weight: slice_weight(CPU_SLICE, CORES.current_num_threads()),
        metrics: Arc::clone(metrics),
    };
    Ok(Box::new(Windows::new(shared, engine, profile)?))
}

fn warn_once(reason: String) {
    static SAID: parking_lot::Mutex<BTreeSet<String>> = parking_lot::Mutex::new(BTreeSet::new());
    if SAID.lock().insert(reason.clone()) {
        log::warn!("writing with the CPU engine: {reason}");
    }
}
