//! Files in a local directory or an object store, published all together or not at all.
//!
//! ```text
//! Staging::begin ─► create ─► append … ─► finish ─► Staging::commit
//!   settles dead     StagedFile           SealedFile   one rename, or a recorded commit
//!   commits
//! ```
//!
//! Every call blocks, so none belongs in an async task. `docs/commit.md` describes the protocol
//! and what it keeps in the store.

mod attempt;
mod backend;
mod commit;
mod dataset;
mod delegation;
mod layout;
mod liveness;
mod local;
mod object;
mod permits;
mod recovery;
mod staging;
#[cfg(test)]
mod tests;
mod workers;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use object_store::ObjectStore;
use object_store::path::Path;
use serde::{Deserialize, Serialize};

pub use dataset::{ExistingFile, sample_file};
pub use delegation::Ticket;
pub use recovery::{clear_dead_writes, settle};
pub use staging::{StagedFile, Staging};

/// What a write does with the data already at its target.
///
/// Old files are removed only after every new file is published. A target that names one file
/// is replaced in every mode but [`ErrorIfExists`](Self::ErrorIfExists).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteMode {
    /// Adds files beside the existing ones.
    #[default]
    Append,
    /// Replaces the files that the dataset had when the write began; empty input empties it.
    /// Refuses a target that holds anything but the dataset, `_SUCCESS` and `.crc` files.
    Overwrite,
    /// Like [`Overwrite`](Self::Overwrite), but only in the partitions that receive rows.
    OverwritePartitions,
    /// Refuses a target that holds files, other than those of the same write id.
    ErrorIfExists,
}

/// Where a write goes.
#[derive(Clone, Debug)]
pub struct Target {
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
    /// The target is `/<path>` on the real file system, and `store` is not used.
    pub local: bool,
    /// `path` names one file instead of a directory.
    pub single_file: bool,
    /// The partition columns, unescaped, outermost first.
    pub key_names: Vec<String>,
}

/// How a write treats its target.
#[derive(Clone, Debug)]
pub struct Settings {
    pub write_mode: WriteMode,
    /// Must match `[A-Za-z0-9_-]{1,64}`.
    pub write_id: Option<String>,
    /// Local files are on stable storage before they are published.
    pub sync: bool,
    pub max_open_files: Option<usize>,
}

/// Keeps bytes for later, in memory while the write's budget lasts and on disk after that.
pub trait Holder: Send + Sync {
    /// Keeps a copy of `parts`, joined.
    fn hold(&self, parts: &[Bytes]) -> io::Result<Box<dyn Held>>;

    /// The bytes that uploads in flight may take in all.
    fn transfer_budget(&self) -> usize;
}

/// Bytes kept by a [`Holder`].
pub trait Held: Send + Sync {
    fn load(&self) -> io::Result<Bytes>;
}

/// A complete file that waits for the commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SealedFile {
    /// The final place, relative to the target; empty when the target is this one file.
    pub path: String,
    pub bytes: u64,
    /// The attempt that staged it.
    attempt: String,
    /// Its number among the files of that attempt.
    number: usize,
}

/// Rewords an error and keeps its kind.
fn explain(error: io::Error, context: impl std::fmt::Display) -> io::Error {
    io::Error::new(error.kind(), format!("{context}: {error}"))
}

fn invalid_input(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
