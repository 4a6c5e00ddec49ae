//! The commit protocol, for changes that take more than one step.
//!
//! ```text
//! write the record ─► publish ─► decide ─┬─ forward: remove the old files ─┬─► remove the record
//!                                        └─ back:    remove the new files ─┘
//! ```
//!
//! The outcome is a file that can be created once. Only the writer proposes forward, after it has
//! published everything; whoever finds it dead proposes back. So a writer that was wrongly taken
//! for dead fails, and never removes old files whose replacements were taken away.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::slice::from_ref;
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::backend::Backend;
use super::explain;
use super::layout::{Layout, ancestors, below, is_plain, join, parent};
use super::workers::Workers;

const RECORD_VERSION: u32 = 1;
const STATUS_WORKERS: Workers = Workers::UpTo(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Forward,
    Back,
}

/// The stored form of a [`Change`]. Its paths are relative, so the table can be moved or mounted
/// elsewhere.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The target below the table's root.
    target: String,
    new_levels: usize,
    add: Vec<String>,
    remove: Vec<String>,
}

/// The files that a commit adds and removes, by their paths below the target.
pub(super) struct Change<'a> {
    pub backend: &'a dyn Backend,
    pub layout: Layout,
    pub add: Vec<String>,
    pub remove: Vec<String>,
}

impl Change<'_> {
    /// Makes the change, with `publish` putting the new files in place.
    pub fn commit(
        &self,
        attempt: &Attempt,
        publish: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let prepared = self
            .write_record(attempt)
            .and_then(|()| publish())
            .and_then(|()| self.sync_new_files())
            .and_then(|()| match self.backend.status(&attempt.record())? {
                Some(_) => Ok(()),
                None => Err(taken_for_dead()),
            });
        if let Err(error) = prepared {
            return Err(self.give_up(attempt, error));
        }
        self.decide_forward(attempt)?;
        self.remove_old_files(attempt).map_err(|error| {
            let context = match self.remove.is_empty() {
                true => "the new files are published, but may not survive a power failure",
                false => {
                    "the new files are published, but removing the old files failed; \
                     the next write to this target removes the rest"
                }
            };
            explain(error, context)
        })?;
        if let Err(error) = remove_record(self.backend, attempt) {
            log::warn!("the write is complete, but its commit record remains: {error}");
        }
        Ok(())
    }

    fn write_record(&self, attempt: &Attempt) -> io::Result<()> {
        let record = Record {
            version: RECORD_VERSION,
            target: below(self.layout.root(), &self.layout.directory).to_owned(),
            new_levels: self.layout.new_levels,
            add: self.add.clone(),
            remove: self.remove.clone(),
        };
        let contents = serde_json::to_vec(&record)?.into();
        self.backend.create(&attempt.record(), contents)?;
        let area = [attempt.area.as_str(), parent(&attempt.area)];
        self.backend.sync(&area.map(str::to_owned))
    }

    pub fn sync_new_files(&self) -> io::Result<()> {
        self.sync_directories_of(&self.add)
    }

    fn sync_directories_of(&self, paths: &[String]) -> io::Result<()> {
        let mut directories = self.layout.key_directories(paths);
        directories.extend(self.layout.upper_directories());
        self.backend.sync(&directories)
    }

    /// Returns once the commit is certain to go forward.
    fn decide_forward(&self, attempt: &Attempt) -> io::Result<()> {
        let undecided = |error| {
            let context = "the commit was interrupted, and may yet take effect; \
                           the next write to this target completes or undoes it";
            explain(error, context)
        };
        match propose(self.backend, attempt, Outcome::Forward) {
            Ok(Outcome::Forward) => {}
            Ok(Outcome::Back) => return Err(self.give_up(attempt, taken_for_dead())),
            // A request can fail and still have taken effect.
            Err(error) => match read_outcome(self.backend, attempt).map_err(undecided)? {
                Some(Outcome::Forward) => {}
                _ => return Err(self.give_up(attempt, error)),
            },
        }
        // Without its record an outcome means nothing: another write has settled this commit
        // in the meantime, and only the files tell which way.
        let record = self.backend.status(&attempt.record());
        if matches!(record, Ok(Some(_))) || self.is_all_published().map_err(undecided)? {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "this write stalled in its commit and another write settled it; some of its files \
             are gone, and any that remain in {} have {} in their names",
            self.backend.show(&self.layout.directory),
            attempt.name
        )))
    }

    fn is_all_published(&self) -> io::Result<bool> {
        let exists = |path: &String| Ok(self.backend.status(&self.layout.place(path))?.is_some());
        Ok(!STATUS_WORKERS.map(&self.add, exists)?.contains(&false))
    }

    /// Goes back, and returns the error to report.
    fn give_up(&self, attempt: &Attempt, cause: io::Error) -> io::Error {
        let undone = self.remove_new_files();
        match undone.and_then(|()| remove_record(self.backend, attempt)) {
            Ok(()) => cause,
            Err(error) => io::Error::new(
                cause.kind(),
                format!("{cause}; the next write to this target undoes the commit, as {error}"),
            ),
        }
    }

    pub fn remove_new_files(&self) -> io::Result<()> {
        self.remove_files(&self.add, &[])?;
        self.backend.prune(&self.layout.new_directories());
        Ok(())
    }

    fn remove_old_files(&self, attempt: &Attempt) -> io::Result<()> {
        self.backend.sync(from_ref(&attempt.area))?;
        if self.remove.is_empty() {
            return Ok(());
        }
        // A key directory may have been swapped for a link since the files were listed.
        let directories = self.layout.key_directories(&self.remove);
        let links = HashSet::<String>::from_iter(self.backend.links_among(&directories)?);
        let mut inside = self.remove.clone();
        inside.retain(|path| !ancestors(&self.layout.place(path)).any(|at| links.contains(at)));
        self.remove_files(&inside, &self.add)
    }

    /// Also removes the directories that this empties. Those of `staying` need no try.
    fn remove_files(&self, paths: &[String], staying: &[String]) -> io::Result<()> {
        let places: Vec<_> = paths.iter().map(|path| self.layout.place(path)).collect();
        self.backend.remove(&places)?;
        let filled = HashSet::<String>::from_iter(self.layout.key_directories(staying));
        let mut directories = self.layout.key_directories(paths);
        directories.retain(|directory| !filled.contains(directory));
        self.backend.prune(&directories);
        self.sync_directories_of(paths)
    }

    /// Forgets old files that were written again after `time`: another tool may reuse a name.
    fn spare_files_written_since(&mut self, time: SystemTime) -> io::Result<()> {
        let now = SystemTime::now();
        let unchanged = STATUS_WORKERS.map(&self.remove, |path| {
            let status = self.backend.status(&self.layout.place(path))?;
            let is_new = status.is_some_and(|file| time < file.modified && file.modified <= now);
            Ok((!is_new).then(|| path.clone()))
        })?;
        self.remove = unchanged.into_iter().flatten().collect();
        Ok(())
    }
}

