//! Runs the jobs of one load on threads of its own, and stops them when the load is dropped.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_err, internal_datafusion_err};
use futures::stream::BoxStream;
use futures::{FutureExt, TryStreamExt};
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::target::Target;

/// Jobs queued for each thread, so that a long one does not leave the others idle.
const JOBS_PER_THREAD: usize = 4;

/// Fills rows of the target that no other job does. It may block.
pub type Job = Box<dyn FnOnce(&Target, &Context) -> Result<()> + Send>;

/// A job's way to the load's runtime, and to learn that it should stop.
#[derive(Clone)]
pub struct Context {
    pub runtime: Handle,
    is_stopped: watch::Receiver<bool>,
}

impl Context {
    pub fn check(&self) -> Result<()> {
        if *self.is_stopped.borrow() {
            return exec_err!("the load was stopped");
        }
        Ok(())
    }

    /// Every wait for a store goes through here: the thread that would serve it may be the one
    /// that waits for the jobs to stop.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut is_stopped = self.is_stopped.clone();
        tokio::select! {
            biased;
            _ = is_stopped.wait_for(|is_stopped| *is_stopped) => exec_err!("the load was stopped"),
            outcome = work => outcome,
        }
    }
}

struct Gate {
    /// Each running job holds it for reading. None starts once it is empty.
    target: Arc<RwLock<Option<Arc<Target>>>>,
    is_stopped: watch::Sender<bool>,
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.is_stopped.send_replace(true);
        self.target.write().take();
    }
}

/// Fails with the error of the earliest job that has one. No job runs after this has returned or
/// been dropped.
pub async fn run_all(
    jobs: BoxStream<'_, Result<Job>>,
    target: Arc<Target>,
    threads: usize,
) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|_| "load-tensor".into())
        .build()
        .map_err(|error| DataFusionError::External(error.into()))?;
    let gate = Gate {
        target: Arc::new(RwLock::new(Some(target))),
        is_stopped: watch::Sender::new(false),
    };
    let start = |job: Job| {
        let target = Arc::clone(&gate.target);
        let context = Context {
            runtime: Handle::current(),
            is_stopped: gate.is_stopped.subscribe(),
        };
        let (done, outcome) = oneshot::channel();
        pool.spawn(move || {
            if let Some(target) = &*target.read()
                && let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| {
                    context.check().and_then(|()| job(target, &context))
                }))
            {
                let _ = done.send(outcome);
            }
        });
        outcome.map(|sent| {
            sent.map_err(|_| internal_datafusion_err!("a thread of the load panicked"))?
        })
    };
    let outcomes = jobs.map_ok(start).try_buffered(threads * JOBS_PER_THREAD);
    outcomes.try_collect().boxed().await
}
