//! The entries that one attempt at a write keeps in a staging area.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use super::backend::Backend;
use super::layout::{attempt_of, join};
use super::liveness::Heartbeat;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub area: String,
    pub name: String,
}

impl Attempt {
    /// Takes the first of `areas` that may be written. The attempt counts as live until the
    /// heartbeat is dropped.
    pub fn start(
        backend: &dyn Backend,
        areas: &[String],
        name: &str,
        write_id: Option<&str>,
    ) -> io::Result<(Self, Heartbeat)> {
        let mut refusal = io::Error::other("there is no place to stage files");
        for area in areas {
            let attempt = Self {
                area: area.clone(),
                name: name.to_owned(),
            };
            match Heartbeat::start(backend, &attempt.owner(), write_id) {
                Ok(heartbeat) => return Ok((attempt, heartbeat)),
                Err(error) => refusal = error,
            }
            // The claim may have got half way. Whatever stays is cleared as a dead write.
            let _ = backend.remove(&[attempt.owner()]);
            backend.prune(std::slice::from_ref(area));
            let may_not_write = matches!(
                refusal.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
            );
            if !may_not_write {
                break;
            }
        }
        Err(refusal)
    }

    /// The directory of its staged files.
    pub fn staged(&self) -> String {
        join(&self.area, &self.name)
    }

    /// Made first and removed last; tells whether the attempt is live.
    pub fn owner(&self) -> String {
        self.staged() + ".owner"
    }

    /// Says what the commit adds and removes.
    pub fn record(&self) -> String {
        self.staged() + ".commit"
    }

    /// Says which way the commit goes. Never removed before the record.
    pub fn outcome(&self) -> String {
        self.staged() + ".outcome"
    }

    /// Removes the attempt's entries, but for a commit that is still to be settled. Returns
    /// whether it had any.
    pub fn clear(&self, backend: &dyn Backend) -> io::Result<bool> {
        let entries = backend.list(&self.area)?;
        let mut paths: Vec<_> = entries
            .iter()
            .filter(|entry| attempt_of(entry) == Some(&self.name))
            .map(|entry| join(&self.area, entry))
            .collect();
        let had_entries = !paths.is_empty();
        let unsettled = paths.contains(&self.record());
        backend.remove_staged(&self.staged())?;
        // An object store lists the objects that tasks staged, and has no directory to remove.
        let staged = self.staged() + "/";
        paths.retain(|path| {
            path.ends_with(".tmp")
                || path.starts_with(&staged)
                || *path == self.outcome() && !unsettled
        });
        backend.remove(&paths)?;
        backend.remove(&[self.owner()])?;
        backend.prune(std::slice::from_ref(&self.area));
        Ok(had_entries)
    }
}
