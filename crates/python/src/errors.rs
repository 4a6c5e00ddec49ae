//! The library's errors as Python's own exceptions.

use std::io;

use datafusion::error::DataFusionError;
use datafusion_gpu_sink::CudaError;
use pyo3::PyErr;
use pyo3::exceptions::{
    PyKeyboardInterrupt, PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError,
    PyValueError,
};

pub fn to_python(error: DataFusionError) -> PyErr {
    use DataFusionError::*;
    let message = error
        .message()
        .replace("\ncaused by\n", ": ")
        .replace("External error: ", "");
    let of_kind = |kind| io::Error::new(kind, message.clone()).into();
    match error.find_root() {
        // An Arrow stream can pass on only the text of what its Python source raised.
        ArrowError(cause, _) if cause.to_string().contains("KeyboardInterrupt") => {
            PyKeyboardInterrupt::new_err(())
        }
        IoError(cause) => of_kind(cause.kind()),
        ObjectStore(cause) => match **cause {
            object_store::Error::NotFound { .. } => of_kind(io::ErrorKind::NotFound),
            object_store::Error::UnknownConfigurationKey { .. } => PyValueError::new_err(message),
            _ => PyOSError::new_err(message),
        },
        ResourcesExhausted(_) => PyMemoryError::new_err(message),
        NotImplemented(_) => PyNotImplementedError::new_err(message),
        External(cause) => match cause.downcast_ref() {
            Some(CudaError::NotDeviceMemory { .. } | CudaError::PastAllocation { .. }) | None => {
                PyValueError::new_err(message)
            }
            Some(_) => PyRuntimeError::new_err(message),
        },
        Internal(_) | ExecutionJoin(_) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}
