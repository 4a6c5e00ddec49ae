//! Host memory that the device can copy from and to at full speed.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use cudarc::driver::sys;
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

use super::{CudaError, Device, Result};

const PAGE: usize = 4096;

/// Registered with the driver while it lives. Huge pages make that eight times cheaper than
/// the driver's own allocator.
struct Region {
    device: Arc<Device>,
    memory: MmapMut,
    device_ptr: u64,
}

impl Region {
    fn new(device: &Arc<Device>, size: usize) -> Result<Self> {
        let mut memory = MmapMut::map_anon(size).map_err(|error| CudaError::Driver {
            call: "mmap",
            code: error.to_string(),
        })?;
        let _ = memory.advise(Advice::HugePage);
        // Faulting the pages in here keeps that work outside the driver's lock.
        memory.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
        let host = memory.as_mut_ptr().cast();
        // SAFETY: the range is this mapping, which is unregistered before it is unmapped.
        device.call("cuMemHostRegister", || unsafe {
            sys::cuMemHostRegister_v2(host, size, sys::CU_MEMHOSTREGISTER_DEVICEMAP)
        })?;
        let mut region = Self {
            device: Arc::clone(device),
            memory,
            device_ptr: 0,
        };
        // SAFETY: the range was just registered.
        device.call("cuMemHostGetDevicePointer", || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&mut region.device_ptr, host, 0)
        })?;
        Ok(region)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let host = self.memory.as_mut_ptr().cast();
        // SAFETY: `new` registered this mapping.
        let _ = self.device.call("cuMemHostUnregister", || unsafe {
            sys::cuMemHostUnregister(host)
        });
    }
}

/// Reuses pinned buffers. Its users bound how many are out at once.
pub struct PinnedPool {
    device: Arc<Device>,
    idle: Mutex<Vec<Region>>,
    on_resize: Box<dyn Fn(isize) + Send + Sync>,
}

impl PinnedPool {
    /// `on_resize` is told of every change in the bytes that are pinned.
    pub fn new(
        device: &Arc<Device>,
        on_resize: impl Fn(isize) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            device: Arc::clone(device),
            idle: Mutex::default(),
            on_resize: Box::new(on_resize),
        })
    }

    /// A buffer of at least `least` bytes.
    pub fn take(self: &Arc<Self>, least: usize) -> Result<Pinned> {
        let reused = {
            let mut idle = self.idle.lock();
            let size = |index: &usize| idle[*index].memory.len();
            let best = (0..idle.len())
                .filter(|i| size(i) >= least)
                .min_by_key(size);
            // One that is too small makes way, so that the pool holds no more than was out at once.
            best.or(idle.len().checked_sub(1))
                .map(|index| idle.swap_remove(index))
        };
        let region = match reused {
            Some(region) if region.memory.len() >= least => region,
            too_small => {
                too_small
                    .into_iter()
                    .for_each(|region| self.release(region));
                let size = least.max(16 * PAGE);
                let region =
                    Region::new(&self.device, size.next_multiple_of(1 << (size.ilog2() - 2)))?;
                (self.on_resize)(region.memory.len() as isize);
                region
            }
        };
        Ok(Pinned {
            pool: Arc::clone(self),
            region: Some(region),
        })
    }

    fn release(&self, region: Region) {
        (self.on_resize)(-(region.memory.len() as isize));
    }
}

impl Drop for PinnedPool {
    fn drop(&mut self) {
        for region in std::mem::take(self.idle.get_mut()) {
            self.release(region);
        }
    }
}

/// A pinned buffer that returns to its pool when dropped.
pub struct Pinned {
    pool: Arc<PinnedPool>,
    region: Option<Region>,
}

impl Pinned {
    fn region(&self) -> &Region {
        self.region.as_ref().expect("taken only by drop")
    }

    /// Takes the bytes in `range` of a block, whose `parts` each come with their place in it.
    pub fn copy_range(
        &mut self,
        range: Range<usize>,
        parts: &[(usize, impl Deref<Target = [u8]>)],
    ) {
        for (at, part) in parts {
            let (from, to) = (range.start.max(*at), range.end.min(at + part.len()));
            if from < to {
                self[from - range.start..to - range.start]
                    .copy_from_slice(&part[from - at..to - at]);
            }
        }
    }

    /// Where kernels find this buffer.
    pub(super) fn device_ptr(&self) -> u64 {
        self.region().device_ptr
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.region().memory
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.region.as_mut().expect("taken only by drop").memory
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.pool.idle.lock().extend(self.region.take());
    }
}
