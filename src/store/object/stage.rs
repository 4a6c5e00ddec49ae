//! The unpublished objects of a write: open multipart uploads, and small files held back whole.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use parking_lot::Mutex;

use super::upload::{REQUESTS, Transfers, Upload};
use super::{ObjectBackend, parse};
use crate::store::backend::{Backend, FileWriter, IfTaken, Stage};
use crate::store::layout::Layout;
use crate::store::workers::Workers;
use crate::store::{Holder, SealedFile, Ticket, invalid_input};

/// The longest key that S3, GCS and Azure take, in bytes.
const KEY_MAX: usize = 1024;

type SharedUpload = Arc<Mutex<Upload>>;

pub struct ObjectStage {
    layout: Layout,
    /// Where a task's files go instead of the target.
    task_directory: Option<String>,
    transfers: Arc<Transfers>,
    /// By file number; `None` once discarded.
    uploads: Mutex<Option<HashMap<usize, SharedUpload>>>,
}

impl ObjectStage {
    pub(in crate::store) fn new(
        backend: ObjectBackend,
        layout: Layout,
        task_directory: Option<String>,
        holder: Arc<dyn Holder>,
    ) -> Self {
        let is_single_file = layout.file_name.is_some();
        Self {
            transfers: Arc::new(Transfers::new(backend, holder, is_single_file)),
            layout,
            task_directory,
            uploads: Mutex::new(Some(HashMap::new())),
        }
    }

    fn place(&self, number: usize, path: &str) -> String {
        match &self.task_directory {
            Some(directory) => numbered(directory, number),
            None => self.layout.place(path),
        }
    }

    fn publish_file(&self, file: &SealedFile, if_taken: IfTaken) -> io::Result<()> {
        let path = self.place(file.number, &file.path);
        let find = |uploads: &HashMap<_, SharedUpload>| uploads.get(&file.number).cloned();
        let upload = self.uploads.lock().as_ref().and_then(find);
        let upload = upload.ok_or_else(|| invalid_input(format!("{path} is not staged")))?;
        let mut upload = upload.lock();
        let has_unique_name = self.layout.file_name.is_none();
        let backend = &self.transfers.backend;
        // Completing an upload cannot be made conditional.
        if !has_unique_name && if_taken == IfTaken::Fail && upload.is_multipart() {
            backend.check_absent(&path)?;
        }
        upload.publish(if_taken).or_else(|error| {
            // When a reply is lost, the client's retry trips over the first try's success.
            let is_there =
                || matches!(backend.status(&path), Ok(Some(it)) if it.size == file.bytes);
            match has_unique_name && is_there() {
                true => Ok(()),
                false => Err(error),
            }
        })
    }
}

impl Stage for ObjectStage {
    fn concurrency(&self) -> usize {
        REQUESTS
    }

    fn create(self: Arc<Self>, number: usize, path: &str) -> io::Result<Box<dyn FileWriter>> {
        let (path, uploaded) = (self.layout.place(path), self.place(number, path));
        // Found out at the commit, a bad key could be neither written nor removed.
        if parse(&path)?.as_ref().len() > KEY_MAX {
            let problem = format!("the key {path} is over {KEY_MAX} bytes long");
            return Err(invalid_input(problem));
        }
        let mut uploads = self.uploads.lock();
        let ended = || invalid_input(format!("cannot write {path}: the write has ended"));
        let uploads = uploads.as_mut().ok_or_else(ended)?;
        let upload = Arc::new(Mutex::new(Upload::new(
            Arc::clone(&self.transfers),
            uploaded,
        )));
        uploads.insert(number, Arc::clone(&upload));
        Ok(Box::new(upload))
    }

    fn publish(&self, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()> {
        Workers::Exactly(REQUESTS).for_each(files, |file| self.publish_file(file, if_taken))
    }

    fn hand_over(&self, files: &[SealedFile]) -> io::Result<()> {
        self.publish(files, IfTaken::Replace)
    }

    fn adopt(&self, ticket: &Ticket, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()> {
        let backend = &self.transfers.backend;
        Workers::Exactly(REQUESTS).for_each(files, |file| {
            let from = parse(&numbered(&ticket.directory_of(&file.attempt), file.number))?;
            let to = self.layout.place(&file.path);
            // Only a target that is one file can be taken, and few stores copy on a condition.
            if if_taken == IfTaken::Fail && self.layout.file_name.is_some() {
                backend.check_absent(&to)?;
            }
            backend.request("copy to", &to, |store, to| async move {
                store.copy(&from, &to).await
            })
        })
    }

    fn discard(&self) {
        let uploads = self.uploads.lock().take().unwrap_or_default();
        let uploads: Vec<_> = uploads.into_values().collect();
        let _ = Workers::UpTo(REQUESTS).for_each(&uploads, |upload| {
            if let Err(error) = upload.lock().abort() {
                log::warn!(
                    "an upload stays open until the bucket's lifecycle rule ends it: {error}"
                );
            }
            Ok(())
        });
    }
}

fn numbered(directory: &str, number: usize) -> String {
    format!("{directory}/{number}")
}

impl FileWriter for SharedUpload {
    fn append(&mut self, parts: &[Bytes]) -> io::Result<()> {
        self.lock().append(parts, false)
    }

    fn finish(&mut self, tail: &[Bytes]) -> io::Result<()> {
        self.lock().append(tail, true)
    }
}
