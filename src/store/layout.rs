//! Where things lie around a target, and what they are called.

use std::collections::BTreeSet;
use std::iter::successors;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Target;

/// The longest file name that common file systems take, in bytes.
const NAME_MAX: usize = 255;
const STAGING: &str = ".staging";
const DRAFT: &str = "draft-";
const ATTEMPT_DIGITS: usize = 28;

#[derive(Clone)]
pub(super) struct Layout {
    /// The directory that receives files.
    pub directory: String,
    /// The name in `directory` of a target that is one file.
    pub file_name: Option<String>,
    /// How many of the last levels of `directory` did not exist.
    pub new_levels: usize,
}

impl Layout {
    /// The layout that the target's path gives without a look at the store.
    pub fn as_spelled(target: &Target) -> Self {
        let path = target.path.as_ref();
        let (directory, file_name) = match target.single_file {
            true => (parent(path), Some(name(path).to_owned())),
            false => (path, None),
        };
        Self {
            directory: directory.to_owned(),
            file_name,
            new_levels: 0,
        }
    }

    pub fn target(&self) -> String {
        self.place("")
    }

    /// The full path of a file, from its path below the target.
    pub fn place(&self, path: &str) -> String {
        join(&self.directory, self.file_name.as_deref().unwrap_or(path))
    }

    /// The table that the target belongs to: its directory less any `key=value` levels.
    pub fn root(&self) -> &str {
        ancestors(&self.directory)
            .find(|directory| !is_key_directory(name(directory)))
            .unwrap_or("")
    }

    /// The directories in which writes to this target keep their state, best first.
    pub fn areas(&self) -> Vec<String> {
        let root = self.root();
        let mut areas = match &self.file_name {
            Some(_) if root == self.directory => Vec::from_iter(hidden_sibling(&self.target())),
            _ => Vec::from_iter(hidden_sibling(root)),
        };
        areas.extend([join(root, STAGING), join(&self.directory, STAGING)]);
        areas.dedup();
        areas
    }

    /// The levels of `directory` that did not exist, deepest first.
    pub fn new_directories(&self) -> Vec<String> {
        let levels = ancestors(&self.directory).take(self.new_levels);
        levels.map(str::to_owned).collect()
    }

    /// Every directory between the target and one of `paths`, both left out.
    pub fn key_directories<'a>(&self, paths: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        let above = paths.into_iter().flat_map(|path| ancestors(parent(path)));
        let distinct: BTreeSet<_> = above.filter(|directory| !directory.is_empty()).collect();
        let full = |directory| join(&self.directory, directory);
        distinct.into_iter().map(full).collect()
    }

    /// The target's directory, and those above it that gain an entry when it is made.
    pub fn upper_directories(&self) -> Vec<String> {
        let levels = ancestors(&self.directory).take(self.new_levels + 1);
        levels.map(str::to_owned).collect()
    }
}

fn hidden_sibling(path: &str) -> Option<String> {
    let hidden = format!(".{}{STAGING}", name(path));
    (!path.is_empty() && hidden.len() <= NAME_MAX).then(|| join(parent(path), &hidden))
}

pub(super) fn is_area(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(STAGING)
}

pub(super) fn is_key_directory(name: &str) -> bool {
    name.find('=').is_some_and(|at| at > 0) && !is_area(name)
}

/// A name that no other attempt has, and that sorts by starting time.
pub(super) fn new_attempt_name() -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    let millis = now.unwrap_or_default().as_millis();
    format!("{millis:012x}{:016x}", high ^ low)
}

/// The attempt that an entry of a staging area belongs to.
pub(super) fn attempt_of(entry: &str) -> Option<&str> {
    entry
        .split(['.', '/'])
        .next()
        .filter(|stem| is_attempt_name(stem))
}

/// A name for an owner file that is still being made. It belongs to no attempt.
pub(super) fn new_draft_name() -> String {
    format!("{DRAFT}{}", uuid::Uuid::new_v4().simple())
}

pub(super) fn is_draft(entry: &str) -> bool {
    entry.starts_with(DRAFT)
}

pub(super) fn is_attempt_name(text: &str) -> bool {
    text.len() == ATTEMPT_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The id comes last because readers skip names that start with `_`, as an id may.
pub(super) fn data_file_name(attempt: &str, index: u32, write_id: Option<&str>) -> String {
    match write_id {
        Some(id) => format!("part-{attempt}-{index:010}.{id}.parquet"),
        None => format!("part-{attempt}-{index:010}.parquet"),
    }
}

pub(super) fn write_id_of(path: &str) -> Option<&str> {
    let stem = name(path).strip_circumfix("part-", ".parquet")?;
    let (attempt, rest) = stem.split_once('-')?;
    let (_index, id) = rest.split_once('.')?;
    is_attempt_name(attempt).then_some(id)
}

/// Whether `path` stays below the directory it is joined to, in names that can be stored.
pub(super) fn is_plain(path: &str) -> bool {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= NAME_MAX;
    path.is_empty() || path.split('/').all(is_name)
}

pub(super) fn join(directory: &str, path: &str) -> String {
    match directory.is_empty() || path.is_empty() {
        true => format!("{directory}{path}"),
        false => format!("{directory}/{path}"),
    }
}

/// The part of `path` below `directory`, which is one of its ancestors.
pub(super) fn below<'a>(directory: &str, path: &'a str) -> &'a str {
    path.trim_prefix(directory).trim_start_matches('/')
}

pub(super) fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub(super) fn name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// `path`, then each directory above it; the last is empty.
pub(super) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    successors(Some(path), |path| (!path.is_empty()).then(|| parent(path)))
}
