//! A tensor that Python lends, through DLPack or `__cuda_array_interface__`.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;

use datafusion_gpu_sink::dlpack::{DLDataType, DLManagedTensor, DLManagedTensorVersioned};
use datafusion_gpu_sink::{Owner, Place, RawTensor};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::to_python;

pub const VERSIONED: &CStr = c"dltensor_versioned";
pub const UNVERSIONED: &CStr = c"dltensor";
const READ_ONLY: u64 = 1;

#[pyclass(frozen)]
pub struct Lent {
    pub tensor: RawTensor,
    pub owner: Owner,
    pub is_read_only: bool,
}

#[pymethods]
impl Lent {
    /// The capsule is kept and never marked as used, so its own destructor gives the tensor back.
    #[staticmethod]
    fn from_dlpack(capsule: Bound<'_, PyCapsule>, stream: Option<usize>) -> PyResult<Self> {
        let (tensor, flags) = if capsule.is_valid_checked(Some(VERSIONED)) {
            let managed: NonNull<DLManagedTensorVersioned> =
                capsule.pointer_checked(Some(VERSIONED))?.cast();
            // SAFETY: the capsule's name says what it holds, and every version begins alike.
            let managed = unsafe { managed.as_ref() };
            if managed.major != 1 {
                return Err(PyBufferError::new_err(format!(
                    "DLPack {} is not known",
                    managed.major
                )));
            }
            (&managed.tensor, managed.flags)
        } else {
            let managed: NonNull<DLManagedTensor> =
                capsule.pointer_checked(Some(UNVERSIONED))?.cast();
            // SAFETY: the capsule's name says what it holds.
            (unsafe { &managed.as_ref().tensor }, 0)
        };
        // SAFETY: DLPack prescribes the lengths of its shape and strides.
        let tensor = unsafe { tensor.describe(stream) }.map_err(to_python)?;
        Ok(Self {
            tensor,
            owner: Arc::new(capsule.unbind()),
            is_read_only: flags & READ_ONLY != 0,
        })
    }

    #[staticmethod]
    fn from_cuda_array(
        array: Py<PyAny>,
        data: (u64, bool),
        typestr: &str,
        shape: Vec<usize>,
        strides: Option<Vec<isize>>,
        stream: Option<usize>,
    ) -> PyResult<Self> {
        let ((address, is_read_only), place) = (data, Place::Device { stream });
        let dtype = DLDataType::from_typestr(typestr).map_err(to_python)?;
        Ok(Self {
            tensor: RawTensor {
                address,
                dtype,
                shape,
                strides,
                place,
            },
            owner: Arc::new(array),
            is_read_only,
        })
    }
}
