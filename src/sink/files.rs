//! Hands each key's pieces to its writer in order, on threads that may block on the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{Result, ScalarValue};
use parking_lot::Mutex;

use super::Shared;
use super::key_writer::KeyWriter;
use super::sizing::Limits;
use super::tasks::Threads;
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
    by_key: Mutex<Vec<Arc<KeyFiles>>>,
}

impl Files {
    pub(super) fn new(shared: &Arc<Shared>, limits: Limits) -> Self {
        let threads = shared
            .staging
            .concurrency()
            .min(shared.memory.for_transfers() / MEMORY_PER_WRITER)
            .max(1);
        Self {
            shared: Arc::clone(shared),
            limits,
            writers: Threads::new("gpu-sink-write", threads),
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
    pub fn deliver(&self, key: usize, first_row: u64, piece: Piece, hold: Arc<dyn Send + Sync>) {
        let files = self.of_key(key);
        let mut mailbox = files.mailbox.lock();
        mailbox.arrived.insert(first_row, (piece, hold));
        if !mailbox.is_served && first_row == mailbox.next_row {
            mailbox.is_served = true;
            drop(mailbox);
            self.writers
                .run(self.shared.tasks.job(move || files.serve()));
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
            let files = Arc::clone(files);
            self.writers.run(
                self.shared
                    .tasks
                    .job(move || files.writer.lock().finish_file()),
            );
        }
    }

    pub fn take_sealed(&self) -> Vec<Sealed> {
        self.by_key
            .lock()
            .iter()
            .flat_map(|files| files.writer.lock().take_sealed())
            .collect()
    }
}

impl KeyFiles {
    fn serve(&self) -> Result<()> {
        loop {
            let mut mailbox = self.mailbox.lock();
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
            self.writer.lock().push(piece)?;
        }
    }
}
