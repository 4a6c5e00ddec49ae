//! Making, walking and removing directory trees, a level at a time and each level in parallel.

use std::cmp::Reverse;
use std::fs::DirEntry;
use std::io::{self, ErrorKind};

use super::{LocalBackend, PATH_WORKERS, disk, kind_of};
use crate::store::backend::{Backend, Entry, Kind, PathTest};
use crate::store::layout::{join, name, parent};

/// Other writes prune empty directories, so one can vanish between being made and being filled.
const TRIES: usize = 16;

/// Runs `make`, which creates `path`, adding the directories above it if it misses them.
pub(super) fn with_parents<T>(path: &str, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let is_missing = |error: &io::Error| error.kind() == ErrorKind::NotFound;
    for _ in 1..TRIES {
        match make() {
            Err(error) if is_missing(&error) => {}
            made => return made,
        }
        match make_directories("", parent(path)) {
            Err(error) if !is_missing(&error) => return Err(error),
            _ => {}
        }
    }
    make()
}

/// Makes `directory` below `base`, but never `base` itself.
pub(super) fn make_directories(base: &str, directory: &str) -> io::Result<()> {
    if directory.is_empty() {
        return Ok(());
    }
    let path = join(base, directory);
    match disk::make_directory(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && directory.contains('/') => {
            make_directories(base, parent(directory))?;
            disk::make_directory(&path)
        }
        made => made,
    }
}

fn describe(entry: &DirEntry) -> io::Result<Option<Entry>> {
    let Some(file_type) = disk::if_present(entry.file_type())? else {
        return Ok(None);
    };
    let (path, kind) = match entry.file_name().into_string() {
        Ok(name) => (name, kind_of(file_type)),
        // No write of ours made such a name, and none can remove it.
        Err(name) => (name.to_string_lossy().into_owned(), Kind::Other),
    };
    Ok(Some(Entry { path, kind }))
}

pub(super) fn entries(backend: &LocalBackend, directory: &str) -> io::Result<Vec<Entry>> {
    let _slot = backend.descriptors.brief();
    let entries = disk::read_directory(directory, |entries| {
        let described = entries.map(|entry| describe(&entry?));
        described.filter_map(Result::transpose).collect()
    })?;
    Ok(entries.unwrap_or_default())
}

pub(super) fn walk(backend: &LocalBackend, base: &str, enter: PathTest) -> io::Result<Vec<Entry>> {
    let (mut found, mut level) = (Vec::new(), vec![String::new()]);
    while !level.is_empty() {
        let listings = backend.file_workers().map(&level, |directory| {
            let mut entries = entries(backend, &join(base, directory))?;
            for entry in &mut entries {
                entry.path = join(directory, &entry.path);
            }
            Ok(entries)
        })?;
        level.clear();
        for entry in listings.into_iter().flatten() {
            if entry.kind == Kind::Directory && enter(&entry.path) {
                level.push(entry.path.clone());
            }
            found.push(entry);
        }
    }
    Ok(found)
}

/// Searches depth first, and reads no directory further than it has to.
pub(super) fn find(
    base: &str,
    directory: &str,
    enter: PathTest,
    wanted: PathTest,
) -> io::Result<Option<(String, u64)>> {
    let found = disk::read_directory(&join(base, directory), |entries| {
        for entry in entries {
            let Some(Entry { path, kind }) = describe(&entry?)? else {
                continue;
            };
            let path = join(directory, &path);
            let found = match kind {
                Kind::Directory if enter(&path) => find(base, &path, enter, wanted)?,
                Kind::File if wanted(&path) => disk::status(&join(base, &path))?
                    .filter(|status| status.len() > 0)
                    .map(|status| (path, status.len())),
                _ => None,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    })?;
    Ok(found.flatten())
}

/// Removes `base` and everything in it, if it is a real directory.
pub(super) fn remove(backend: &LocalBackend, base: &str) -> io::Result<()> {
    if !disk::status(base)?.is_some_and(|status| status.is_dir()) {
        return Ok(());
    }
    let (mut files, mut directories) = (Vec::new(), vec![base.to_owned()]);
    for Entry { path, kind } in walk(backend, base, &|_| true)? {
        match kind {
            Kind::Directory => directories.push(join(base, &path)),
            _ => files.push(join(base, &path)),
        }
    }
    // Neighbours in this order lie in different directories, and so do not wait for each other.
    files.sort_unstable_by(|one, other| {
        (name(one).len(), name(one)).cmp(&(name(other).len(), name(other)))
    });
    backend.remove(&files)?;
    remove_directories(&directories)
}

/// Tries every directory, deepest first, and returns the first error.
pub(super) fn remove_directories(directories: &[String]) -> io::Result<()> {
    let depth = |path: &str| path.matches('/').count();
    let mut directories: Vec<_> = directories.iter().map(|at| (depth(at), at)).collect();
    directories.sort_by_key(|(depth, _)| Reverse(*depth));
    let mut results = Vec::new();
    for level in directories.chunk_by(|one, other| one.0 == other.0) {
        results.extend(PATH_WORKERS.map(level, |(_, at)| Ok(disk::remove_directory(at)))?);
    }
    results.into_iter().collect()
}
