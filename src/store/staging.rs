//! One write, from its first file to its commit.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::attempt::Attempt;
use super::backend::{Backend, FileWriter, IfTaken, Stage};
use super::commit::Change;
use super::dataset::Dataset;
use super::layout::{Layout, data_file_name, is_attempt_name, is_plain, join, new_attempt_name};
use super::liveness::Heartbeat;
use super::local::{LocalBackend, LocalStage};
use super::object::{ObjectBackend, ObjectStage};
use super::recovery::{Scope, recover};
use super::{Holder, SealedFile, Settings, Target, Ticket, WriteMode, explain, invalid_input};

/// A write whose files no reader sees until [`commit`](Self::commit). Dropping it aborts.
pub struct Staging {
    write: Write,
    stage: Arc<dyn Stage>,
    files_created: AtomicUsize,
}

/// The part of a write that must be cleaned up however far it got.
struct Write {
    backend: Arc<dyn Backend>,
    layout: Layout,
    key_names: Vec<String>,
    settings: Settings,
    attempt_name: String,
    /// The dataset's files when the write began, if its mode needs them.
    listed: Vec<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Local writes have one from the start; an object store needs one only to commit.
    running: Option<(Attempt, Heartbeat)>,
    /// Set once tasks are to stage its files.
    delegated: Option<Ticket>,
    /// For a task: the write that it stages for, until it has handed its files over.
    serves: Option<Ticket>,
    ended: bool,
}

impl Staging {
    /// Settles dead commits, refuses what the mode refuses, and lists what it will replace.
    pub fn begin(
        target: Target,
        settings: Settings,
        holder: Arc<dyn Holder>,
        runtime: Handle,
    ) -> io::Result<Self> {
        let (write, stage): (_, Arc<dyn Stage>) = if target.local {
            let backend = LocalBackend::new(settings.sync, settings.max_open_files);
            let layout = backend.locate(&target)?;
            let (backend, areas) = backend.prepare_write(&layout)?;
            let write = Write::begin(Arc::new(backend.clone()), layout, target, settings)?;
            let attempt = write.attempt(&mut write.state.lock(), &areas)?;
            let stage = LocalStage::new(backend, write.layout.clone(), attempt.staged(), true)?;
            (write, Arc::new(stage))
        } else {
            let backend = ObjectBackend::new(&target, runtime);
            let layout = Layout::as_spelled(&target);
            let write = Write::begin(Arc::new(backend.clone()), layout, target, settings)?;
            let stage = ObjectStage::new(backend, write.layout.clone(), None, holder);
            (write, Arc::new(stage))
        };
        Ok(Self {
            write,
            stage,
            files_created: AtomicUsize::new(0),
        })
    }

    /// Begins one try at a task of the write that gave out `ticket`.
    pub fn begin_task(
        target: Target,
        settings: Settings,
        ticket: Ticket,
        holder: Arc<dyn Holder>,
        runtime: Handle,
    ) -> io::Result<Self> {
        let (layout, attempt_name) = (Layout::as_spelled(&target), new_attempt_name());
        let directory = ticket.directory_of(&attempt_name);
        let (backend, stage): (Arc<dyn Backend>, Arc<dyn Stage>) = if target.local {
            let backend = LocalBackend::new(settings.sync, settings.max_open_files);
            ticket.check_write_is_live(&backend)?;
            (
                Arc::new(backend.clone()),
                Arc::new(LocalStage::new(backend, layout.clone(), directory, false)?),
            )
        } else {
            let backend = ObjectBackend::new(&target, runtime);
            ticket.check_write_is_live(&backend)?;
            (
                Arc::new(backend.clone()),
                Arc::new(ObjectStage::new(
                    backend,
                    layout.clone(),
                    Some(directory),
                    holder,
                )),
            )
        };
        let state = Mutex::new(State {
            serves: Some(ticket),
            ..State::default()
        });
        let write = Write {
            backend,
            layout,
            key_names: target.key_names,
            settings,
            attempt_name,
            listed: Vec::new(),
            state,
        };
        Ok(Self {
            write,
            stage,
            files_created: AtomicUsize::new(0),
        })
    }

    /// Lets tasks stage the files. `commit` then takes theirs.
    pub fn delegate(&self) -> io::Result<Ticket> {
        let mut state = self.write.state.lock();
        let ticket = Ticket(self.write.attempt(&mut state, &self.write.layout.areas())?);
        Ok(state.delegated.insert(ticket).clone())
    }

