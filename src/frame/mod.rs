//! Columns that another library lends to a write, on the host or on a device.

mod array;
mod arrow_device;
pub mod dlpack;
mod download;
mod tensor;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};

pub(crate) use array::DeviceArray;
pub use arrow_device::ArrowDeviceArray;
pub use tensor::{Place, RawTensor};

use crate::cuda::{Fence, wait_for_all};

/// Keeps lent memory alive until it is dropped, which may happen on any thread.
pub type Owner = Arc<dyn Any + Send + Sync>;

pub(crate) enum Column {
    Host(ArrayRef),
    Device(DeviceArray),
}

/// Named columns of equal length, for [`DatasetWriter::write_frame`](crate::DatasetWriter::write_frame).
///
/// Each is on the host or on a GPU, and those on a GPU are encoded where they lie. Only partition
/// keys and sort keys are copied to the host.
#[derive(Default)]
pub struct Frame {
    fields: Vec<Field>,
    pub(crate) columns: Vec<Column>,
    rows: usize,
    device: Option<usize>,
    fences: Vec<Fence>,
    owners: Vec<Owner>,
}

impl Frame {
    /// A frame with no columns.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a column that is on the host.
    pub fn push_array(&mut self, name: &str, array: ArrayRef) -> Result<()> {
        self.push(
            Field::new(name, array.data_type().clone(), true),
            Column::Host(array),
        )
    }

    /// The columns' names and types.
    pub fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.fields.clone()))
    }

    /// The length of each column.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    /// The ordinal of the GPU that holds some of its columns, if any does.
    pub fn device(&self) -> Option<usize> {
        self.device
    }

    /// All rows on the host. This blocks while those on a device are made and copied.
    pub fn to_batch(&self) -> Result<RecordBatch> {
        self.wait_for_producers()?;
        let columns = self
            .columns
            .iter()
            .map(|column| column.on_host(0, self.rows));
        Ok(RecordBatch::try_new(
            self.schema(),
            columns.collect::<Result<_>>()?,
        )?)
    }

    pub(crate) fn wait_for_producers(&self) -> Result<()> {
        Ok(self
            .device
            .map_or(Ok(()), |ordinal| wait_for_all(ordinal, &self.fences))?)
    }

    fn push(&mut self, field: Field, column: Column) -> Result<()> {
        let name = field.name();
        let (rows, device) = match &column {
            Column::Host(array) => (array.len(), None),
            Column::Device(array) => (array.len, array.ordinal()),
        };
        if self.fields.iter().any(|other| other.name() == name) {
            return exec_err!("two columns are named '{name}'");
        }
        if let Some(first) = self.fields.first().filter(|_| rows != self.rows) {
            return exec_err!(
                "column '{name}' has {rows} rows, and '{}' has {}",
                first.name(),
                self.rows
            );
        }
        if let Some((own, others)) = device
            .zip(self.device)
            .filter(|(own, others)| own != others)
        {
            return exec_err!(
                "column '{name}' is on GPU {own}, and those before it on GPU {others}"
            );
        }
        (self.rows, self.device) = (rows, self.device.or(device));
        self.fields.push(field);
        self.columns.push(column);
        Ok(())
    }
}

impl Column {
    pub fn on_host(&self, start: usize, count: usize) -> Result<ArrayRef> {
        match self {
            Self::Host(array) => Ok(array.slice(start, count)),
            Self::Device(array) => array.download(start, count),
        }
    }

    /// About its bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Host(array) => array.get_buffer_memory_size(),
            Self::Device(array) => array.size(),
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut frame = f.debug_struct("Frame");
        frame
            .field("fields", &self.fields)
            .field("rows", &self.rows);
        frame.field("device", &self.device).finish_non_exhaustive()
    }
}
