//! The cap on open files, for one write and for all writes in the process together.
//!
//! Descriptors come in two kinds. A *brief* one is held for a few calls, so waiting for it always
//! ends. A *lasting* one keeps a file open between appends and is never waited for: a file that
//! gets none is opened again each time. Files are appended to in turn, so taking a descriptor
//! from one to give it to another would gain nothing.

use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, Once};

use rustix::process::{Resource, getrlimit};

use crate::store::permits::{Permit, Permits};

const MOST_BRIEF: usize = 256;
const MOST_IN_PROCESS: u64 = 32_000;

/// Half the process's limit; the rest is for scans, spill files and sockets.
static PROCESS: LazyLock<Pool> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Pool::new((limit / 2).min(MOST_IN_PROCESS) as usize)
});

#[derive(Clone)]
struct Pool {
    brief: Arc<Permits>,
    lasting: Arc<Permits>,
}

impl Pool {
    fn new(size: usize) -> Self {
        let brief = size.div_ceil(2).clamp(1, MOST_BRIEF);
        Self {
            brief: Permits::new(brief),
            lasting: Permits::new(size.saturating_sub(brief)),
        }
    }
}

/// The right to one descriptor, from the write's share and from the process's.
pub(super) type Slot = [Permit; 2];

#[derive(Clone)]
pub(super) struct Descriptors(Pool);

impl Descriptors {
    pub fn new(max_open_files: Option<usize>) -> Self {
        Self(Pool::new(max_open_files.unwrap_or(usize::MAX)))
    }

    /// How many brief descriptors can be open at once.
    pub fn most_brief(&self) -> usize {
        self.0.brief.total().min(PROCESS.brief.total())
    }

    /// Never call this while holding another brief slot.
    pub fn brief(&self) -> Slot {
        [self.0.brief.take(1), PROCESS.brief.take(1)]
    }

    pub fn lasting(&self) -> Option<Slot> {
        let own = self.0.lasting.try_take_one()?;
        Some([own, PROCESS.lasting.try_take_one()?])
    }
}

/// Linux doubles a process's descriptor table on demand, and each time stalls the threads that
/// open files for an RCU grace period. This grows it once, before any file is waiting.
pub(super) fn grow_table_ahead() {
    static GROWN: Once = Once::new();
    GROWN.call_once(|| {
        let highest = (PROCESS.lasting.total() + PROCESS.brief.total()) as i32;
        let grow = move || rustix::io::fcntl_dupfd_cloexec(std::io::stderr().as_fd(), highest);
        let _ = std::thread::Builder::new().spawn(move || drop(grow()));
    });
}
