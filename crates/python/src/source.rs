//! Rows that Python hands over: an Arrow stream, or a frame.

use std::ptr::{self, null_mut};
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchReader};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use datafusion::arrow::ffi_stream::ArrowArrayStreamReader;
use datafusion::error::Result;
use datafusion_gpu_sink::{ArrowDeviceArray, Frame, dlpack};
use futures::{Stream, stream};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::to_python;
use crate::lent::Lent;

pub enum Rows {
    Stream(ArrowArrayStreamReader),
    Frame(Frame),
}

impl Rows {
    pub fn schema(&self) -> SchemaRef {
        match self {
            Self::Stream(reader) => reader.schema(),
            Self::Frame(frame) => frame.schema(),
        }
    }
}

/// Reads on the caller's thread, whose state a Python generator may depend on.
pub fn batches(mut reader: ArrowArrayStreamReader) -> impl Stream<Item = Result<RecordBatch>> {
    // Leaving the runtime lets the generator call this package too.
    let next = move || Some(tokio::task::block_in_place(|| reader.next())?.map_err(Into::into));
    stream::iter(std::iter::from_fn(next))
}

#[pyclass(frozen)]
pub struct Source(Mutex<Option<Rows>>);

/// What `__arrow_c_array__` and `__arrow_c_device_array__` return.
type Capsules<'py> = (Bound<'py, PyCapsule>, Bound<'py, PyCapsule>);

#[derive(FromPyObject)]
enum Column<'py> {
    Tensor(Bound<'py, Lent>),
    Arrow(Capsules<'py>),
}

#[pymethods]
impl Source {
    #[staticmethod]
    fn from_stream(py: Python<'_>, capsule: Bound<'_, PyCapsule>) -> PyResult<Self> {
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: the capsule's name says what it holds. This leaves a released stream in it.
        let stream = unsafe {
            datafusion::arrow::ffi_stream::FFI_ArrowArrayStream::from_raw(stream.cast().as_ptr())
        };
        let reader = py.detach(|| ArrowArrayStreamReader::try_new(stream));
        Ok(Self::of(Rows::Stream(
            reader.map_err(|error| to_python(error.into()))?,
        )))
    }

    #[staticmethod]
    fn from_table(capsules: Capsules<'_>) -> PyResult<Self> {
        let (array, schema) = take_array(&capsules)?;
        // SAFETY: the protocol says that the two belong together.
        let frame = unsafe { Frame::from_arrow_device(array, schema) };
        Ok(Self::of(Rows::Frame(frame.map_err(to_python)?)))
    }

    #[staticmethod]
    fn from_columns(columns: Vec<(String, Column<'_>)>) -> PyResult<Self> {
        let mut frame = Frame::new();
        for (name, column) in columns {
            let pushed = match column {
                Column::Tensor(lent) => {
                    let Lent { tensor, owner, .. } = lent.get();
                    // SAFETY: its owner is the object that the tensor came from.
                    unsafe { frame.push_tensor(&name, tensor, Arc::clone(owner)) }
                }
                Column::Arrow(capsules) => {
                    let (array, schema) = take_array(&capsules)?;
                    // SAFETY: the protocol says that the two belong together.
                    unsafe { frame.push_arrow_device(&name, array, schema) }
                }
            };
            pushed.map_err(to_python)?;
        }
        Ok(Self::of(Rows::Frame(frame)))
    }
}

impl Source {
    fn of(rows: Rows) -> Self {
        Self(Mutex::new(Some(rows)))
    }

    pub fn take(&self) -> PyResult<Rows> {
        self.0
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("the rows have been read already"))
    }
}

/// Moves the array out of its capsule, which is left holding a released one.
fn take_array<'a>(
    (schema, array): &'a Capsules<'_>,
) -> PyResult<(ArrowDeviceArray, &'a FFI_ArrowSchema)> {
    let schema = schema.pointer_checked(Some(c"arrow_schema"))?;
    let array = if array.is_valid_checked(Some(c"arrow_array")) {
        let array = array.pointer_checked(Some(c"arrow_array"))?;
        // SAFETY: the capsule's name says what it holds.
        let array = unsafe { FFI_ArrowArray::from_raw(array.cast().as_ptr()) };
        ArrowDeviceArray {
            array,
            device_id: -1,
            device_type: dlpack::CPU,
            sync_event: null_mut(),
            reserved: [0; 3],
        }
    } else {
        let array: *mut ArrowDeviceArray = array
            .pointer_checked(Some(c"arrow_device_array"))?
            .cast()
            .as_ptr();
        // SAFETY: the capsule's name says what it holds, and only one copy keeps the release callback.
        unsafe {
            let moved = ptr::read(array);
            ptr::write(&raw mut (*array).array, FFI_ArrowArray::empty());
            moved
        }
    };
    // SAFETY: the capsule's name says what it holds, and it outlives the reference.
    Ok((array, unsafe { schema.cast().as_ref() }))
}
