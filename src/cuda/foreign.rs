//! Device memory and work that belong to another library, and memory made to be handed to one.
//!
//! A caller's mistake here is an error of that call alone: it does not mark the device lost.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUpointer_attribute, CUresult};

use super::device::count_devices;
use super::{Buffer, CudaError, Device, Result};

/// Device memory that its owner keeps alive, as the driver describes it.
#[derive(Clone, Copy, Debug)]
pub struct ForeignMemory {
    pub ordinal: usize,
    /// Unlike an arena's buffers, it is neither aligned nor padded.
    pub bytes: Buffer<u8>,
}

impl ForeignMemory {
    /// Fails unless all `len` bytes at `ptr` lie in one allocation on a device.
    pub fn describe(ptr: u64, len: usize) -> Result<Self> {
        use CUpointer_attribute::*;
        count_devices()?;
        let attribute = |which| {
            let mut value = 0u64;
            // SAFETY: the driver is initialised, and takes any address. Each attribute asked for
            // is a little-endian integer of at most 64 bits.
            match unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, ptr) } {
                CUresult::CUDA_SUCCESS => Ok(value),
                _ => Err(CudaError::NotDeviceMemory { ptr }),
            }
        };
        let on_device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
        if attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? != on_device {
            return Err(CudaError::NotDeviceMemory { ptr });
        }
        let end = attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)?
            + attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE)?;
        let available = end.saturating_sub(ptr) as usize;
        if len > available {
            return Err(CudaError::PastAllocation { len, available });
        }
        Ok(Self {
            ordinal: attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)? as usize,
            bytes: Buffer::at(ptr, len),
        })
    }
}

/// Device memory outside any pool, freed when dropped.
pub struct Allocation {
    device: Arc<Device>,
    bytes: Buffer<u8>,
}

impl Allocation {
    pub fn new(device: &Arc<Device>, len: usize) -> Result<Self> {
        // The driver refuses an allocation of no bytes.
        let whole = device
            .allocate(len.max(1))?
            .ok_or(CudaError::OutOfMemory { requested: len })?;
        Ok(Self {
            device: Arc::clone(device),
            bytes: whole.slice(0..len),
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn bytes(&self) -> Buffer<u8> {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.free(self.bytes);
    }
}

/// A point in another library's work, for a lane to wait for.
pub struct Fence {
    device: Arc<Device>,
    event: sys::CUevent,
    is_own_event: bool,
}

// SAFETY: events may be used from any thread.
unsafe impl Send for Fence {}
// SAFETY: as above.
unsafe impl Sync for Fence {}

impl Fence {
    /// Marks all work that is queued on `stream` now. Call it on the producer's thread, since the
    /// handle 2 means that thread's default stream.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, or 0, 1 or 2 for a default stream.
    pub unsafe fn after_stream(device: &Arc<Device>, stream: usize) -> Result<Self> {
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        device.call("cuEventCreate", || unsafe {
            sys::cuEventCreate(&mut event, untimed)
        })?;
        let fence = Self {
            device: Arc::clone(device),
            event,
            is_own_event: true,
        };
        // SAFETY: the event was just made, and the caller vouches for the stream.
        device.try_call("cuEventRecord", || unsafe {
            sys::cuEventRecord(event, stream as sys::CUstream)
        })?;
        Ok(fence)
    }

    /// # Safety
    /// `event` is a `CUevent` that outlives the fence.
    pub unsafe fn at_event(device: &Arc<Device>, event: usize) -> Self {
        Self {
            device: Arc::clone(device),
            event: event as sys::CUevent,
            is_own_event: false,
        }
    }

    /// # Safety
    /// `stream` is live.
    pub(super) unsafe fn hold_back(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event lives as long as the fence, and the caller vouches for the stream.
        self.device.try_call("cuStreamWaitEvent", || unsafe {
            sys::cuStreamWaitEvent(stream, self.event, 0)
        })
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.is_own_event {
            // SAFETY: `after_stream` made the event. Waits that are queued on it still work.
            let _ = self.device.call("cuEventDestroy", || unsafe {
                sys::cuEventDestroy_v2(self.event)
            });
        }
    }
}
