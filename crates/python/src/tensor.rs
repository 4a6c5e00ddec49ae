//! A loaded tensor, which other libraries take through DLPack.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use datafusion_gpu_sink::dlpack::{self, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use datafusion_gpu_sink::{DType, Owner, TensorPlan};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PySlice, PyTuple};

use crate::lent::{UNVERSIONED, VERSIONED};

/// Rows in host or GPU memory. `from_dlpack` of NumPy, PyTorch or CuPy takes it without a copy.
#[pyclass(frozen, module = "datafusion_gpu_sink")]
pub struct Tensor {
    address: u64,
    shape: Vec<i64>,
    dtype: DType,
    /// The ordinal of its GPU, or None on the host.
    #[pyo3(get)]
    device: Option<usize>,
    key_rows: Vec<Range<usize>>,
    owner: Owner,
}

impl Tensor {
    pub fn new(plan: &TensorPlan, address: u64, device: Option<usize>, owner: Owner) -> Self {
        let shape = plan.shape().iter().map(|length| *length as i64).collect();
        Self {
            address,
            shape,
            dtype: plan.dtype(),
            device,
            key_rows: plan.key_rows().to_vec(),
            owner,
        }
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn dtype(&self) -> String {
        self.dtype.to_string()
    }

    /// The rows of each of the keys that were asked for, as slices.
    #[getter]
    fn key_rows<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PySlice>> {
        let slice =
            |rows: &Range<usize>| PySlice::new(py, rows.start as isize, rows.end as isize, 1);
        self.key_rows.iter().map(slice).collect()
    }

    fn __len__(&self) -> usize {
        self.shape[0] as usize
    }

    fn __repr__(&self) -> String {
        let place = self
            .device
            .map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"));
        format!(
            "Tensor(shape={:?}, dtype={}, device={place})",
            self.shape, self.dtype
        )
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.device
            .map_or((dlpack::CPU, 0), |ordinal| (dlpack::CUDA, ordinal as i32))
    }

    /// No work on the tensor is pending, so no stream has to wait.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    #[allow(unused_variables)]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Py<PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (device_type, device_id) = self.__dlpack_device__();
        if copy == Some(true) || dl_device.is_some_and(|asked| asked != (device_type, device_id)) {
            return Err(PyBufferError::new_err(
                "the tensor is only lent where it lies; copy it afterwards",
            ));
        }
        let strides = [self.shape[1..].iter().product(), 1][..self.shape.len()].to_vec();
        let mut kept = Box::new(Kept {
            shape: self.shape.clone(),
            strides,
            _owner: Arc::clone(&self.owner),
        });
        let tensor = DLTensor {
            data: self.address as *mut c_void,
            device_type,
            device_id,
            ndim: self.shape.len() as i32,
            dtype: self.dtype.into(),
            shape: kept.shape.as_mut_ptr(),
            strides: kept.strides.as_mut_ptr(),
            byte_offset: 0,
        };
        let context = Box::into_raw(kept).cast();
        match max_version {
            Some((1.., _)) => lend(
                py,
                DLManagedTensorVersioned {
                    major: 1,
                    minor: 0,
                    context,
                    deleter: Some(delete),
                    flags: 0,
                    tensor,
                },
            ),
            _ => lend(
                py,
                DLManagedTensor {
                    tensor,
                    context,
                    deleter: Some(delete),
                },
            ),
        }
    }
}

/// What a managed tensor's `context` points to.
struct Kept {
    shape: Vec<i64>,
    strides: Vec<i64>,
    _owner: Owner,
}

trait Managed {
    const NAME: &CStr;

    fn context(&self) -> *mut c_void;
}

impl Managed for DLManagedTensor {
    const NAME: &CStr = UNVERSIONED;

    fn context(&self) -> *mut c_void {
        self.context
    }
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &CStr = VERSIONED;

    fn context(&self) -> *mut c_void {
        self.context
    }
}

fn lend<M: Managed>(py: Python<'_>, managed: M) -> PyResult<Bound<'_, PyCapsule>> {
    let managed = NonNull::from(Box::leak(Box::new(managed))).cast();
    // SAFETY: the pointer is good until `delete`, which the consumer or else the destructor calls.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            managed,
            M::NAME,
            Some(delete_unless_taken::<M>),
        )
    }
}

unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: both were boxed for this tensor, and DLPack calls a deleter once.
    unsafe {
        drop(Box::from_raw(
            Box::from_raw(managed).context().cast::<Kept>(),
        ))
    }
}

/// A consumer renames the capsule when it takes the tensor.
unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that `lend` made.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
