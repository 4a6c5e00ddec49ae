//! Staged local files, and their way into the target.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;

use super::descriptors::Slot;
use super::disk::{self, OpenFile};
use super::{LocalBackend, PATH_WORKERS, tree};
use crate::store::{SealedFile, Ticket};

use crate::store::backend::{Backend, FileWriter, IfTaken, Stage};
use crate::store::layout::{Layout, ancestors, join, parent};
use crate::store::workers::SLOW_CALL;

/// Entries of one directory are made and removed one at a time, so files are spread over several.
const BUCKETS: usize = 256;
const WRITERS: usize = 64;
/// With more than a millisecond a call, it takes this many to keep a network busy.
const DISTANT_WRITERS: usize = 256;

enum Shape {
    /// As the target will look, so that one rename publishes it.
    Final,
    /// Numbered files in numbered directories, each marked once it is made. No reader takes
    /// them for data, and there is no directory to make and remove for each key.
    Buckets(Vec<AtomicBool>),
}

pub struct LocalStage {
    backend: LocalBackend,
    layout: Layout,
    directory: String,
    shape: Shape,
    writers: usize,
    is_distant: bool,
    files_begun: AtomicUsize,
}

impl LocalStage {
    pub(in crate::store) fn new(
        backend: LocalBackend,
        layout: Layout,
        directory: String,
        may_be_renamed: bool,
    ) -> io::Result<Self> {
        let started = Instant::now();
        disk::make_directory(&directory)?;
        let is_distant = started.elapsed() >= SLOW_CALL;
        let writers = if is_distant { DISTANT_WRITERS } else { WRITERS };
        let is_outside_table = !ancestors(&directory).any(|above| above == layout.root());
        let shape = match may_be_renamed
            && layout.new_levels > 0
            && layout.file_name.is_none()
            && is_outside_table
        {
            true => Shape::Final,
            false => Shape::Buckets((0..BUCKETS).map(|_| AtomicBool::new(false)).collect()),
        };
        Ok(Self {
            writers: writers.min(backend.descriptors.most_brief()),
            is_distant,
            backend,
            layout,
            directory,
            shape,
            files_begun: AtomicUsize::new(0),
        })
    }

    /// Where a file is staged, below `self.directory`.
    fn staged_name(&self, number: usize, path: &str) -> String {
        match self.shape {
            Shape::Final => path.to_owned(),
            Shape::Buckets(_) => bucketed(number),
        }
    }

    fn place_all(
        &self,
        files: &[SealedFile],
        if_taken: IfTaken,
        staged: impl Fn(&SealedFile) -> String + Sync,
    ) -> io::Result<()> {
        PATH_WORKERS.for_each(files, |file| {
            let (from, to) = (staged(file), self.layout.place(&file.path));
            tree::with_parents(&to, || match if_taken {
                IfTaken::Fail => self.backend.place(&from, &to),
                IfTaken::Replace => disk::rename(&from, &to),
            })
        })
    }

    /// Never makes `self.directory` again: if it is gone, so are files that the write needs.
    fn create_file(&self, number: usize, name: &str) -> io::Result<OpenFile> {
        self.files_begun.fetch_add(1, Ordering::Relaxed);
        match &self.shape {
            Shape::Final => tree::make_directories(&self.directory, parent(name))?,
            Shape::Buckets(made) if made[number % BUCKETS].load(Ordering::Acquire) => {}
            Shape::Buckets(made) => {
                tree::make_directories(&self.directory, parent(name))?;
                made[number % BUCKETS].store(true, Ordering::Release);
            }
        }
        OpenFile::create(&join(&self.directory, name))
    }
}

impl Stage for LocalStage {
    fn concurrency(&self) -> usize {
        self.writers
    }

    fn is_distant(&self) -> bool {
        self.is_distant
    }

    fn create(self: Arc<Self>, number: usize, path: &str) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(LocalFile {
            name: self.staged_name(number, path),
            stage: self,
            number,
            length: None,
            kept_open: None,
        }))
    }

    fn publish_at_once(&self, files: &[SealedFile]) -> io::Result<bool> {
        // The rename would also publish any file that was begun and then left out.
        let is_exact = files.len() == self.files_begun.load(Ordering::Relaxed);
        if !matches!(self.shape, Shape::Final) || !is_exact || files.is_empty() {
            return Ok(false);
        }
        if self.backend.sync {
            // Each file has synced its own directory; these are the ones above.
            let above = files.iter().flat_map(|file| ancestors(&file.path).skip(2));
            let above = BTreeSet::from_iter(above).into_iter();
            let above: Vec<_> = above.map(|at| join(&self.directory, at)).collect();
            self.backend.sync(&above)?;
        }
        let target = &self.layout.directory;
        let renamed = tree::with_parents(target, || disk::rename_to_new(&self.directory, target));
        match renamed.as_ref().map_err(io::Error::kind) {
            Err(
                ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::CrossesDevices,
            ) => return Ok(false),
            _ => renamed?,
        }
        self.backend.sync(&self.layout.upper_directories()[1..])?;
        Ok(true)
    }

    fn publish(&self, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()> {
        self.place_all(files, if_taken, |file| {
            join(&self.directory, &self.staged_name(file.number, &file.path))
        })
    }

    fn adopt(&self, ticket: &Ticket, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()> {
        self.place_all(files, if_taken, |file| {
            join(&ticket.directory_of(&file.attempt), &bucketed(file.number))
        })
    }
}

fn bucketed(number: usize) -> String {
    format!("{}/{number}", number % BUCKETS)
}

struct LocalFile {
    stage: Arc<LocalStage>,
    number: usize,
    name: String,
    /// `None` until the file exists.
    length: Option<u64>,
    kept_open: Option<(OpenFile, Slot)>,
}

impl LocalFile {
    /// Writes `parts` through the descriptor that was kept, or else through a new one in `slot`.
    fn write(
        &mut self,
        parts: &[Bytes],
        slot: impl FnOnce() -> Slot,
    ) -> io::Result<(OpenFile, Slot)> {
        let (file, slot) = match self.kept_open.take() {
            Some(open) => open,
            None => {
                let slot = slot();
                let file = match self.length {
                    Some(_) => OpenFile::reopen(&join(&self.stage.directory, &self.name))?,
                    None => self.stage.create_file(self.number, &self.name)?,
                };
                (file, slot)
            }
        };
        self.length = Some(file.write_at(self.length.unwrap_or(0), parts)?);
        Ok((file, slot))
    }
}

impl FileWriter for LocalFile {
    fn append(&mut self, parts: &[Bytes]) -> io::Result<()> {
        let stage = Arc::clone(&self.stage);
        let descriptors = &stage.backend.descriptors;
        let mut is_lasting = true;
        let (file, slot) = self.write(parts, || {
            descriptors.lasting().unwrap_or_else(|| {
                is_lasting = false;
                descriptors.brief()
            })
        })?;
        if !is_lasting {
            return file.close();
        }
        self.kept_open = Some((file, slot));
        Ok(())
    }

    fn finish(&mut self, tail: &[Bytes]) -> io::Result<()> {
        let stage = Arc::clone(&self.stage);
        let (file, _slot) = self.write(tail, || stage.backend.descriptors.brief())?;
        if stage.backend.sync {
            file.sync()?;
        }
        file.close()?;
        if stage.backend.sync && matches!(stage.shape, Shape::Final) {
            // Here it overlaps with the writing of other files; in the commit it would not.
            disk::sync_directory(&join(&stage.directory, parent(&self.name)))?;
        }
        Ok(())
    }
}
