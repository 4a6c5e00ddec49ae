//! What the commit protocol needs from a place that keeps files.
//!
//! A path is a `/`-separated string from the root of the file system or bucket, with no slash at
//! either end. Methods that have a default concern directories, which object stores lack.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use tokio::runtime::Handle;

use super::layout::Layout;
use super::local::LocalBackend;
use super::object::ObjectBackend;
use super::{SealedFile, Target, Ticket};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    Directory,
    Link,
    Other,
}

pub(super) struct Entry {
    /// Relative to the directory that was walked.
    pub path: String,
    pub kind: Kind,
}

pub(super) struct Status {
    pub kind: Kind,
    pub size: u64,
    pub modified: SystemTime,
}

pub(super) type PathTest<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Makes the contents of an owner file from the back end's witness, if it has one.
pub(super) type OwnerContents<'a> = &'a dyn Fn(Option<String>) -> io::Result<Vec<u8>>;

/// Shows that the owner of a file still runs. Dropping it withdraws the witness.
pub(super) trait Claim: Send {
    /// Sets the file's time to now.
    fn renew(&self) -> io::Result<()>;
}

pub(super) trait Backend: Send + Sync {
    /// The path as messages spell it.
    fn show(&self, path: &str) -> String;

    /// The names in a directory; none if it is missing.
    fn list(&self, directory: &str) -> io::Result<Vec<String>>;

    /// Everything below `directory`, following no link. A subdirectory that `enter` refuses is
    /// reported itself or through its files.
    fn walk(&self, directory: &str, enter: PathTest) -> io::Result<Vec<Entry>>;

    /// The relative path and size of the first non-empty file that `wanted` accepts.
    fn find(
        &self,
        directory: &str,
        enter: PathTest,
        wanted: PathTest,
    ) -> io::Result<Option<(String, u64)>>;

    /// Does not follow a link.
    fn status(&self, path: &str) -> io::Result<Option<Status>>;

    /// The contents of a file and when it was last modified.
    fn read(&self, path: &str) -> io::Result<Option<(Bytes, SystemTime)>>;

    /// Makes a whole file appear at once. Returns false, and changes nothing, if it exists.
    fn create(&self, path: &str, contents: Bytes) -> io::Result<bool>;

    /// Removes files. A missing one is no error.
    fn remove(&self, paths: &[String]) -> io::Result<()>;

    /// Creates an owner file, and any directories above it.
    fn claim(&self, path: &str, contents: OwnerContents) -> io::Result<Box<dyn Claim>>;

    /// Whether the claim on `path` is still held, if its witness lets this process tell.
    fn is_claimed(&self, path: &str, witness: &str) -> Option<bool>;

    /// Those of `directories` that are links.
    fn links_among(&self, _directories: &[String]) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Removes the directory in which an attempt staged its files.
    fn remove_staged(&self, _directory: &str) -> io::Result<()> {
        Ok(())
    }

    /// Removes those of `directories` that are empty, deepest first.
    fn prune(&self, _directories: &[String]) {}

    /// Puts the entries of `directories` on stable storage, if the write asks for that.
    fn sync(&self, _directories: &[String]) -> io::Result<()> {
        Ok(())
    }
}

/// What publishing does when a file's place is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfTaken {
    Fail,
    Replace,
}

/// The unpublished files of one attempt.
pub(super) trait Stage: Send + Sync {
    fn concurrency(&self) -> usize;

    fn is_distant(&self) -> bool {
        true
    }

    /// Starts file `number`, which will be published at `path` below the target.
    fn create(self: Arc<Self>, number: usize, path: &str) -> io::Result<Box<dyn FileWriter>>;

    /// Publishes `files` in one durable step, or returns false if that cannot be done.
    fn publish_at_once(&self, _files: &[SealedFile]) -> io::Result<bool> {
        Ok(false)
    }

    /// Publishes each file whole. No call is still running when it returns.
    fn publish(&self, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()>;

    /// For a task: makes its files whole in their staging place, where the write finds them.
    fn hand_over(&self, _files: &[SealedFile]) -> io::Result<()> {
        Ok(())
    }

    /// As `publish`, for files that tasks have handed over.
    fn adopt(&self, ticket: &Ticket, files: &[SealedFile], if_taken: IfTaken) -> io::Result<()>;

    /// Lets go of whatever was not published.
    fn discard(&self) {}
}

pub(super) trait FileWriter: Send {
    fn append(&mut self, parts: &[Bytes]) -> io::Result<()>;

    fn finish(&mut self, tail: &[Bytes]) -> io::Result<()>;
}

/// The back end and layout of a target, for work outside a write.
pub(super) fn open(target: &Target, runtime: &Handle) -> io::Result<(Box<dyn Backend>, Layout)> {
    if target.local {
        let backend = LocalBackend::new(true, None);
        let layout = backend.locate(target)?;
        Ok((Box::new(backend), layout))
    } else {
        let backend = ObjectBackend::new(target, runtime.clone());
        Ok((Box::new(backend), Layout::as_spelled(target)))
    }
}
