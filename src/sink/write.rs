//! The life of one write: begun, fed, then committed or removed.

use std::sync::Arc;

use datafusion::common::{Result, exec_datafusion_err, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::feeder::Feeder;
use super::keys::KeyTable;
use super::{Sealed, Shared, WriteSpec, WrittenFile, compatibility};
use crate::memory::{HostMemory, Pending};
use crate::metrics::{Metrics, ProgressListener, Reporter};
use crate::store::{Settings, Staging, Ticket};

/// Dropping this before `commit` is over removes everything that it wrote.
pub struct Write {
    shared: Arc<Shared>,
    runtime: Arc<RuntimeEnv>,
    is_local: bool,
    feeder: Arc<Feeder>,
    /// Held by whichever of the commit and the abort is running.
    ending: Arc<parking_lot::Mutex<()>>,
    is_over: bool,
    _reporter: Option<Reporter>,
}

impl Shared {
    pub(super) async fn idle(&self) -> Result<()> {
        let tasks = Arc::clone(&self.tasks);
        off_runtime(move || tasks.wait_idle()).await
    }
}

pub async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| internal_datafusion_err!("{error}"))?
}

impl Write {
    /// With a `ticket`, this is a task of another process's write.
    pub async fn begin(
        spec: Arc<WriteSpec>,
        ticket: Option<Ticket>,
        context: &TaskContext,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Self> {
        let (runtime, metrics, options) = (
            context.runtime_env(),
            Arc::new(Metrics::new(metrics)),
            &spec.options,
        );
        let memory = HostMemory::new(&runtime, metrics.peak_host_memory.clone())?;
        let pending = Arc::new(Pending::new(
            &memory,
            &runtime,
            options.spill_dir.clone(),
            metrics.spilled_bytes.clone(),
        ));
        let target = spec.destination.target(&runtime)?;
        let settings = Settings {
            write_mode: options.write_mode,
            write_id: options.write_id.clone(),
            sync: options.sync,
            max_open_files: options.max_open_files,
        };
        let listener = context.session_config().get_extension::<ProgressListener>();
        let (is_local, reporter, handle) = (
            target.local,
            listener.map(|listener| Reporter::start(listener, &metrics)),
            Handle::current(),
        );
        let shared = off_runtime(move || {
            let holder = Arc::clone(&pending) as _;
            let staging = if let Some(ticket) = ticket {
                Staging::begin_task(target, settings, ticket, holder, handle)?
            } else {
                let staging = Staging::begin(target.clone(), settings, holder, handle.clone())?;
                compatibility::check(&spec, &target, &handle)?;
                staging
            };
            Ok(Shared {
                keys: KeyTable::new(&spec)?,
                observed: Default::default(),
                spec,
                memory,
                pending,
                staging,
                tasks: Arc::default(),
                metrics,
            })
        });
        let shared = Arc::new(shared.await?);
        Ok(Self {
            feeder: Arc::new(Feeder::new(&shared)),
            shared,
            runtime,
            is_local,
            ending: Arc::default(),
            is_over: false,
            _reporter: reporter,
        })
    }

    pub fn feeder(&self) -> &Arc<Feeder> {
        &self.feeder
    }

    /// For a write whose progress only its tasks know.
    pub fn unreported(mut self) -> Self {
        self._reporter = None;
        self
    }

    /// Lets tasks stage the files, which `commit_delegated` then takes.
    pub async fn delegate(&self) -> Result<Ticket> {
        let shared = Arc::clone(&self.shared);
        self.feeder
            .blocking(move || Ok(shared.staging.delegate()?))
            .await
    }

    pub async fn commit_delegated(self, files: Vec<Sealed>) -> Result<Vec<WrittenFile>> {
        let metrics = &self.shared.metrics;
        for (_, file) in &files {
            metrics.files.add(1);
            metrics.rows_written.add(file.rows as usize);
            metrics.bytes_written.add(file.bytes as usize);
        }
        self.publish(files).await
    }

    /// Publishes the files and returns them, sorted by path.
    pub async fn commit(self) -> Result<Vec<WrittenFile>> {
        match self.seal().await {
            Ok(files) => self.publish(files).await,
            Err(error) => self.abort().await.and(Err(error)),
        }
    }

    /// Ends a task, and returns the files that it staged.
    pub async fn hand_over(mut self) -> Result<Vec<Sealed>> {
        let handed = async {
            let (files, shared) = (self.seal().await?, Arc::clone(&self.shared));
            let pipeline = self.feeder.take_pipeline();
            let hand_over = move || {
                drop(pipeline);
                let staged: Vec<_> = files.iter().map(|(staged, _)| staged.clone()).collect();
                Ok(shared.staging.hand_over(&staged).map(|()| files)?)
            };
            self.feeder.blocking(hand_over).await
        };
        match handed.await {
            Ok(files) => {
                self.is_over = true;
                let Metrics {
                    gpu_pages,
                    cpu_pages,
                    rows_written,
                    ..
                } = &*self.shared.metrics;
                log::info!(
                    "staged {} files: {} rows, {} GPU pages, {} CPU pages",
                    files.len(),
                    rows_written.value(),
                    gpu_pages.value(),
                    cpu_pages.value()
                );
                Ok(files)
            }
            Err(error) => self.abort().await.and(Err(error)),
        }
    }

    async fn seal(&self) -> Result<Vec<Sealed>> {
        let files = self.shared.tasks.unless_failed(self.feeder.seal()).await?;
        let read = self.shared.metrics.rows_read.value() as u64;
        let written: u64 = files.iter().map(|(_, file)| file.rows).sum();
        if read != written {
            return Err(internal_datafusion_err!(
                "{read} rows were read and {written} written, so nothing was published"
            ));
        }
        Ok(files)
    }

    async fn publish(mut self, files: Vec<Sealed>) -> Result<Vec<WrittenFile>> {
        let (sealed, mut files): (Vec<_>, Vec<_>) = files.into_iter().unzip();
        // Giving back the engine's memory takes about as long as the commit, and runs beside it.
        let pipeline = self.feeder.take_pipeline();
        let release = off_runtime(move || {
            drop(pipeline);
            Ok(())
        });
        let (shared, runtime, ending) = (
            Arc::clone(&self.shared),
            Arc::clone(&self.runtime),
            Arc::clone(&self.ending),
        );
        let publish = off_runtime(move || {
            let (_ending, _timer) = (ending.lock(), shared.metrics.commit_time.timer());
            shared.tasks.check()?;
            let outcome = shared.staging.commit(sealed);
            shared.spec.destination.forget_listings(&runtime);
            Ok(outcome?)
        });
        let (published, released) = futures::join!(publish, release);
        self.is_over = true;
        published.and(released)?;

        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    /// Returns once nothing of the write is left.
    pub async fn abort(mut self) -> Result<()> {
        let clean_up = self.stop();
        off_runtime(move || {
            clean_up();
            Ok(())
        })
        .await
    }

    /// Stops the write, and returns the blocking work of removing it.
    fn stop(&mut self) -> impl FnOnce() + Send + use<> {
        self.is_over = true;
        self.shared
            .tasks
            .fail(exec_datafusion_err!("the write was stopped"));
        let (shared, pipeline, ending) = (
            Arc::clone(&self.shared),
            self.feeder.take_pipeline(),
            Arc::clone(&self.ending),
        );
        move || {
            let _ = shared.tasks.wait_idle();
            drop(pipeline);
            let _ending = ending.lock();
            shared.staging.abort();
        }
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        if self.is_over {
            return;
        }
        let cleaning = std::thread::spawn(self.stop());
        // The process may exit next, so this waits, unless the store needs the very thread it is on.
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(_) if self.is_local => drop(cleaning.join()),
            Ok(RuntimeFlavor::MultiThread) | Err(_) => {
                drop(tokio::task::block_in_place(|| cleaning.join()))
            }
            Ok(_) => {}
        }
    }
}