    /// Ends a task, and leaves its files to the write.
    pub fn hand_over(&self, files: &[SealedFile]) -> io::Result<()> {
        let mut state = self.write.state.lock();
        let Some(ticket) = state.serves.clone() else {
            return Err(self.write.misuse("the task has already ended"));
        };
        let handed = self.stage.hand_over(files);
        if let Err(error) = ticket.check_write_is_live(&*self.write.backend) {
            // Whatever is staged after the write has cleared its attempt would stay.
            if error.kind() == io::ErrorKind::NotFound {
                let _ = ticket.0.clear(&*self.write.backend);
            }
            return Err(error);
        }
        handed?;
        (state.serves, state.ended) = (None, true);
        Ok(())
    }

    /// How many threads should write files at once.
    pub fn concurrency(&self) -> usize {
        self.stage.concurrency()
    }

    /// Whether every call waits for a network, and not only those that sync.
    pub fn is_distant(&self) -> bool {
        self.stage.is_distant()
    }

    /// Starts file `index` of an escaped `directory` below the target, without touching the store.
    pub fn create(&self, directory: &str, index: u32) -> io::Result<StagedFile> {
        let write = &self.write;
        let path = match write.layout.file_name {
            None if is_plain(directory) => {
                let write_id = write.settings.write_id.as_deref();
                let name = data_file_name(&write.attempt_name, index, write_id);
                join(directory, &name)
            }
            Some(_) if directory.is_empty() && index == 0 => String::new(),
            None => {
                let reason = "a name is empty, `.`, `..` or over 255 bytes";
                return Err(write.misuse(&format!("cannot make {directory:?}: {reason}")));
            }
            Some(_) => return Err(write.misuse("the target is one file")),
        };
        let number = self.files_created.fetch_add(1, Ordering::Relaxed);
        Ok(StagedFile {
            writer: Some(Arc::clone(&self.stage).create(number, &path)?),
            sealed: SealedFile {
                path,
                bytes: 0,
                attempt: write.attempt_name.clone(),
                number,
            },
        })
    }

    /// Publishes `files` and removes those they replace. An error means that the dataset is as it
    /// was, unless its message says otherwise. Either way the write is over.
    pub fn commit(&self, files: Vec<SealedFile>) -> io::Result<()> {
        let mut state = self.write.state.lock();
        if state.ended {
            return Err(self.write.misuse("the write has already ended"));
        }
        let published = self.publish(&mut state, &files);
        self.stage.discard();
        self.write
            .end(&mut state, published.is_ok() && !files.is_empty());
        published
    }

    /// Removes everything this write made, unless it has committed.
    pub fn abort(&self) {
        let mut state = self.write.state.lock();
        self.stage.discard();
        self.write.end(&mut state, false);
    }

