//! One object on its way to the store.
//!
//! Bytes wait in the [`Holder`] until they fill a part. A file that never fills one is sent with
//! a single PUT when it is published; a larger one is uploaded as it grows, and appears when its
//! upload is completed.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStoreExt, PutMode, PutPayload};
use tokio::sync::Mutex;

use super::ObjectBackend;
use super::task::Task;
use crate::store::backend::IfTaken;
use crate::store::permits::{Permit, Permits};
use crate::store::{Held, Holder, invalid_input};

/// The most transfers in flight.
pub(super) const REQUESTS: usize = 64;

const MIB: usize = 1 << 20;
const PART: usize = 8 * MIB;
/// A target that is one file has no size limit to roll over at.
const SINGLE_FILE_PART: usize = 64 * MIB;
/// R2 wants parts of one size, so they grow only when the file is about to run out of them.
const EQUAL_PARTS: usize = 9_000;
const LATE_PART: usize = 512 * MIB;
const MOST_PARTS: usize = 10_000;

/// What the uploads of one write share.
pub(super) struct Transfers {
    pub backend: ObjectBackend,
    holder: Arc<dyn Holder>,
    budget: Arc<Permits>,
    part_size: usize,
}

impl Transfers {
    pub fn new(backend: ObjectBackend, holder: Arc<dyn Holder>, is_single_file: bool) -> Self {
        Self {
            backend,
            budget: Permits::new(holder.transfer_budget().max(REQUESTS)),
            holder,
            part_size: if is_single_file {
                SINGLE_FILE_PART
            } else {
                PART
            },
        }
    }

    /// A small transfer is charged a full share, which also caps the number in flight.
    fn reserve(&self, bytes: usize) -> Permit {
        self.budget.take(bytes.max(self.budget.total() / REQUESTS))
    }
}

/// The size of part `index`, or `None` past the last that a store takes.
fn part_size(usual: usize, index: usize) -> Option<usize> {
    match index {
        ..EQUAL_PARTS => Some(usual),
        EQUAL_PARTS..MOST_PARTS => Some(LATE_PART),
        _ => None,
    }
}

/// Shared with the requests that complete and abort it.
type Multipart = Arc<Mutex<Box<dyn MultipartUpload>>>;

pub(super) struct Upload {
    transfers: Arc<Transfers>,
    path: String,
    /// The start of the next part.
    waiting: Vec<Box<dyn Held>>,
    waiting_bytes: usize,
    multipart: Option<Multipart>,
    parts_begun: usize,
    in_flight: VecDeque<Task<()>>,
    aborted: bool,
}

impl Upload {
    pub fn new(transfers: Arc<Transfers>, path: String) -> Self {
        Self {
            transfers,
            path,
            waiting: Vec::new(),
            waiting_bytes: 0,
            multipart: None,
            parts_begun: 0,
            in_flight: VecDeque::new(),
            aborted: false,
        }
    }

    pub fn is_multipart(&self) -> bool {
        self.multipart.is_some()
    }

    /// After the last bytes, waits until the store has every part.
    pub fn append(&mut self, parts: &[Bytes], is_last: bool) -> io::Result<()> {
        if self.aborted {
            return Err(self.refusal("the write has ended"));
        }
        let (mut fresh, mut fresh_bytes) = (Vec::new(), 0);
        for mut rest in parts.iter().cloned() {
            while !rest.is_empty() {
                let size = part_size(self.transfers.part_size, self.parts_begun)
                    .ok_or_else(|| self.refusal("it needs over 10,000 parts; write more files"))?;
                let room = size - self.waiting_bytes - fresh_bytes;
                let piece = rest.split_to(room.min(rest.len()));
                let is_full = piece.len() == room;
                fresh_bytes += piece.len();
                fresh.push(piece);
                if is_full {
                    self.send_part(&std::mem::take(&mut fresh))?;
                    fresh_bytes = 0;
                }
            }
        }
        if is_last && self.is_multipart() && self.waiting_bytes + fresh_bytes > 0 {
            self.send_part(&fresh)?;
        } else if fresh_bytes > 0 {
            self.waiting.push(self.transfers.holder.hold(&fresh)?);
            self.waiting_bytes += fresh_bytes;
        }
        self.collect_parts(is_last)
    }

