use std::fmt;

use cudarc::driver::sys::CUresult;

pub type Result<T, E = CudaError> = std::result::Result<T, E>;

/// Why a GPU cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver's library is not installed.
    NoDriver,
    /// The driver predates CUDA 12.
    OldDriver {
        /// The driver's CUDA version, as 1000 × major + 10 × minor.
        version: i32,
    },
    /// No device with this ordinal is visible.
    NoDevice {
        /// The ordinal asked for.
        ordinal: usize,
    },
    /// The chip predates compute capability 7.5.
    OldDevice {
        /// The device's name.
        name: String,
    },
    /// The device, or the write's budget on it, has no room.
    OutOfMemory {
        /// The bytes asked for.
        requested: usize,
    },
    /// The driver does not know an address as memory of a device.
    NotDeviceMemory {
        /// The address given.
        ptr: u64,
    },
    /// A range of device memory runs past the end of its allocation.
    PastAllocation {
        /// The bytes given.
        len: usize,
        /// The bytes from its start to the allocation's end.
        available: usize,
    },
    /// A driver call failed.
    Driver {
        /// The function called.
        call: &'static str,
        /// The driver's name for the error.
        code: String,
    },
    /// The device failed earlier in this process, and stays unusable.
    Lost(Box<CudaError>),
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDriver => write!(f, "no NVIDIA driver is installed (libcuda was not found)"),
            Self::OldDriver { version } => write!(
                f,
                "the NVIDIA driver is too old: it supports CUDA {}.{}, and 12.0 is needed",
                version / 1000,
                version % 1000 / 10
            ),
            Self::NoDevice { ordinal } => write!(f, "no GPU with ordinal {ordinal} is visible"),
            Self::OldDevice { name } => {
                write!(f, "{name} is too old: compute capability 7.5 is needed")
            }
            Self::OutOfMemory { requested } => {
                write!(
                    f,
                    "not enough free device memory for {requested} more bytes"
                )
            }
            Self::NotDeviceMemory { ptr } => write!(f, "{ptr:#x} is not an address on a GPU"),
            Self::PastAllocation { len, available } => write!(
                f,
                "{len} bytes of device memory were given, but their allocation ends after {available}"
            ),
            Self::Driver { call, code } => write!(f, "the GPU failed in {call}: {code}"),
            Self::Lost(cause) => write!(f, "the GPU was lost earlier in this process: {cause}"),
        }
    }
}

impl std::error::Error for CudaError {}

pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(CudaError::Driver {
            call,
            code: format!("{status:?}"),
        }),
    }
}
