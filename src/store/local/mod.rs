//! The back end for local and network file systems.

mod descriptors;
mod disk;
mod stage;
mod tree;

use std::fs::FileType;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use bytes::Bytes;

use self::descriptors::Descriptors;
use self::disk::{OpenFile, if_present};
pub(super) use self::stage::LocalStage;
use super::backend::{Backend, Claim, Entry, Kind, OwnerContents, PathTest, Status};
use super::layout::{Layout, ancestors, below, join, new_draft_name, parent};
use super::liveness::BOOT_ID;
use super::workers::Workers;
use super::{Target, invalid_input};

/// For calls that take no descriptor.
const PATH_WORKERS: Workers = Workers::UpTo(512);

#[derive(Clone)]
pub(super) struct LocalBackend {
    sync: bool,
    descriptors: Descriptors,
}

impl LocalBackend {
    pub fn new(sync: bool, max_open_files: Option<usize>) -> Self {
        let descriptors = Descriptors::new(max_open_files);
        Self { sync, descriptors }
    }

    /// Resolves links, so that every spelling of a target has the same staging areas.
    pub fn locate(&self, target: &Target) -> io::Result<Layout> {
        let mut layout = Layout::as_spelled(target);
        let spelled = std::mem::take(&mut layout.directory);
        for existing in ancestors(&spelled) {
            if let Some(real) = if_present(disk::resolve(existing))? {
                layout.directory = join(&real, below(existing, &spelled));
                break;
            }
            layout.new_levels += 1;
        }
        Ok(layout)
    }

    /// Checks that files can be put at the target. Returns the back end for doing so, and the
    /// staging areas from which they can be moved there.
    pub fn prepare_write(mut self, layout: &Layout) -> io::Result<(Self, Vec<String>)> {
        let mut levels = ancestors(&layout.directory);
        let first_new = levels.by_ref().take(layout.new_levels).last();
        let existing = levels.next().unwrap_or("");
        let obstacle = |path, problem| {
            let (target, path) = (self.show(&layout.target()), self.show(path));
            Err(invalid_input(format!(
                "cannot write {target}: {path} {problem}"
            )))
        };
        if !disk::status(existing)?.is_some_and(|status| status.is_dir()) {
            return obstacle(existing, "is not a directory");
        }
        if let Some(path) = first_new
            && disk::status(path)?.is_some_and(|status| status.is_symlink())
        {
            return obstacle(path, "is a link to nothing");
        }
        disk::check_writable(existing)?;
        let mount = disk::mount_of(existing)?;
        let mut areas = Vec::new();
        for area in layout.areas() {
            let is_above_existing = parent(&area).len() < existing.len();
            if !is_above_existing || disk::mount_of(parent(&area))? == mount {
                areas.push(area);
            }
        }
        self.sync &= !disk::is_in_memory(existing);
        descriptors::grow_table_ahead();
        Ok((self, areas))
    }

    /// For calls that take a descriptor.
    fn file_workers(&self) -> Workers {
        Workers::UpTo(self.descriptors.most_brief())
    }

    /// Gives a file a name that must be new. The old name may remain.
    fn place(&self, from: &str, to: &str) -> io::Result<()> {
        // Linux runs renames between directories one at a time, but links in parallel.
        let Err(error) = disk::link(from, to) else {
            return Ok(());
        };
        match error.kind() {
            ErrorKind::Unsupported => disk::rename_to_new(from, to),
            // NFS says so when it repeats a request whose reply was lost.
            ErrorKind::AlreadyExists if is_same_file(from, to)? => Ok(()),
            // A key directory can be a link, a mount point or under a quota of its own.
            ErrorKind::CrossesDevices => {
                let _slot = self.descriptors.brief();
                disk::copy_to_new(from, to, self.sync)
            }
            _ => Err(error),
        }
    }
}

impl Backend for LocalBackend {
    fn show(&self, path: &str) -> String {
        format!("/{path}")
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let entries = tree::entries(self, directory)?;
        Ok(entries.into_iter().map(|entry| entry.path).collect())
    }

    fn walk(&self, directory: &str, enter: PathTest) -> io::Result<Vec<Entry>> {
        tree::walk(self, directory, enter)
    }

    fn find(
        &self,
        directory: &str,
        enter: PathTest,
        wanted: PathTest,
    ) -> io::Result<Option<(String, u64)>> {
        let _slot = self.descriptors.brief();
        tree::find(directory, "", enter, wanted)
    }

