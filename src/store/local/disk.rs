//! The system calls of the local back end. Each goes through [`call`], which names the path in
//! its error and lets tests fail it.

use std::fs::{self, File, Metadata, ReadDir};
use std::io::{self, ErrorKind, IoSlice, Read};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fs::{
    Access, AtFlags, CWD, Mode, OFlags, RenameFlags, StatxFlags, Timespec, Timestamps, UTIME_NOW,
};
use rustix::io::Errno;

use crate::store::explain;

fn call<T>(action: &str, path: &str, run: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = absolute(path);
    #[cfg(test)]
    let run = |path: &Path| crate::store::tests::faults::intercept(action, path, run);
    let result = run(&path);
    result.map_err(|error| explain(error, format_args!("cannot {action} {}", path.display())))
}

fn absolute(path: &str) -> PathBuf {
    format!("/{path}").into()
}

/// Turns "there is no such thing" into `None`.
pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound, StaleNetworkFileHandle};
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            NotFound | NotADirectory | InvalidFilename | StaleNetworkFileHandle => Ok(None),
            _ => Err(error),
        },
    }
}

/// The path with every link resolved.
pub(super) fn resolve(path: &str) -> io::Result<String> {
    call("resolve", path, |path| {
        match fs::canonicalize(path)?.to_str() {
            Some(real) => Ok(real.trim_start_matches('/').to_owned()),
            None => Err(io::Error::other("it leads to a name that is not UTF-8")),
        }
    })
}

/// Does not follow a link.
pub(super) fn status(path: &str) -> io::Result<Option<Metadata>> {
    if_present(call("examine", path, |path| fs::symlink_metadata(path)))
}

pub(super) fn check_writable(directory: &str) -> io::Result<()> {
    call("write in", directory, |path| {
        let (rights, as_whom) = (Access::WRITE_OK, AtFlags::EACCESS);
        match rustix::fs::accessat(CWD, path, rights, as_whom) {
            Err(errno @ (Errno::ACCESS | Errno::ROFS)) => Err(errno.into()),
            // Sandboxes refuse the question itself; the write will give the answer.
            _ => Ok(()),
        }
    })
}

/// Files can be linked and renamed only between places for which this is equal.
pub(super) fn mount_of(path: &str) -> io::Result<(u64, u64)> {
    call("examine", path, |path| {
        // Two bind mounts of one file system share a device number.
        let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID);
        let mount = status.map_or(0, |status| status.stx_mnt_id);
        Ok((fs::metadata(path)?.dev(), mount))
    })
}

/// Whether the file system has no stable storage to sync to.
pub(super) fn is_in_memory(path: &str) -> bool {
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    let kind = call("identify the file system of", path, |path| {
        Ok(rustix::fs::statfs(path)?.f_type)
    });
    kind.is_ok_and(|kind| kind as u32 == TMPFS_MAGIC)
}

/// Hands the open directory to `read`, unless it is missing.
pub(super) fn read_directory<T>(
    directory: &str,
    read: impl FnOnce(ReadDir) -> io::Result<T>,
) -> io::Result<Option<T>> {
    if_present(call("list", directory, |path| read(fs::read_dir(path)?)))
}

/// Succeeds if the name is taken already.
pub(super) fn make_directory(directory: &str) -> io::Result<()> {
    call(
        "make the directory",
        directory,
        |path| match fs::create_dir(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made,
        },
    )
}

pub(super) fn remove_directory(directory: &str) -> io::Result<()> {
    let removed = call("remove the directory", directory, |at| fs::remove_dir(at));
    if_present(removed).map(drop)
}

pub(super) fn sync_directory(directory: &str) -> io::Result<()> {
    let synced = call("sync the directory", directory, |path| {
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match File::open(path).and_then(|directory| directory.sync_all()) {
            // Some file systems cannot sync a directory, and nobody can without reading it.
            Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
                Ok(())
            }
            synced => synced,
        }
    });
    if_present(synced).map(drop)
}

pub(super) fn remove_file(path: &str) -> io::Result<()> {
    if_present(call("remove", path, |path| fs::remove_file(path))).map(drop)
}

pub(super) fn read(path: &str) -> io::Result<Option<(Vec<u8>, Metadata)>> {
    if_present(call("read", path, |path| {
        let (mut file, mut contents) = (File::open(path)?, Vec::new());
        file.read_to_end(&mut contents)?;
        Ok((contents, file.metadata()?))
    }))
}

