//! Hands each key's pieces to its writer in order, on threads that may block on the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{Result, ScalarValue};
use parking_lot::Mutex;

use super::Shared;
use super::key_writer::KeyWriter;
use super::sizing::Limits;
use super::tasks::Threads;
use crate::engine::CORES;
use crate::format::RowGroup;
use crate::store::SealedFile;

/// What a writer may need at once to put a row group together.
const MEMORY_PER_WRITER: usize = 1 << 20;

/// A file that a write made.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WrittenFile {
    /// An absolute path for a local file, and a URL for any other.
    pub path: String,
    /// The values of its partition key, in the order of the key's columns.
    pub key: Vec<ScalarValue>,
    /// The rows in it.
    pub rows: u64,
    /// Its size.
    pub bytes: u64,
}

/// A file that is complete, and not yet published.
pub type Sealed = (SealedFile, WrittenFile);

/// Encoded rows of one key: a row group, or a part of one.
pub struct Piece {
    pub group: RowGroup,
    pub weight: u64,
    /// No rows of this key follow.
    pub ends_key: bool,
}

/// Pieces are encoded in parallel, and so arrive in any order.
#[derive(Default)]
struct Mailbox {
    /// By first row, each with what accounts for its memory.
    arrived: BTreeMap<u64, (Piece, Arc<dyn Send + Sync>)>,
    next_row: u64,
    is_served: bool,
}

struct KeyFiles {
    mailbox: Mutex<Mailbox>,
    writer: Mutex<KeyWriter>,
}

pub struct Files {
    shared: Arc<Shared>,
    limits: Limits,
    writers: Threads,
    /// For syncs, where the writers are too few to wait for them.
    closers: Option<Threads>,
    by_key: Mutex<Vec<Arc<KeyFiles>>>,
}

impl Files {
    pub(super) fn new(shared: &Arc<Shared>, limits: Limits, workers: usize) -> Self {
        let most = shared
            .staging
            .concurrency()
            .min(shared.memory.for_transfers() / MEMORY_PER_WRITER)
            .div_ceil(workers)
            .max(1);
        // A write to the page cache keeps a core busy, and more threads would only starve the engine's.
        let near = (CORES.current_num_threads() * 3 / 4 / workers)
            .max(2)
            .min(most);
        let is_distant = shared.staging.is_distant();
        Self {
            shared: Arc::clone(shared),
            limits,
            writers: Threads::new("gpu-sink-write", if is_distant { most } else { near }),
            closers: (!is_distant).then(|| Threads::new("gpu-sink-close", most)),
            by_key: Mutex::default(),
        }
    }

    fn of_key(&self, key: usize) -> Arc<KeyFiles> {
        let mut by_key = self.by_key.lock();
        for id in by_key.len()..=key {
            let writer = KeyWriter::new(&self.shared, self.limits, self.shared.keys.get(id));
            by_key.push(Arc::new(KeyFiles {
                mailbox: Mutex::default(),
                writer: Mutex::new(writer),
            }));
        }
        Arc::clone(&by_key[key])
    }

    /// `hold` is dropped once the piece's bytes are written or copied.
    pub fn deliver(
        self: &Arc<Self>,
        key: usize,
        first_row: u64,
        piece: Piece,
        hold: Arc<dyn Send + Sync>,
    ) {
        self.shared.observed.add(&piece);
        let files = self.of_key(key);
        let mut mailbox = files.mailbox.lock();
        mailbox.arrived.insert(first_row, (piece, hold));
        if !mailbox.is_served && first_row == mailbox.next_row {
            mailbox.is_served = true;
            drop(mailbox);
            let this = Arc::clone(self);
            self.writers
                .run(self.shared.tasks.job(move || this.serve(&files)));
        }
    }

    /// Starts to close every file. No piece may be under way.
    pub fn seal_all(&self) {
        if self.shared.spec.destination.single_file {
            self.of_key(0).writer.lock().insist_on_a_file();
        }
        for files in self
            .by_key
            .lock()
            .iter()
            .filter(|files| files.writer.lock().has_open_file())
        {
            self.start_closing(files);
        }
    }

    fn start_closing(&self, files: &Arc<KeyFiles>) {
        let files = Arc::clone(files);
        self.closers.as_ref().unwrap_or(&self.writers).run(
            self.shared
                .tasks
                .job(move || files.writer.lock().finish_file()),
        );
    }

    pub fn take_sealed(&self) -> Vec<Sealed> {
        self.by_key
            .lock()
            .iter()
            .flat_map(|files| files.writer.lock().take_sealed())
            .collect()
    }
    fn serve(&self, files: &Arc<KeyFiles>) -> Result<()> {
        loop {
            let mut mailbox = files.mailbox.lock();
            let next_row = mailbox.next_row;
            let Some((piece, _hold)) = mailbox.arrived.remove(&next_row) else {
                // An empty map keeps its node, which adds up over many keys.
                if mailbox.arrived.is_empty() {
                    mailbox.arrived = BTreeMap::new();
                }
                mailbox.is_served = false;
                return Ok(());
            };
            mailbox.next_row += piece.group.rows;
            drop(mailbox);
            let (ends_key, mut writer) = (piece.ends_key, files.writer.lock());
            writer.push(piece)?;
            match (ends_key, &self.closers) {
                // The footer goes out in the same call as the last pages.
                (true, None) => writer.finish_file()?,
                _ => writer.flush()?,
            }
            if ends_key && writer.has_open_file() {
                self.start_closing(files);
            }
        }
    }
}
