//! The background work of one write: its threads, its first error, and waiting for it to end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::{Receiver, Sender};
use datafusion::common::{DataFusionError, Result, internal_err};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Tasks {
    failure: watch::Sender<Option<Arc<DataFusionError>>>,
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Default)]
struct Counts {
    jobs: usize,
    output: u64,
}

impl Tasks {
    /// Stops the write, unless an earlier error has. Jobs that have not begun are dropped.
    pub fn fail(&self, error: DataFusionError) {
        self.failure.send_modify(|first| {
            first.get_or_insert(Arc::new(error));
        });
        let _counts = self.counts.lock();
        self.changed.notify_all();
    }

    pub fn check(&self) -> Result<()> {
        self.failure
            .borrow()
            .as_ref()
            .map_or(Ok(()), |error| Err(error.into()))
    }

    /// Runs `work` until it ends or the write fails. Its own error fails the write.
    pub async fn unless_failed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut failure = self.failure.subscribe();
        tokio::select! {
            biased;
            _ = failure.wait_for(Option::is_some) => {}
            outcome = work => match outcome {
                Ok(value) => return Ok(value),
                Err(error) => self.fail(error),
            },
        }
        Err(self.check().expect_err("the write has failed"))
    }

    /// Wraps work for any thread, so that it is waited for, and its error or panic fails the write.
    pub fn job(self: &Arc<Self>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Job {
        self.counts.lock().jobs += 1;
        let job = (work, Outstanding(Arc::clone(self)));
        Box::new(move || {
            let (work, outstanding) = { job };
            let tasks = &outstanding.0;
            let outcome = catch_unwind(AssertUnwindSafe(|| tasks.check().and_then(|()| work())));
            if let Err(error) =
                outcome.unwrap_or_else(|_| internal_err!("a thread of the Parquet writer panicked"))
            {
                tasks.fail(error);
            }
        })
    }

    /// Blocks until every job is over, and has let go of what it held.
    pub fn wait_idle(&self) -> Result<()> {
        self.changed
            .wait_while(&mut self.counts.lock(), |counts| counts.jobs > 0);
        self.check()
    }

    /// Blocks until `bytes` more of output may be under way, or none is. Slices ask in their
    /// order, so the one that a file waits for is never left out.
    pub fn reserve_output(self: &Arc<Self>, bytes: u64, limit: u64) -> Result<OutputPermit> {
        let mut counts = self.counts.lock();
        while counts.output > 0 && counts.output + bytes > limit {
            self.check()?;
            self.changed.wait(&mut counts);
        }
        counts.output += bytes;
        Ok(OutputPermit {
            tasks: Arc::clone(self),
            bytes,
        })
    }
}

/// Counts a job until it is over, or dropped unrun by a runtime that is shutting down.
struct Outstanding(Arc<Tasks>);

impl Drop for Outstanding {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock();
        counts.jobs -= 1;
        if counts.jobs == 0 {
            self.0.changed.notify_all();
        }
    }
}

pub struct OutputPermit {
    tasks: Arc<Tasks>,
    bytes: u64,
}

impl Drop for OutputPermit {
    fn drop(&mut self) {
        self.tasks.counts.lock().output -= self.bytes;
        self.tasks.changed.notify_all();
    }
}

/// Threads for jobs that block, started as jobs need them. Jobs begin in order.
pub struct Threads {
    name: &'static str,
    queue: (Sender<Job>, Receiver<Job>),
    unstarted: AtomicUsize,
    /// Threads less jobs.
    spare: Arc<AtomicIsize>,
}

impl Threads {
    pub fn new(name: &'static str, most: usize) -> Self {
        // Unbounded, since what a job holds was paid for before it was made.
        Self {
            name,
            queue: crossbeam_channel::unbounded(),
            unstarted: AtomicUsize::new(most),
            spare: Arc::default(),
        }
    }

    pub fn run(&self, job: Job) {
        let needs_thread = self.spare.fetch_sub(1, Relaxed) <= 0;
        if needs_thread
            && self
                .unstarted
                .try_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                .is_ok()
        {
            let (jobs, spare) = (self.queue.1.clone(), Arc::clone(&self.spare));

            let serve = move || {
                spare.fetch_add(1, Relaxed);
                for job in jobs {
                    job();
                    spare.fetch_add(1, Relaxed);
                }
            };
            if std::thread::Builder::new()
                .name(self.name.into())
                .spawn(serve)
                .is_err()
            {
                self.spare.fetch_add(1, Relaxed);
                self.unstarted.fetch_add(1, Relaxed);
                return job();
            }
        }
        self.queue.0.send(job).expect("this holds a receiver");
    }
}