    fn publish(&self, state: &mut State, files: &[SealedFile]) -> io::Result<()> {
        let write = &self.write;
        let delegated = state.delegated.clone();
        write.check_files(files, delegated.is_some())?;
        let place = |if_taken| match &delegated {
            Some(ticket) => self.stage.adopt(ticket, files, if_taken),
            None => self.stage.publish(files, if_taken),
        };
        let mut change = Change {
            backend: &*write.backend,
            layout: write.layout.clone(),
            add: files.iter().map(|file| file.path.clone()).collect(),
            remove: Vec::new(),
        };
        if write.layout.file_name.is_some() {
            return self.publish_single_file(&change, place);
        }
        let undo = |error: io::Error, change: &Change| match change.remove_new_files() {
            Ok(()) => error,
            Err(_) => explain(error, "all the new files may be published"),
        };
        match self.stage.publish_at_once(files) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) => return Err(undo(error, &change)),
        }
        change.remove = write.dataset().replaced_files(&write.listed, &change.add)?;
        let publish = || place(IfTaken::Fail);
        match (files.len(), change.remove.len()) {
            (0, 0) => Ok(()),
            // One file appears whole or not at all, so there is nothing to record.
            (1, 0) => publish()
                .and_then(|()| change.sync_new_files())
                .map_err(|error| undo(error, &change)),
            _ => change.commit(&write.attempt(state, &write.layout.areas())?, publish),
        }
    }

    fn publish_single_file(
        &self,
        change: &Change,
        place: impl FnOnce(IfTaken) -> io::Result<()>,
    ) -> io::Result<()> {
        let if_taken = match self.write.settings.write_mode {
            WriteMode::ErrorIfExists => IfTaken::Fail,
            _ => IfTaken::Replace,
        };
        place(if_taken)?;
        let context = "the new file is published, but may not survive a power failure";
        let synced = change.sync_new_files();
        synced.map_err(|error| explain(error, context))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Write {
    fn begin(
        backend: Arc<dyn Backend>,
        layout: Layout,
        target: Target,
        settings: Settings,
    ) -> io::Result<Self> {
        let write_id = settings.write_id.as_deref();
        recover(&*backend, &layout, Scope::BeforeWrite { write_id })?;
        let mut write = Self {
            backend,
            layout,
            key_names: target.key_names,
            settings,
            attempt_name: new_attempt_name(),
            listed: Vec::new(),
            state: Mutex::default(),
        };
        write.listed = write.dataset().check_at_begin()?;
        Ok(write)
    }

    fn dataset(&self) -> Dataset<'_> {
        Dataset {
            backend: &*self.backend,
            layout: &self.layout,
            key_names: &self.key_names,
            settings: &self.settings,
        }
    }

    /// The running attempt, which is started in one of `areas` if there is none yet.
    fn attempt(&self, state: &mut State, areas: &[String]) -> io::Result<Attempt> {
        if let Some((attempt, _)) = &state.running {
            return Ok(attempt.clone());
        }
        let write_id = self.settings.write_id.as_deref();
        let running = Attempt::start(&*self.backend, areas, &self.attempt_name, write_id)?;
        Ok(state.running.insert(running).0.clone())
    }

    fn check_files(&self, files: &[SealedFile], is_delegated: bool) -> io::Result<()> {
        let mut paths = HashSet::with_capacity(files.len());
        let is_wrong = |file: &&SealedFile| match is_delegated {
            true => !is_attempt_name(&file.attempt) || !is_plain(&file.path),
            false => file.attempt != self.attempt_name,
        };
        let stranger = files.iter().find(is_wrong);
        match stranger.or_else(|| files.iter().find(|file| !paths.insert(&file.path))) {
            Some(SealedFile { path, .. }) => Err(self.misuse(&format!(
                "the file {path:?} is given twice, or belongs to another write"
            ))),
            None => Ok(()),
        }
    }

    fn end(&self, state: &mut State, filled_target: bool) {
        if std::mem::replace(&mut state.ended, true) {
            return;
        }
        if let Some(ticket) = state.serves.take() {
            // The write removes whatever this leaves.
            let _ = self
                .backend
                .remove_staged(&ticket.directory_of(&self.attempt_name));
        }
        if let Some((attempt, heartbeat)) = state.running.take() {
            // The attempt stays live during the slow part, or other writes would join in.
            let removed = self.backend.remove_staged(&attempt.staged());
            // NFS keeps a file that is removed while open, and with it the directory.
            drop(heartbeat);
            let mut cleared = attempt.clear(&*self.backend);
            if state.delegated.is_some() {
                // A task that still saw the owner file may have staged more since the listing.
                cleared = attempt.clear(&*self.backend);
            }
            if let Err(error) = cleared {
                let error = removed.err().unwrap_or(error);
                log::warn!("staging files remain, for a later write to clear: {error}");
            }
        }
        if !filled_target {
            self.backend.prune(&self.layout.new_directories());
        }
    }

    fn misuse(&self, problem: &str) -> io::Error {
        let target = self.backend.show(&self.layout.target());
        invalid_input(format!("writing {target}: {problem}"))
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.end(&mut self.state.lock(), false);
    }
}

/// A file being written. It keeps no reference to the bytes it is given.
pub struct StagedFile {
    /// Gone after an error, since the file may then lack bytes.
    writer: Option<Box<dyn FileWriter>>,
    sealed: SealedFile,
}

impl StagedFile {
    pub fn append(&mut self, parts: &[Bytes]) -> io::Result<()> {
        let mut writer = self.take_writer(parts)?;
        writer.append(parts)?;
        self.writer = Some(writer);
        Ok(())
    }

    /// Writes the last bytes, which may be the whole file, and closes it.
    pub fn finish(mut self, tail: &[Bytes]) -> io::Result<SealedFile> {
        self.take_writer(tail)?.finish(tail)?;
        Ok(self.sealed)
    }

    fn take_writer(&mut self, parts: &[Bytes]) -> io::Result<Box<dyn FileWriter>> {
        self.sealed.bytes += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let path = &self.sealed.path;
        let failed = || io::Error::other(format!("an earlier write to the file {path:?} failed"));
        self.writer.take().ok_or_else(failed)
    }
}
