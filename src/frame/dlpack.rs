//! The structs of [DLPack](https://dmlc.github.io/dlpack/latest/c_api.html), in which tensors change hands.
#![allow(missing_docs, reason = "the fields are the interface's")]

use std::ffi::c_void;
use std::slice;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use super::{Place, RawTensor};
use crate::load::DType;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;

#[repr(C)]
#[derive(Debug)]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub dtype: DLDataType,
    pub shape: *mut i64,
    /// In items; null for row-major order.
    pub strides: *mut i64,
    pub byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    pub tensor: DLTensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    pub major: u32,
    pub minor: u32,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: DLTensor,
}

/// Whether memory of a device type is a GPU's rather than the host's. Arrow numbers them alike.
pub fn is_gpu(device_type: i32) -> Result<bool> {
    match device_type {
        CPU | CUDA_HOST => Ok(false),
        CUDA | CUDA_MANAGED => Ok(true),
        other => {
            exec_err!("it is on a device of type {other}, which is neither the host nor a CUDA GPU")
        }
    }
}

impl From<DType> for DLDataType {
    fn from(dtype: DType) -> Self {
        use DType::*;
        let code = match dtype {
            Int8 | Int16 | Int32 | Int64 => INT,
            UInt8 | UInt16 | UInt32 | UInt64 => UINT,
            Float16 | Float32 | Float64 => FLOAT,
            BFloat16 => BFLOAT,
        };
        Self {
            code,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
        }
    }
}

impl DLDataType {
    /// From a `typestr` of the NumPy and CUDA array interfaces, such as `<f4`.
    pub fn from_typestr(typestr: &str) -> Result<Self> {
        let (code, size) = match typestr.as_bytes() {
            [
                b'<' | b'|',
                kind @ (b'i' | b'u' | b'f' | b'b'),
                size @ b'1'..=b'8',
            ] => (kind, size - b'0'),
            _ => {
                return exec_err!(
                    "its type '{typestr}' is not a little-endian number or a boolean"
                );
            }
        };
        let code = match code {
            b'i' => INT,
            b'u' => UINT,
            b'f' => FLOAT,
            _ => BOOL,
        };
        Ok(Self {
            code,
            bits: 8 * size,
            lanes: 1,
        })
    }

    /// The bytes of one item.
    pub fn size(self) -> usize {
        usize::from(self.bits / 8) * usize::from(self.lanes)
    }

    pub(super) fn to_arrow(self) -> Result<DataType> {
        use DataType::*;
        Ok(match (self.code, self.bits, self.lanes) {
            (BOOL, 8, 1) => Boolean,
            (INT, 8, 1) => Int8,
            (INT, 16, 1) => Int16,
            (INT, 32, 1) => Int32,
            (INT, 64, 1) => Int64,
            (UINT, 8, 1) => UInt8,
            (UINT, 16, 1) => UInt16,
            (UINT, 32, 1) => UInt32,
            (UINT, 64, 1) => UInt64,
            (FLOAT, 16, 1) => Float16,
            (FLOAT, 32, 1) => Float32,
            (FLOAT, 64, 1) => Float64,
            (BFLOAT, ..) => {
                return exec_err!("Parquet has no bfloat16; convert it to float32 or float16");
            }
            (code, bits, _) => {
                return exec_err!("Parquet has no type for DLPack's code {code} of {bits} bits");
            }
        })
    }
}

impl DLTensor {
    /// `stream` is the one that was named to the producer.
    ///
    /// # Safety
    /// `shape`, and `strides` unless it is null, point to `ndim` numbers.
    pub unsafe fn describe(&self, stream: Option<usize>) -> Result<RawTensor> {
        let numbers = |first: *mut i64| match self.ndim {
            // SAFETY: the caller vouches for them.
            1.. => unsafe { slice::from_raw_parts(first, self.ndim as usize) },
            _ => &[],
        };
        let in_bytes = |items: &i64| (*items as isize).saturating_mul(self.dtype.size() as isize);
        Ok(RawTensor {
            address: self.data as u64 + self.byte_offset,
            dtype: self.dtype,
            shape: numbers(self.shape)
                .iter()
                .map(|length| *length as usize)
                .collect(),
            strides: (!self.strides.is_null())
                .then(|| numbers(self.strides).iter().map(in_bytes).collect()),
            place: if is_gpu(self.device_type)? {
                Place::Device { stream }
            } else {
                Place::Host
            },
        })
    }
}
