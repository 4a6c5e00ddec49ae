//! Tells dead writes from live ones.
//!
//! Each attempt has an owner file. On the machine that made it, the back end's witness (a lock, a
//! process id) answers at once. From elsewhere a lock proves nothing, since network file systems
//! can be mounted with locks that are local to each client; there the file's time, which the
//! owner renews, has to stand still for a while.

use std::io;
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{RecvTimeoutError, Sender};
use serde::{Deserialize, Serialize};

use super::backend::Backend;

const BEAT: Duration = Duration::from_millis(if cfg!(test) { 200 } else { 2_000 });
/// The silence after which an attempt that stands in a write's way is given up.
const LEASE: Duration = BEAT.saturating_mul(15);
/// Clocks differ between machines, so however old a file looks it is watched for this long.
const SHORTEST_WATCH: Duration = BEAT.saturating_mul(4);
/// The silence after which an attempt that only takes up space is given up.
const LONG_LEASE: Duration = Duration::from_secs(15 * 60);

/// Names the running kernel, within which locks and process ids mean the same to everyone.
pub(super) static BOOT_ID: LazyLock<Option<String>> = LazyLock::new(|| {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned())
});

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    write_id: Option<String>,
    witness: Option<String>,
}

/// Holds an owner file and renews it until dropped.
pub(super) struct Heartbeat {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Heartbeat {
    pub fn start(backend: &dyn Backend, path: &str, write_id: Option<&str>) -> io::Result<Self> {
        let claim = backend.claim(path, &|witness| {
            let write_id = write_id.map(str::to_owned);
            Ok(serde_json::to_vec(&Contents { write_id, witness })?)
        })?;
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let beat = move || {
            while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = claim.renew() {
                    log::debug!("missed a heartbeat: {error}");
                }
            }
        };
        let builder = thread::Builder::new().name("write-heartbeat".into());
        let thread = Some(builder.spawn(beat)?);
        Ok(Self { stop, thread })
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        // A beat still under way would bring a removed owner file back.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// An owner file, as another write sees it.
pub(super) struct Owner {
    path: String,
    contents: Contents,
    renewed: SystemTime,
}

impl Owner {
    pub fn read(backend: &dyn Backend, path: String) -> io::Result<Option<Self>> {
        Ok(backend.read(&path)?.map(|(bytes, renewed)| Self {
            path,
            // A power failure can leave the file empty.
            contents: serde_json::from_slice(&bytes).unwrap_or_default(),
            renewed,
        }))
    }

    pub fn write_id(&self) -> Option<&str> {
        self.contents.write_id.as_deref()
    }

    /// `None` if only the heartbeat can tell.
    pub fn is_running(&self, backend: &dyn Backend) -> Option<bool> {
        backend.is_claimed(&self.path, self.contents.witness.as_deref()?)
    }

    pub fn is_long_silent(&self) -> bool {
        self.silence() >= LONG_LEASE
    }

    /// Waits for the next beat. False if the lease runs out or the owner leaves first.
    pub fn beats_again(&self, backend: &dyn Backend) -> io::Result<bool> {
        let watch = LEASE.saturating_sub(self.silence()).max(SHORTEST_WATCH);
        let deadline = Instant::now() + watch;
        while Instant::now() < deadline {
            thread::sleep(BEAT / 10);
            // Reading, unlike asking for the time alone, gets past NFS's attribute cache.
            match backend.read(&self.path)? {
                Some((_, renewed)) if renewed != self.renewed => return Ok(true),
                Some(_) => {}
                None => break,
            }
        }
        Ok(false)
    }

    fn silence(&self) -> Duration {
        self.renewed.elapsed().unwrap_or_default()
    }
}
