//! Turns input batches into rows with a key id, a weight and a sort key each.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, exec_err};
use datafusion::physical_expr::PhysicalSortExpr;

use futures::stream::BoxStream;

use super::Shared;
use crate::engine::gpu::Resident;
use crate::engine::{Rows, cast_exactly, copy_of, weight_of};
use crate::format::child_fields;

/// A page holds whole rows, and its size must fit in 31 bits with its levels.
const MAX_ROW_SIZE: u32 = 512 << 20;

/// A batch, some of whose columns may be on the device, and only NULLs here.
pub struct Input {
    pub batch: RecordBatch,
    /// Tiny batches that follow it. They are joined to it where many threads work at once.
    pub followers: Vec<RecordBatch>,
    pub resident: Option<Resident>,
    /// Whether the batch's memory may change once it has been fed and staged.
    pub is_lent: bool,
}

pub type InputStream = BoxStream<'static, Result<Input>>;

impl From<RecordBatch> for Input {
    fn from(batch: RecordBatch) -> Self {
        Self {
            batch,
            followers: Vec::new(),
            resident: None,
            is_lent: false,
        }
    }
}

impl Input {
    pub fn of_columns(
        columns: impl IntoIterator<Item = ArrayRef>,
        resident: Option<Resident>,
    ) -> Result<Self> {
        Ok(Self {
            resident,
            ..batch_of(columns)?.into()
        })
    }
}

/// The sink finds columns by their place, so they need no names.
pub fn batch_of(columns: impl IntoIterator<Item = ArrayRef>) -> Result<RecordBatch> {
    let unnamed = columns.into_iter().map(|column| ("", column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(unnamed)?)
}

impl Shared {
    pub(super) fn take_in(
        &self,
        Input {
            mut batch,
            followers,
            resident,
            is_lent,
        }: Input,
    ) -> Result<Rows> {
        let _timer = self.metrics.keys_time.timer();
        let spec = &self.spec;
        if !followers.is_empty() {
            batch = concat_batches(
                batch.schema_ref(),
                std::iter::once(&batch).chain(&followers),
            )?;
        }
        for (field, column) in spec.schema.fields().iter().zip(batch.columns()) {
            if !field.is_nullable()
                && !column.data_type().is_null()
                && column.logical_null_count() > 0
            {
                return exec_err!(
                    "column '{}' is declared NOT NULL, but has a NULL",
                    field.name()
                );
            }
        }
        let keys: Vec<_> = spec
            .key_columns
            .iter()
            .map(|index| Arc::clone(batch.column(*index)))
            .collect();
        let key_ids = self.keys.assign(&keys, batch.num_rows())?;

        let as_held = |(held, index): (usize, &usize)| match &resident {
            Some(resident) if resident.columns[held].is_some() => {
                Ok(Arc::clone(batch.column(*index)))
            }
            _ => cast_exactly(batch.column(*index), spec.held.field(held).data_type()),
        };
        let mut columns = spec
            .file_columns
            .iter()
            .enumerate()
            .map(as_held)
            .collect::<Result<Vec<_>>>()?;
        if !spec.sort.is_empty() {
            columns.push(sort_keys(&spec.sort, &batch)?);
        }
        let mut rows = Rows {
            is_lent,
            ..Rows::new(columns, !spec.sort.is_empty(), key_ids)
        };
        if let Some(resident) = resident {
            rows = rows.with_resident(resident);
        }
        if let Some(size) = rows
            .weights
            .iter()
            .max()
            .filter(|size| **size > MAX_ROW_SIZE)
        {
            return exec_err!(
                "a row has {} MiB or more, and the limit is {} MiB",
                size >> 20,
                MAX_ROW_SIZE >> 20
            );
        }
        self.metrics.rows_read.add(rows.len());
        Ok(rows)
    }
}

/// arrow's row format, which DataFusion's own merge compares.
fn sort_keys(sort: &[PhysicalSortExpr], batch: &RecordBatch) -> Result<ArrayRef> {
    let values = sort
        .iter()
        .map(|key| key.expr.evaluate(batch)?.into_array(batch.num_rows()))
        .collect::<Result<Vec<_>>>()?;
    let fields = sort
        .iter()
        .zip(&values)
        .map(|(key, values)| SortField::new_with_options(values.data_type().clone(), key.options));
    Ok(Arc::new(
        RowConverter::new(fields.collect())?
            .convert_columns(&values)?
            .try_into_binary()?,
    ))
}

/// Joins tiny batches, whose fixed costs would show, and slices huge ones, to spread their work.
#[derive(Default)]
pub struct Rebatcher {
    small: Vec<RecordBatch>,
    weight: u64,
}

impl Rebatcher {
    pub const MOST_ROWS: usize = 1 << 16;
    const FEW_ROWS: usize = 2048;
    const SMALL_WEIGHT: u64 = 128 << 10;
    const JOINED_WEIGHT: u64 = 1 << 20;

    pub fn push(&mut self, input: Input) -> Result<Vec<Input>> {
        if input.resident.is_some() {
            return Ok(self.flush().into_iter().chain([input]).collect());
        }
        let Input {
            mut batch, is_lent, ..
        } = input;
        let rows = batch.num_rows();
        if rows == 0 {
            return Ok(Vec::new());
        }
        let can_join = rows < Self::FEW_ROWS
            && batch
                .columns()
                .iter()
                .all(|column| can_concatenate(column.data_type()));
        let weight = can_join.then(|| {
            batch
                .columns()
                .iter()
                .map(|column| weight_of(column))
                .sum::<u64>()
        });
        let Some(weight) = weight.filter(|weight| *weight < Self::SMALL_WEIGHT) else {
            let slices = (0..rows).step_by(Self::MOST_ROWS).map(|start| Input {
                is_lent,
                ..batch.slice(start, Self::MOST_ROWS.min(rows - start)).into()
            });
            return Ok(self.flush().into_iter().chain(slices).collect());
        };
        let is_like_the_others = self
            .small
            .first()
            .is_none_or(|first| first.schema_ref().fields() == batch.schema_ref().fields());
        let ready = if is_like_the_others && self.weight < Self::JOINED_WEIGHT {
            Vec::new()
        } else {
            self.flush()
        };
        if is_lent {
            batch = RecordBatch::try_new(
                batch.schema(),
                batch.columns().iter().map(copy_of).collect(),
            )?;
        }
        self.small.push(batch);
        self.weight += weight;
        Ok(ready)
    }

    pub fn flush(&mut self) -> Vec<Input> {
        let mut small = std::mem::take(self).small.into_iter();
        Vec::from_iter(small.next().map(|first| Input {
            followers: small.collect(),
            ..first.into()
        }))
    }
}

/// Narrow dictionary keys can overflow, and views and runs have no weight until they are cast.
fn can_concatenate(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(keys, values) => {
            keys.primitive_width() >= Some(4) && can_concatenate(values)
        }
        DataType::ListView(_) | DataType::LargeListView(_) | DataType::RunEndEncoded(..) => false,
        other => child_fields(other)
            .iter()
            .all(|child| can_concatenate(child.data_type())),
    }
}
