//! Decides where one key's row groups and files end.

use std::sync::Arc;

use datafusion::common::{Result, exec_err};

use super::Shared;
use super::files::{Piece, Sealed, WrittenFile};
use super::keys::Key;
use super::row_group::{OpenGroup, size_to_recode};
use super::sizing::{GROWTH, Limits, SMALLEST_GROUP};
use crate::format::{FileBuilder, RowGroup};
use crate::memory::Charge;
use crate::store::StagedFile;

struct OpenFile {
    builder: FileBuilder,
    group: OpenGroup,
    staged: Option<StagedFile>,
    /// At least the size of the footer so far, and about its size in memory.
    footer_bound: u64,
    charge: Charge,
}

pub struct KeyWriter {
    shared: Arc<Shared>,
    limits: Limits,
    key: Arc<Key>,
    file: Option<Box<OpenFile>>,
    /// In the row groups closed so far.
    stored_size: u64,
    sealed: Vec<Sealed>,
    _charge: Charge,
}

impl KeyWriter {
    pub(super) fn new(shared: &Arc<Shared>, limits: Limits, key: Arc<Key>) -> Self {
        // With the key's entries in the table of keys, and its mailbox.
        let _charge = shared
            .memory
            .charge(2 * size_of::<Self>() + 4 * key.directory.len());
        Self {
            _charge,
            shared: Arc::clone(shared),
            limits,
            key,
            file: None,
            stored_size: 0,
            sealed: Vec::new(),
        }
    }

    pub fn has_open_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn take_sealed(&mut self) -> Vec<Sealed> {
        std::mem::take(&mut self.sealed)
    }

    /// A target that names one file gets it, even with no rows.
    pub fn insist_on_a_file(&mut self) {
        if self.sealed.is_empty() {
            self.file();
        }
    }

    fn file(&mut self) -> &mut OpenFile {
        self.file.get_or_insert_with(|| {
            self.shared.metrics.files.add(1);
            Box::new(OpenFile {
                builder: FileBuilder::default(),
                group: OpenGroup::default(),
                staged: None,
                footer_bound: self.limits.empty_file + 16,
                charge: self.shared.memory.charge(size_of::<OpenFile>()),
            })
        })
    }

    /// `flush` or `finish_file` must follow.
    pub fn push(&mut self, mut piece: Piece) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let _timer = shared.metrics.assemble_time.timer();
        let must_stand_alone = self.make_room(&mut piece)?;