/// Takes the commit of a dead attempt wholly forward or wholly back. Returns `None` if it has no
/// record any more.
pub(super) fn settle_commit(
    backend: &dyn Backend,
    root: &str,
    attempt: &Attempt,
    is_certainly_dead: bool,
) -> io::Result<Option<Outcome>> {
    let outcome = match propose(backend, attempt, Outcome::Back) {
        Ok(outcome) => outcome,
        // A full disk must not keep us from freeing it, and the dead propose nothing.
        Err(_) if is_certainly_dead => read_outcome(backend, attempt)?.unwrap_or(Outcome::Back),
        Err(_) if backend.status(&attempt.record())?.is_none() => return Ok(None),
        Err(error) => return Err(error),
    };
    // Read after the outcome, which counts only if the record was still there.
    let Some((contents, recorded)) = backend.read(&attempt.record())? else {
        return Ok(None);
    };
    let record =
        parse_record(&contents).map_err(|error| explain(error, backend.show(&attempt.record())))?;
    let directory = join(root, &record.target);
    let levels_in_table = ancestors(&record.target).count();
    let mut change = Change {
        backend,
        layout: Layout {
            directory,
            file_name: None,
            new_levels: record.new_levels.min(levels_in_table),
        },
        add: record.add,
        remove: record.remove,
    };
    match outcome {
        Outcome::Forward => {
            change.spare_files_written_since(recorded)?;
            change.remove_old_files(attempt)?;
        }
        Outcome::Back => change.remove_new_files()?,
    }
    remove_record(backend, attempt)?;
    Ok(Some(outcome))
}

fn parse_record(contents: &[u8]) -> io::Result<Record> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let invalid = |message: String| Err(io::Error::new(ErrorKind::InvalidData, message));
    let Versioned { version } = serde_json::from_slice(contents)?;
    if version != RECORD_VERSION {
        return invalid(format!(
            "this release settles commit records of version {RECORD_VERSION}, not {version}"
        ));
    }
    let record: Record = serde_json::from_slice(contents)?;
    let is_data_file = |path: &String| is_plain(path) && path.ends_with(".parquet");
    if !is_plain(&record.target) || !record.add.iter().chain(&record.remove).all(is_data_file) {
        return invalid("the commit record names something that is no file of the table".into());
    }
    Ok(record)
}

fn remove_record(backend: &dyn Backend, attempt: &Attempt) -> io::Result<()> {
    backend.remove(&[attempt.record()])?;
    // A record that came back after a power failure, without its outcome, would be undone.
    backend.sync(from_ref(&attempt.area))
}

/// Returns the outcome that stands: the first that anyone proposed.
fn propose(backend: &dyn Backend, attempt: &Attempt, outcome: Outcome) -> io::Result<Outcome> {
    let contents = Bytes::from(serde_json::to_vec(&outcome)?);
    if backend.create(&attempt.outcome(), contents)? {
        return Ok(outcome);
    }
    let vanished = || io::Error::other("another write settled this commit");
    read_outcome(backend, attempt)?.ok_or_else(vanished)
}

fn read_outcome(backend: &dyn Backend, attempt: &Attempt) -> io::Result<Option<Outcome>> {
    let path = attempt.outcome();
    let Some((contents, _)) = backend.read(&path)? else {
        return Ok(None);
    };
    serde_json::from_slice(&contents).map_err(|error| explain(error.into(), backend.show(&path)))
}

fn taken_for_dead() -> io::Error {
    io::Error::other("this write stalled for so long that another write undid its commit")
}
