//! Finds devices, and keeps one context with the kernels loaded for each that is used.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString};
use std::fmt;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use parking_lot::Mutex;

use super::error::{CudaError, Result, check};

const OLDEST_DRIVER: i32 = 12_000;
const OLDEST_CHIP: (i32, i32) = (7, 5);

#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!("../../kernels/kernels.fatbin"));

/// A GPU that the kernels can run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number in `gpu.devices`.
    pub ordinal: usize,
    /// The driver's name for it.
    pub name: String,
    /// Major and minor version.
    pub compute_capability: (i32, i32),
    /// Bytes of device memory, free or not.
    pub memory: usize,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.compute_capability;
        let (ordinal, name, mebibytes) = (self.ordinal, &self.name, self.memory >> 20);
        write!(
            f,
            "GPU {ordinal}: {name}, compute capability {major}.{minor}, {mebibytes} MiB"
        )
    }
}

/// Lists the usable GPUs, or says why there is none.
pub fn find_devices() -> Result<Vec<DeviceInfo>> {
    let usable: Vec<_> = (0..count_devices()?)
        .filter_map(|n| DeviceInfo::of(n).ok())
        .collect();
    if usable.is_empty() {
        return DeviceInfo::of(0).map(|first| vec![first]);
    }
    Ok(usable)
}

pub(super) fn count_devices() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    // SAFETY: cudarc panics on a missing library or symbol, so the library and then its version
    // are checked before any other call. The pointers are to locals.
    let count = || unsafe {
        if !sys::is_culib_present() {
            return Err(CudaError::NoDriver);
        }
        let (mut version, mut count) = (0, 0);
        check("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            return Err(CudaError::OldDriver { version });
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            status => check("cuInit", status)?,
        }
        check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count))?;
        Ok(count as usize)
    };
    COUNT.get_or_init(count).clone()
}

fn device_handle(ordinal: usize) -> Result<sys::CUdevice> {
    if ordinal >= count_devices()? {
        return Err(CudaError::NoDevice { ordinal });
    }
    let mut handle = 0;
    // SAFETY: the driver is initialised, and the pointer is to a local.
    check("cuDeviceGet", unsafe {
        sys::cuDeviceGet(&mut handle, ordinal as i32)
    })?;
    Ok(handle)
}

impl DeviceInfo {
    /// Describes a device without the cost of a context.
    pub(crate) fn of(ordinal: usize) -> Result<Self> {
        use CUdevice_attribute::*;
        let handle = device_handle(ordinal)?;
        let (mut name, mut major, mut minor, mut memory) = ([0u8; 256], 0, 0, 0);
        // SAFETY: the handle is valid, and the pointers are to locals of the sizes given.
        unsafe {
            check(
                "cuDeviceGetName",
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle),
            )?;
            check(
                "cuDeviceTotalMem",
                sys::cuDeviceTotalMem_v2(&mut memory, handle),
            )?;
            for (value, which) in [
                (&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                check(
                    "cuDeviceGetAttribute",
                    sys::cuDeviceGetAttribute(value, which, handle),
                )?;
            }
        }
        let name = CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into();
        if (major, minor) < OLDEST_CHIP {
            return Err(CudaError::OldDevice { name });
        }
        Ok(Self {
            ordinal,
            name,
            compute_capability: (major, minor),
            memory,
        })
    }
}

/// A device's primary context with the kernels loaded. It lives as long as the process.
pub struct Device {
    context: sys::CUcontext,
    module: sys::CUmodule,
    functions: Mutex<HashMap<&'static str, sys::CUfunction>>,
    lost: OnceLock<CudaError>,
}

// SAFETY: the driver's handles may be used from any thread, and are never destroyed.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

static OPEN: Mutex<BTreeMap<usize, Arc<Device>>> = Mutex::new(BTreeMap::new());

impl Device {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let mut open = OPEN.lock();
        if let Some(device) = open.get(&ordinal) {
            return device.check_not_lost().map(|()| Arc::clone(device));
        }
        DeviceInfo::of(ordinal)?;
        let handle = device_handle(ordinal)?;
        let (mut context, mut module) = (null_mut(), null_mut());
        // SAFETY: the handle is valid, the image is a whole fatbin, and the rest are locals.
        unsafe {
            check(
                "cuDevicePrimaryCtxRetain",
                sys::cuDevicePrimaryCtxRetain(&mut context, handle),
            )?;
            check("cuCtxPushCurrent", sys::cuCtxPushCurrent_v2(context))?;
            let status = sys::cuModuleLoadData(&mut module, FATBIN.0.as_ptr().cast());
            sys::cuCtxPopCurrent_v2(null_mut());
            check("cuModuleLoadData", status)?;
        }
        let device = Self {
            context,
            module,
            functions: Mutex::default(),
            lost: OnceLock::new(),
        };
        Ok(Arc::clone(open.entry(ordinal).or_insert(Arc::new(device))))
    }

    /// Says whether `open` is likely to work, without the cost of a context.
    pub fn probe(ordinal: usize) -> Result<()> {
        match OPEN.lock().get(&ordinal) {
            Some(device) => device.check_not_lost(),
            None => DeviceInfo::of(ordinal).map(drop),
        }
    }

    fn check_not_lost(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| {
            Err(CudaError::Lost(Box::new(cause.clone())))
        })
    }

    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call("cuMemGetInfo", || unsafe {
            sys::cuMemGetInfo_v2(&mut free, &mut total)
        })?;
        Ok(free)
    }

    /// Makes a driver call in this context, and leaves the thread's own context as it was.
    /// Any failure but a lack of memory marks the device lost: most such errors are sticky.
    pub(super) fn call(&self, name: &'static str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let status = self.in_context(call);
        check(name, status).inspect_err(|error| {
            if status != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                self.lost.get_or_init(|| error.clone());
            }
        })
    }

    /// As `call`, for a handle that a user gave: its failure says nothing of the device.
    pub(super) fn try_call(
        &self,
        name: &'static str,
        call: impl FnOnce() -> CUresult,
    ) -> Result<()> {
        check(name, self.in_context(call))
    }

    fn in_context(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained for good, and a pop follows only a push that worked.
        unsafe {
            match sys::cuCtxPushCurrent_v2(self.context) {
                CUresult::CUDA_SUCCESS => {
                    let status = call();
                    sys::cuCtxPopCurrent_v2(null_mut());
                    status
                }
                failure => failure,
            }
        }
    }

    pub(super) fn function(&self, name: &'static str) -> Result<sys::CUfunction> {
        let mut functions = self.functions.lock();
        if let Some(function) = functions.get(name) {
            return Ok(*function);
        }
        let symbol = CString::new(name).expect("kernel names are identifiers");
        let mut function = null_mut();
        // SAFETY: the module is loaded for good, and the name ends in a NUL.
        self.call("cuModuleGetFunction", || unsafe {
            sys::cuModuleGetFunction(&mut function, self.module, symbol.as_ptr())
        })?;
        functions.insert(name, function);
        Ok(function)
    }
}