        let has_most_rows = self.file().group.rows + piece.group.rows >= self.limits.group_rows;
        if must_stand_alone || piece.ends_key || has_most_rows {
            return self.close_group(Some(piece.group));
        }
        let (wanted, file) = (self.wanted_group_size(&piece), self.file());
        let closed = file
            .group
            .add(&shared, piece, wanted, &mut file.builder.output)?;
        closed.map_or(Ok(()), |group| self.write_group(group))
    }

    /// Ends the row group or the file if the piece would overfill it. Returns whether the piece
    /// fits only as a row group of its own.
    fn make_room(&mut self, piece: &mut Piece) -> Result<bool> {
        let (limits, shared) = (self.limits, Arc::clone(&self.shared));
        let layout = &shared.spec.layout;
        let (rows, stored) = (piece.group.rows, piece.group.stored_size());
        let group = &self.file().group;
        if group.rows + rows > limits.group_rows || group.stored_size + stored > limits.group_bytes
        {
            self.close_group(None)?;
        }
        let file = self.file();
        let has_most_groups = file.builder.groups() == FileBuilder::MAX_GROUPS;
        if has_most_groups && shared.spec.destination.single_file {
            return exec_err!(
                "a file holds at most {} row groups; make them larger, or write to a directory",
                FileBuilder::MAX_GROUPS
            );
        }
        if has_most_groups || file.builder.rows() + file.group.rows + rows > limits.file_rows {
            self.finish_file()?;
        }

        let file = self.file();
        file.group.adapt(layout, piece)?;
        let size_bound = |file: &OpenFile| {
            file.builder.size()
                + file.footer_bound
                + file.group.size_bound
                + file.group.size_bound_of(layout, piece)
        };
        if size_bound(file) <= limits.file_bytes {
            return Ok(false);
        }
        // Near the end of a file, bounds give way to exact sizes.
        self.close_group(None)?;
        let file = self.file();
        let ends_in_a_runt = file
            .builder
            .last_group_size()
            .is_some_and(|size| size < SMALLEST_GROUP);
        let is_full_enough = ends_in_a_runt && file.builder.size() >= limits.file_bytes / 5 * 4;
        let overflows = || -> Result<bool> {
            let mut trial = file.builder.clone();
            trial.add(piece.group.clone())?;
            trial.finish(layout)?;
            Ok(trial.size() > limits.file_bytes)
        };
        if file.builder.rows() > 0
            && (is_full_enough || file.builder.groups() == FileBuilder::MAX_GROUPS || overflows()?)
        {
            self.finish_file()?;
        }
        Ok(size_bound(self.file()) > limits.file_bytes)
    }

    fn wanted_group_size(&mut self, piece: &Piece) -> u64 {
        let (limits, written, shared) = (self.limits, self.stored_size, Arc::clone(&self.shared));
        let (group, stored) = (&self.file().group, piece.group.stored_size());
        let is_cheap_to_hold = size_to_recode(&piece.group) <= stored / 4
            && shared.pending.has_spare_room(stored as usize);
        let wanted = if group.is_all_streamed(&shared.spec.layout, piece) {
            limits.group_bytes
        } else if is_cheap_to_hold {
            SMALLEST_GROUP.max(written / GROWTH)
        } else {
            SMALLEST_GROUP
        };
        wanted.min(limits.group_bytes)
    }

    fn close_group(&mut self, last: Option<RowGroup>) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let (layout, file) = (&shared.spec.layout, self.file());
        if file.group.rows == 0 && last.is_none() {
            return Ok(());
        }
        let group =
            std::mem::take(&mut file.group).close(layout, last, &mut file.builder.output)?;
        self.write_group(group)
    }

    fn write_group(&mut self, group: RowGroup) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let (layout, file) = (&shared.spec.layout, self.file());
        let (stored, overhead) = (group.stored_size(), group.overhead_bound(layout));
        shared.metrics.row_groups.add(1);
        shared.metrics.rows_written.add(group.rows as usize);
        file.footer_bound += overhead;
        file.charge.grow(overhead as usize);
        file.builder.add(group)?;
        self.stored_size += stored;
        Ok(())
    }

    /// Sends on what is ready, which lets go of the engine's memory. A file is not begun for
    /// the sake of its first four bytes.
    pub fn flush(&mut self) -> Result<()> {
        let Some(file) = self
            .file
            .as_mut()
            .filter(|file| file.builder.output.len() > usize::from(file.staged.is_none()))
        else {
            return Ok(());
        };
        let _timer = self.shared.metrics.write_time.timer();
        let staged = match &mut file.staged {
            Some(staged) => staged,
            none => none.insert(
                self.shared
                    .staging
                    .create(&self.key.directory, self.sealed.len() as u32)?,
            ),
        };
        let output = std::mem::take(&mut file.builder.output);
        staged.append(&output)?;
        self.shared
            .metrics
            .bytes_written
            .add(output.iter().map(|part| part.len()).sum());
        Ok(())
    }

    pub fn finish_file(&mut self) -> Result<()> {
        self.close_group(None)?;
        let Some(mut file) = self.file.take() else {
            return Ok(());
        };
        let Shared {
            spec,
            staging,
            metrics,
            ..
        } = &*self.shared;
        file.builder.finish(&spec.layout)?;
        let _timer = metrics.write_time.timer();
        let staged = file.staged.map_or_else(
            || staging.create(&self.key.directory, self.sealed.len() as u32),
            Ok,
        )?;
        let sealed = staged.finish(&file.builder.output)?;
        metrics
            .bytes_written
            .add(file.builder.output.iter().map(|part| part.len()).sum());

        let mut path = spec.destination.location();
        if !spec.destination.single_file {
            path = format!("{}/{}", path.trim_end_matches('/'), sealed.path);
        }
        let written = WrittenFile {
            path,
            key: self.key.values.clone(),
            rows: file.builder.rows(),
            bytes: sealed.bytes,
        };
        self.sealed.push((sealed, written));
        Ok(())
    }
}