    fn status(&self, path: &str) -> io::Result<Option<Status>> {
        let Some(status) = disk::status(path)? else {
            return Ok(None);
        };
        Ok(Some(Status {
            kind: kind_of(status.file_type()),
            size: status.len(),
            modified: status.modified()?,
        }))
    }

    fn read(&self, path: &str) -> io::Result<Option<(Bytes, SystemTime)>> {
        let _slot = self.descriptors.brief();
        match disk::read(path)? {
            Some((contents, status)) => Ok(Some((contents.into(), status.modified()?))),
            None => Ok(None),
        }
    }

    fn create(&self, path: &str, contents: Bytes) -> io::Result<bool> {
        let draft = format!("{path}.{}.tmp", uuid::Uuid::new_v4().simple());
        let write_draft = || {
            let _slot = self.descriptors.brief();
            let file = OpenFile::create(&draft)?;
            file.write_at(0, &[contents])?;
            if self.sync {
                file.sync()?;
            }
            file.close()
        };
        // The draft goes when its attempt is cleared.
        write_draft()?;
        match self.place(&draft, path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            placed => placed.map(|()| true),
        }
    }

    fn remove(&self, paths: &[String]) -> io::Result<()> {
        // One file that cannot go is no reason to keep the others.
        let results = PATH_WORKERS.map(paths, |path| Ok(disk::remove_file(path)))?;
        results.into_iter().collect()
    }

    fn claim(&self, path: &str, contents: OwnerContents) -> io::Result<Box<dyn Claim>> {
        // An owner file without its witness would pass for live, so it gets its name last. Another
        // write may sweep the draft away meanwhile, which counts as a missing directory.
        tree::with_parents(path, || {
            let draft = join(parent(path), &new_draft_name());
            let owner = LockedFile(OpenFile::create(&draft)?);
            let complete = || {
                let witness = owner.0.lock().ok().and_then(|()| lock_domain(&draft));
                owner.0.write_at(0, &[contents(witness)?.into()])?;
                disk::rename(&draft, path)
            };
            complete().inspect_err(|_| drop(disk::remove_file(&draft)))?;
            Ok(Box::new(owner) as Box<dyn Claim>)
        })
    }

    fn is_claimed(&self, path: &str, witness: &str) -> Option<bool> {
        let _slot = self.descriptors.brief();
        (lock_domain(path)? == witness).then(|| disk::is_locked(path).ok())?
    }

    fn links_among(&self, directories: &[String]) -> io::Result<Vec<String>> {
        let links = PATH_WORKERS.map(directories, |directory| {
            let link = disk::status(directory)?.filter(|status| status.is_symlink());
            Ok(link.map(|_| directory.clone()))
        })?;
        Ok(links.into_iter().flatten().collect())
    }

    fn remove_staged(&self, directory: &str) -> io::Result<()> {
        // Moved aside first, so that a stalled owner cannot publish what is left of it.
        let trash = format!("{directory}.trash");
        if_present(disk::rename(directory, &trash))?;
        tree::remove(self, &trash)
    }

    fn prune(&self, directories: &[String]) {
        // Those that are not empty refuse, which is the test.
        let _ = tree::remove_directories(directories);
    }

    fn sync(&self, directories: &[String]) -> io::Result<()> {
        if !self.sync {
            return Ok(());
        }
        self.file_workers().for_each(directories, |directory| {
            let _slot = self.descriptors.brief();
            disk::sync_directory(directory)
        })
    }
}

struct LockedFile(OpenFile);

impl Claim for LockedFile {
    fn renew(&self) -> io::Result<()> {
        self.0.touch()
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

/// Equal for all who are sure to see each other's locks on `path`: one kernel, one device.
fn lock_domain(path: &str) -> Option<String> {
    let device = disk::status(path).ok()??.dev();
    Some(format!("lock {} {device}", BOOT_ID.as_ref()?))
}

fn is_same_file(one: &str, other: &str) -> io::Result<bool> {
    let identity = |path| disk::status(path).map(|found| found.map(|it| (it.dev(), it.ino())));
    let one = identity(one)?;
    Ok(one.is_some() && one == identity(other)?)
}

fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        _ if file_type.is_file() => Kind::File,
        _ if file_type.is_dir() => Kind::Directory,
        _ if file_type.is_symlink() => Kind::Link,
        _ => Kind::Other,
    }
}
