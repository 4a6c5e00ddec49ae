//! Takes columns through the [Arrow C Device interface](https://arrow.apache.org/docs/format/CDeviceDataInterface.html).

use std::ffi::c_void;
use std::sync::Arc;

use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use datafusion::arrow::array::{Array, AsArray, make_array};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_err};

use super::array::{DeviceArray, Values};
use super::dlpack::is_gpu;
use super::{Column, Frame};
use crate::cuda::{Device, Fence};
use crate::format::child_fields;

/// The interface's struct of the same name. Dropping it releases the array.
#[repr(C)]
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields are the interface's")]
pub struct ArrowDeviceArray {
    pub array: FFI_ArrowArray,
    pub device_id: i64,
    pub device_type: i32,
    pub sync_event: *mut c_void,
    pub reserved: [i64; 3],
}

impl Frame {
    /// Takes a struct array as the frame's columns, as tables are exported.
    ///
    /// # Safety
    /// `array` and `schema` follow the Arrow C Device interface, and describe the same data.
    pub unsafe fn from_arrow_device(
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<Self> {
        let (mut frame, data_type) = (Self::new(), DataType::try_from(schema)?);
        let DataType::Struct(fields) = &data_type else {
            return exec_err!("a table is expected, and this is one column of {data_type}");
        };
        // SAFETY: the caller vouches for the array.
        let columns: Option<Vec<_>> = match unsafe { frame.import(array, &data_type) }? {
            Column::Host(table) => {
                let columns = table.as_struct().columns().iter().cloned();
                (table.null_count() == 0).then(|| columns.map(Column::Host).collect())
            }
            Column::Device(table) => {
                let in_table = |column: DeviceArray| DeviceArray {
                    offset: column.offset + table.offset,
                    len: table.len,
                    ..column
                };
                let columns = table.children.into_iter().map(in_table);
                table
                    .validity
                    .is_none()
                    .then(|| columns.map(Column::Device).collect())
            }
        };
        let Some(columns) = columns else {
            return exec_err!("whole rows of the table are NULL");
        };
        for (field, column) in fields.iter().zip(columns) {
            frame.push(field.as_ref().clone(), column)?;
        }
        Ok(frame)
    }

    /// Adds one column. Its `sync_event` is waited for before it is read.
    ///
    /// # Safety
    /// As for [`from_arrow_device`](Self::from_arrow_device).
    pub unsafe fn push_arrow_device(
        &mut self,
        name: &str,
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<()> {
        let field = Field::try_from(schema)?.with_name(name).with_nullable(true);
        let data_type = with_named_items(field.data_type());
        // SAFETY: the caller vouches for the array.
        let column = unsafe { self.import(array, &data_type) };
        let column = column.map_err(|error| error.context(format!("column '{name}'")))?;
        self.push(field.with_data_type(data_type), column)
    }

    unsafe fn import(&mut self, array: ArrowDeviceArray, data_type: &DataType) -> Result<Column> {
        if array.array.is_released() {
            return exec_err!("the Arrow array has been taken already");
        }
        if !is_gpu(array.device_type)? {
            // SAFETY: the caller vouches for the array, whose buffers the host can read.
            let mut data = unsafe { from_ffi_and_data_type(array.array, data_type.clone()) }?;
            data.align_buffers();
            return Ok(Column::Host(make_array(data)));
        }
        let column = describe(&array.array, data_type)?;
        if let Some(ordinal) = column.ordinal().filter(|_| !array.sync_event.is_null()) {
            let device = Device::open(ordinal)?;
            // SAFETY: for CUDA this points to an event, which lives as long as the array.
            self.fences
                .push(unsafe { Fence::at_event(&device, *array.sync_event.cast()) });
        }
        self.owners.push(Arc::new(array.array));
        Ok(Column::Device(column))
    }
}

/// A column of cuDF's does not know the name of its items, and Parquet needs one.
fn with_named_items(data_type: &DataType) -> DataType {
    match data_type {
        DataType::List(items) if items.name().is_empty() => {
            DataType::new_list(with_named_items(items.data_type()), items.is_nullable())
        }
        other => other.clone(),
    }
}

fn describe(array: &FFI_ArrowArray, data_type: &DataType) -> Result<DeviceArray> {
    let fields = child_fields(data_type);
    let layout = Values::of(data_type)?;
    if array.num_children() != fields.len() {
        return exec_err!("the Arrow array does not have the children of {data_type}");
    }
    let children = match (data_type, array.dictionary()) {
        (DataType::Dictionary(_, values), Some(dictionary)) => vec![describe(dictionary, values)?],
        (DataType::Dictionary(..), None) => {
            return exec_err!("the Arrow array lacks its dictionary");
        }
        _ => {
            let child = |(index, field): (usize, &Arc<Field>)| {
                describe(array.child(index), field.data_type())
            };
            fields
                .iter()
                .enumerate()
                .map(child)
                .collect::<Result<_>>()?
        }
    };
    let buffer = |index| {
        if index < array.num_buffers() {
            array.buffer(index) as u64
        } else {
            0
        }
    };
    let validity = if array.null_count_opt() == Some(0) {
        0
    } else {
        buffer(0)
    };
    let buffers = [validity, buffer(1), buffer(2)];
    DeviceArray::new(
        data_type.clone(),
        layout,
        (array.offset(), array.len()),
        buffers,
        children,
    )
}
