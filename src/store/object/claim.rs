//! Owner files on a store that has no locks. The witness names the owner's process.

use std::collections::BTreeSet;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use object_store::PutMode;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::ObjectBackend;
use crate::store::backend::{Claim, OwnerContents};
use crate::store::layout::name;
use crate::store::liveness::BOOT_ID;

/// Requests that a process sent before it died can still take effect.
const LAST_REQUESTS: Duration = Duration::from_secs(1);

/// The owner files that this process holds, by name: stores with different prefixes can reach
/// one object.
static HELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// Tells this process from an earlier one with its id, and from another copy of this library.
static INSTANCE: LazyLock<uuid::Uuid> = LazyLock::new(uuid::Uuid::new_v4);

struct ObjectClaim {
    backend: ObjectBackend,
    path: String,
    contents: Bytes,
}

pub(super) fn claim(
    backend: &ObjectBackend,
    path: &str,
    contents: OwnerContents,
) -> io::Result<Box<dyn Claim>> {
    let claim = ObjectClaim {
        backend: backend.clone(),
        path: path.to_owned(),
        contents: contents(Some(own_witness()))?.into(),
    };
    HELD.lock().insert(name(path).to_owned());
    claim.renew()?;
    Ok(Box::new(claim))
}

pub(super) fn is_claimed(path: &str, witness: &str) -> Option<bool> {
    if witness == own_witness() {
        return Some(HELD.lock().contains(name(path)));
    }
    let process = witness.strip_prefix(&process_domain()?)?;
    let id = process.split_whitespace().next()?.parse::<u32>().ok()?;
    // A process that exists may be a later one with the same id.
    let is_gone = test_kill_process(Pid::from_raw(id.try_into().ok()?)?) == Err(Errno::SRCH);
    is_gone.then(|| {
        std::thread::sleep(LAST_REQUESTS);
        false
    })
}

/// Equal for all to whom a process id means the same: one kernel, one namespace.
fn process_domain() -> Option<String> {
    let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    let boot = BOOT_ID.as_ref()?;
    Some(format!("process {boot} {}", namespace.display()))
}

fn own_witness() -> String {
    let domain = process_domain().unwrap_or_default();
    format!("{domain} {} {}", std::process::id(), *INSTANCE)
}

impl Claim for ObjectClaim {
    fn renew(&self) -> io::Result<()> {
        let payload = self.contents.clone().into();
        self.backend.put(&self.path, payload, PutMode::Overwrite)
    }
}

impl Drop for ObjectClaim {
    fn drop(&mut self) {
        HELD.lock().remove(name(&self.path));
    }
}