/// Fails as `Unsupported` on a file system without hard links.
pub(super) fn link(from: &str, to: &str) -> io::Result<()> {
    call("link", to, |to| {
        match rustix::fs::link(absolute(from), to) {
            Err(Errno::PERM | Errno::OPNOTSUPP | Errno::NOSYS) => {
                Err(ErrorKind::Unsupported.into())
            }
            linked => Ok(linked?),
        }
    })
}

pub(super) fn rename(from: &str, to: &str) -> io::Result<()> {
    call("rename to", to, |to| fs::rename(absolute(from), to))
}

/// Fails as `AlreadyExists` instead of replacing anything.
pub(super) fn rename_to_new(from: &str, to: &str) -> io::Result<()> {
    call("rename to", to, |to| {
        let from = absolute(from);
        match rustix::fs::renameat_with(CWD, &from, CWD, to, RenameFlags::NOREPLACE) {
            // NFS and many FUSE file systems lack the flag.
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => match to.symlink_metadata() {
                Ok(_) => Err(Errno::EXIST.into()),
                Err(_) => fs::rename(from, to),
            },
            renamed => Ok(renamed?),
        }
    })
}

/// Copies to another file system. The copy has no name until it is whole.
pub(super) fn copy_to_new(from: &str, to: &str, sync: bool) -> io::Result<()> {
    call("copy across file systems to", to, |to| {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let directory = to.parent().unwrap_or(to);
        let mut copy = File::from(rustix::fs::open(directory, flags, Mode::from(0o666))?);
        io::copy(&mut File::open(absolute(from))?, &mut copy)?;
        if sync {
            copy.sync_data()?;
        }
        let unnamed = format!("/proc/self/fd/{}", copy.as_raw_fd());
        let follow = AtFlags::SYMLINK_FOLLOW;
        Ok(rustix::fs::linkat(CWD, unnamed, CWD, to, follow)?)
    })
}

/// Whether someone holds the lock on a file.
pub(super) fn is_locked(path: &str) -> io::Result<bool> {
    // A shared lock, so that two who ask at once do not take each other for the holder.
    call("test the lock on", path, |path| {
        match File::open(path)?.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(fs::TryLockError::WouldBlock) => Ok(true),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    })
}

/// A file open for writing.
pub(super) struct OpenFile {
    file: File,
    path: String,
}

impl OpenFile {
    pub fn create(path: &str) -> io::Result<Self> {
        let file = call("create", path, |path| File::create_new(path))?;
        let path = path.to_owned();
        Ok(Self { file, path })
    }

    pub fn reopen(path: &str) -> io::Result<Self> {
        let file = call("open", path, |path| File::options().write(true).open(path))?;
        let path = path.to_owned();
        Ok(Self { file, path })
    }

    /// Returns the offset after the last byte.
    pub fn write_at(&self, mut offset: u64, parts: &[Bytes]) -> io::Result<u64> {
        let filled = parts.iter().filter(|part| !part.is_empty());
        let mut slices: Vec<_> = filled.map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = call("write", &self.path, |_| {
                match rustix::io::retry_on_intr(|| rustix::io::pwritev(&self.file, rest, offset))? {
                    0 => Err(ErrorKind::WriteZero.into()),
                    written => Ok(written),
                }
            })?;
            IoSlice::advance_slices(&mut rest, written);
            offset += written as u64;
        }
        Ok(offset)
    }

    pub fn sync(&self) -> io::Result<()> {
        call("sync", &self.path, |_| self.file.sync_data())
    }

    pub fn lock(&self) -> io::Result<()> {
        call("lock", &self.path, |_| Ok(self.file.try_lock()?))
    }

    /// Closing is not enough while a forked child still shares the descriptor.
    pub fn unlock(&self) {
        let _ = self.file.unlock();
    }

    /// Sets the file's time from the file system's own clock.
    pub fn touch(&self) -> io::Result<()> {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        let times = Timestamps {
            last_access: now,
            last_modification: now,
        };
        call("touch", &self.path, |_| {
            Ok(rustix::fs::futimens(&self.file, &times)?)
        })
    }

    /// Network file systems report a full disk or quota only here, and dropping would hide it.
    pub fn close(self) -> io::Result<()> {
        let Self { file, path } = self;
        call("close", &path, |_| {
            // SAFETY: `into_raw_fd` gives up the descriptor, so it is open and closed only here.
            match unsafe { libc::close(file.into_raw_fd()) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
    }
}
