//! The files already at a target: which are the dataset's own, and which a write replaces.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::{self, ErrorKind};

use object_store::path::Path;
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;

use super::backend::{self, Backend, Entry, Kind};
use super::layout::{Layout, is_area, is_key_directory, join, name, parent, write_id_of};
use super::{Settings, Target, WriteMode, invalid_input};

/// A data file of an existing dataset.
#[derive(Clone, Debug)]
pub struct ExistingFile {
    pub path: Path,
    pub size: u64,
    /// The keys of the directories between the target and the file, unescaped.
    pub key_names: Vec<String>,
}

/// Some data file of the dataset at `target`, whatever its keys. The search ends at the first.
pub fn sample_file(target: &Target, runtime: &Handle) -> io::Result<Option<ExistingFile>> {
    if target.single_file {
        return Ok(None);
    }
    let (backend, layout) = backend::open(target, runtime)?;
    let enter = |directory: &str| levels(directory).all(is_key_directory);
    let is_data = |path: &str| {
        let is_hidden = name(path).starts_with(['.', '_']);
        path.ends_with(".parquet") && !is_hidden && enter(parent(path))
    };
    let Some((path, size)) = backend.find(&layout.directory, &enter, &is_data)? else {
        return Ok(None);
    };
    let key_names = levels(parent(&path)).map(|level| key_of(level).into_owned());
    Ok(Some(ExistingFile {
        path: Path::parse(join(target.path.as_ref(), &path)).map_err(io::Error::other)?,
        size,
        key_names: key_names.collect(),
    }))
}

/// Applies a write's mode and id to the files at its target.
pub(super) struct Dataset<'a> {
    pub backend: &'a dyn Backend,
    pub layout: &'a Layout,
    pub key_names: &'a [String],
    pub settings: &'a Settings,
}

impl Dataset<'_> {
    /// Refuses what the mode refuses, and returns the files that an overwrite may replace.
    pub fn check_at_begin(&self) -> io::Result<Vec<String>> {
        let mode = self.settings.write_mode;
        if self.layout.file_name.is_some() {
            let target = self.layout.target();
            return match self.backend.status(&target) {
                Ok(Some(status)) if status.kind == Kind::Directory => Err(invalid_input(format!(
                    "cannot write the file {}: it is a directory",
                    self.backend.show(&target)
                ))),
                // Replacing a file needs no right to read it.
                _ if mode != WriteMode::ErrorIfExists => Ok(Vec::new()),
                status => status?.map_or(Ok(Vec::new()), |_| Err(self.already_exists(""))),
            };
        }
        match self.overwrites() || self.depends_on_latest_files() {
            true => self.own_files(self.overwrites()),
            false => Ok(Vec::new()),
        }
    }

    /// The files to remove once `added` are published, given those `listed` at the beginning.
    pub fn replaced_files(&self, listed: &[String], added: &[String]) -> io::Result<Vec<String>> {
        let mut replaced = match self.settings.write_mode {
            WriteMode::Overwrite => listed.to_vec(),
            WriteMode::OverwritePartitions => {
                let written: HashSet<_> = added.iter().map(|path| partition_of(path)).collect();
                let is_written = |path: &&String| written.contains(&partition_of(path));
                listed.iter().filter(is_written).cloned().collect()
            }
            WriteMode::Append | WriteMode::ErrorIfExists => Vec::new(),
        };
        if self.depends_on_latest_files() {
            let latest = self.own_files(false)?.into_iter();
            replaced.extend(latest.filter(|path| self.is_from_earlier_run(path)));
            replaced.sort_unstable();
            replaced.dedup();
        }
        Ok(replaced)
    }

    fn overwrites(&self) -> bool {
        let mode = self.settings.write_mode;
        matches!(mode, WriteMode::Overwrite | WriteMode::OverwritePartitions)
    }

    /// Another write, or another run of this one, may commit while this one is under way.
    fn depends_on_latest_files(&self) -> bool {
        self.settings.write_id.is_some() || self.settings.write_mode == WriteMode::ErrorIfExists
    }

    fn is_from_earlier_run(&self, path: &str) -> bool {
        let write_id = self.settings.write_id.as_deref();
        write_id.is_some() && write_id_of(path) == write_id
    }

    fn own_files(&self, refuse_others: bool) -> io::Result<Vec<String>> {
        let must_be_new = self.settings.write_mode == WriteMode::ErrorIfExists;
        let enter = |directory: &str| self.key_depth(directory).is_some();
        let mut own = Vec::new();
        for entry in self.backend.walk(&self.layout.directory, &enter)? {
            let Entry { path, kind } = entry;
            let is_own = kind == Kind::File
                && path.ends_with(".parquet")
                && self.key_depth(parent(&path)) == Some(self.key_names.len());
            let is_harmless = levels(&path).any(is_area)
                || kind == Kind::Directory && enter(&path)
                || kind == Kind::File && (name(&path) == "_SUCCESS" || path.ends_with(".crc"));
            if is_own && (!must_be_new || self.is_from_earlier_run(&path)) {
                own.push(path);
            } else if is_harmless {
                continue;
            } else if must_be_new {
                return Err(self.already_exists(&path));
            } else if kind == Kind::Link && (refuse_others || enter(&path)) {
                return Err(self.cannot_replace(&path, "is a symbolic link"));
            } else if refuse_others {
                let keys = self.key_names.iter().map(|key| format!("{key}=*/"));
                let reason = format!("is not one of its {}*.parquet", String::from_iter(keys));
                return Err(self.cannot_replace(&path, &reason));
            }
        }
        Ok(own)
    }

    /// How many levels `directory` has, if each is under this write's key for that level.
    fn key_depth(&self, directory: &str) -> Option<usize> {
        let mut keys = self.key_names.iter();
        levels(directory).try_fold(0, |depth, level| {
            let level = unescape(level);
            let value = level.strip_prefix(keys.next()?.as_str())?;
            value.starts_with('=').then_some(depth + 1)
        })
    }

    fn already_exists(&self, path: &str) -> io::Error {
        let path = self.backend.show(&self.layout.place(path));
        let message = format!("{path} already exists, and the write mode is error_if_exists");
        io::Error::new(ErrorKind::AlreadyExists, message)
    }

    fn cannot_replace(&self, path: &str, reason: &str) -> io::Error {
        invalid_input(format!(
            "refusing to replace files in the dataset {}: {path} {reason}; \
             move it away or write to another place",
            self.backend.show(&self.layout.directory)
        ))
    }
}

fn levels(directory: &str) -> impl Iterator<Item = &str> {
    directory.split_terminator('/')
}

/// Writers differ in what they escape, so partitions are compared unescaped.
fn partition_of(path: &str) -> Vec<Cow<'_, [u8]>> {
    let unescaped = |level| percent_decode_str(level).into();
    levels(parent(path)).map(unescaped).collect()
}

fn key_of(level: &str) -> Cow<'_, str> {
    unescape(level.split_once('=').map_or(level, |(key, _)| key))
}

fn unescape(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}