    /// Sends the waiting bytes and then `fresh` as one part, without waiting for the answer.
    fn send_part(&mut self, fresh: &[Bytes]) -> io::Result<()> {
        let multipart = self.begin_multipart()?;
        let (payload, permit) = self.take_payload(fresh)?;
        self.collect_parts(false)?;
        let runtime = &self.transfers.backend.runtime;
        // Parts are numbered by this call, so it cannot move into the task.
        let part = {
            let _context = runtime.enter();
            let busy = |_| self.refusal("its upload is being completed");
            multipart.try_lock().map_err(busy)?.put_part(payload)
        };
        let task = Task::spawn(runtime, "upload a part of", &self.path, async move {
            let _permit = permit;
            part.await
        });
        self.in_flight.push_back(task);
        self.parts_begun += 1;
        Ok(())
    }

    fn begin_multipart(&mut self) -> io::Result<Multipart> {
        if let Some(multipart) = &self.multipart {
            return Ok(Arc::clone(multipart));
        }
        let backend = &self.transfers.backend;
        let begun = backend.request("begin uploading", &self.path, |store, path| async move {
            store.put_multipart(&path).await
        })?;
        Ok(Arc::clone(self.multipart.insert(Arc::new(begun.into()))))
    }

    /// Waits for room in the budget. `fresh` is copied, as its memory is only lent.
    fn take_payload(&mut self, fresh: &[Bytes]) -> io::Result<(PutPayload, Permit)> {
        let fresh_bytes: usize = fresh.iter().map(Bytes::len).sum();
        let waiting_bytes = std::mem::take(&mut self.waiting_bytes);
        let permit = self.transfers.reserve(waiting_bytes + fresh_bytes);
        let loaded = self.waiting.drain(..).map(|held| held.load());
        let mut chunks = loaded.collect::<io::Result<Vec<_>>>()?;
        if fresh_bytes > 0 {
            chunks.push(fresh.concat().into());
        }
        Ok((chunks.into_iter().collect(), permit))
    }

    /// Reports the failure of any part that has ended, or of any at all.
    fn collect_parts(&mut self, all: bool) -> io::Result<()> {
        while let Some(part) = self.in_flight.pop_front_if(|it| all || it.is_finished()) {
            part.wait()?;
        }
        Ok(())
    }

    pub fn publish(&mut self, if_taken: IfTaken) -> io::Result<()> {
        let backend = self.transfers.backend.clone();
        let Some(multipart) = self.multipart.clone() else {
            let (payload, _permit) = self.take_payload(&[])?;
            return match if_taken {
                IfTaken::Fail => backend.put_new(&self.path, payload),
                IfTaken::Replace => backend.put(&self.path, payload, PutMode::Overwrite),
            };
        };
        backend.request("complete the upload of", &self.path, |_, _| async move {
            multipart.lock().await.complete().await
        })?;
        self.multipart = None;
        Ok(())
    }

    /// Does nothing to an object that is published.
    pub fn abort(&mut self) -> io::Result<()> {
        self.aborted = true;
        self.waiting.clear();
        self.in_flight.drain(..).for_each(Task::cancel);
        let Some(multipart) = self.multipart.take() else {
            return Ok(());
        };
        let backend = &self.transfers.backend;
        let aborted = backend.request("abort the upload of", &self.path, |_, _| async move {
            multipart.lock().await.abort().await
        });
        super::if_present(aborted).map(drop)
    }

    fn refusal(&self, reason: &str) -> io::Error {
        invalid_input(format!("cannot write {}: {reason}", self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_that_a_store_allows_hold_a_terabyte() {
        let capacity = |usual| (0..).map_while(|i| part_size(usual, i)).sum::<usize>() >> 30;
        assert_eq!(capacity(PART), 570);
        assert_eq!(capacity(SINGLE_FILE_PART), 1062);
        assert_eq!(part_size(PART, MOST_PARTS), None);
    }
}
