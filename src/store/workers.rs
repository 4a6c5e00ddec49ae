//! Runs many blocking calls at once.
//!
//! A pool sized by cores cannot hide the latency of a network file system, and hundreds of
//! threads only contend on a local one. So threads are added while calls turn out slow.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A call that takes this long waited for a network or a disk.
pub(super) const SLOW_CALL: Duration = Duration::from_millis(1);
/// Quick calls that make a thread worth starting.
const QUICK_CALLS_PER_THREAD: usize = 64;
/// More threads than this making quick calls only wait for each other's directory locks.
const QUICK_THREADS: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Workers {
    /// For calls that may be quick or slow.
    UpTo(usize),
    /// For calls known to be slow.
    Exactly(usize),
}

impl Workers {
    /// Returns the results in no particular order. After an error no further item is started,
    /// and those under way are awaited.
    pub fn map<T: Sync, R: Send>(
        self,
        items: &[T],
        work: impl Fn(&T) -> io::Result<R> + Sync,
    ) -> io::Result<Vec<R>> {
        let (at_first, at_most) = match self {
            Self::UpTo(most) => {
                let worthwhile = items.len() / QUICK_CALLS_PER_THREAD;
                (worthwhile.min(QUICK_THREADS), most)
            }
            Self::Exactly(count) => (count, count),
        };
        let job = Job {
            items,
            work,
            at_most: at_most.min(items.len()),
            next: AtomicUsize::new(0),
            threads: AtomicUsize::new(1),
            outcome: Mutex::new(Ok(Vec::with_capacity(items.len()))),
        };
        thread::scope(|scope| {
            job.add_threads(scope, at_first.saturating_sub(1));
            job.run(scope);
        });
        job.outcome.into_inner()
    }

    pub fn for_each<T: Sync>(
        self,
        items: &[T],
        work: impl Fn(&T) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        self.map(items, work).map(drop)
    }
}

struct Job<'a, T, R, F> {
    items: &'a [T],
    work: F,
    at_most: usize,
    next: AtomicUsize,
    threads: AtomicUsize,
    outcome: Mutex<io::Result<Vec<R>>>,
}

impl<T: Sync, R: Send, F: Fn(&T) -> io::Result<R> + Sync> Job<'_, T, R, F> {
    fn run<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let mut results = Vec::new();
        while let Some(item) = self.items.get(self.next.fetch_add(1, Relaxed)) {
            let started = Instant::now();
            match (self.work)(item) {
                Ok(result) => results.push(result),
                Err(error) => return self.fail(error),
            }
            if started.elapsed() >= SLOW_CALL {
                self.add_threads(scope, 3);
            }
        }
        if let Ok(all) = &mut *self.outcome.lock() {
            all.append(&mut results);
        }
    }

    fn fail(&self, error: io::Error) {
        self.next.fetch_max(self.items.len(), Relaxed);
        let mut outcome = self.outcome.lock();
        if outcome.is_ok() {
            *outcome = Err(error);
        }
    }

    fn add_threads<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, count: usize) {
        for _ in 0..count {
            let work_is_left = self.next.load(Relaxed) < self.items.len();
            if !work_is_left || self.threads.fetch_add(1, Relaxed) >= self.at_most {
                return;
            }
            // If the system refuses a thread, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, || self.run(scope));
        }
    }
}
