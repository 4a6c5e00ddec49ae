//! Device memory: slabs from a pool with a hard cap, cut up by arenas.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;

use super::abi::Span;
use super::{CudaError, Device, Result};

/// Every buffer starts on, and is padded to, a multiple of this, so kernels may read whole vectors.
const ALIGNMENT: usize = 16;

/// The driver gives whole pages to an allocation of more than half a page.
const DEVICE_PAGE: usize = 2 << 20;
/// One part in this many of a limit is left for the driver's page tables and part-used pages.
const DRIVER_SHARE: usize = 64;

/// Gives every buffer an allocation of its own, so that a memory checker sees each one's bounds.
static EXACT: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("GPU_SINK_EXACT_ALLOCATIONS").is_some());

/// An array on the device. It owns nothing: its arena does.
#[derive(Debug)]
pub struct Buffer<T> {
    ptr: u64,
    len: usize,
    item: PhantomData<T>,
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Buffer<T> {}

/// No array: a null pointer to kernels.
impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self::at(0, 0)
    }
}

impl<T> Buffer<T> {
    pub(super) fn at(ptr: u64, len: usize) -> Self {
        Self {
            ptr,
            len,
            item: PhantomData,
        }
    }

    pub fn ptr(self) -> u64 {
        self.ptr
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self::at(
            self.ptr + (range.start * size_of::<T>()) as u64,
            range.len(),
        )
    }

    /// The address of one item.
    pub fn item(self, index: usize) -> u64 {
        self.slice(index..index).ptr
    }

    pub fn bytes(self) -> Buffer<u8> {
        Buffer::at(self.ptr, self.len * size_of::<T>())
    }

    pub fn span(self) -> Span {
        Span {
            data: self.ptr,
            size: self.bytes().len as u64,
        }
    }
}

impl Device {
    pub(super) fn allocate(&self, size: usize) -> Result<Option<Buffer<u8>>> {
        let (mut ptr, mut status) = (0, CUresult::CUDA_SUCCESS);
        let outcome = self.call("cuMemAlloc", || {
            // SAFETY: the pointer is to a local.
            status = unsafe { sys::cuMemAlloc_v2(&mut ptr, size) };
            status
        });
        match status {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            _ => outcome.map(|()| Some(Buffer::at(ptr, size))),
        }
    }

    pub(super) fn free(&self, slab: Buffer<u8>) {
        // SAFETY: the slab is a whole allocation from `allocate`. Only a lost device fails here.
        let _ = self.call("cuMemFree", || unsafe { sys::cuMemFree_v2(slab.ptr) });
    }
}

/// Takes device memory on demand up to a cap, reuses it, and frees it all when dropped.
pub struct DevicePool {
    device: Arc<Device>,
    limit: usize,
    slab_size: usize,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    idle: Vec<Buffer<u8>>,
    allocated: usize,
    peak: usize,
}

impl DevicePool {
    pub fn new(device: Arc<Device>, limit: usize) -> Arc<Self> {
        // Few enough allocations to be cheap, small enough that their unused ends do not matter.
        let slab_size = if *EXACT {
            0
        } else {
            1 << (limit / 32).clamp(1, 64 << 20).ilog2()
        };
        Arc::new(Self {
            device,
            limit: limit - limit / DRIVER_SHARE,
            slab_size,
            state: Mutex::default(),
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn peak(&self) -> usize {
        self.state.lock().peak
    }

    /// Fails unless `headroom` more bytes could be had afterwards.
    fn take(&self, least: usize, slab_size: usize, headroom: usize) -> Result<Buffer<u8>> {
        // Sizes are rounded to a few classes, so that slabs fit later requests.
        let size = match least.max(slab_size) {
            size if *EXACT => size,
            size if size > DEVICE_PAGE / 2 => {
                size.next_multiple_of(DEVICE_PAGE.max(1 << (size.ilog2() - 4)))
            }
            // These share a page, and fill it.
            size => size.next_power_of_two(),
        };
        let mut state = self.state.lock();
        if headroom > 0 {
            let idle: usize = state.idle.iter().map(|slab| slab.len).sum();
            let wanted = (size + headroom).saturating_sub(idle);
            if wanted > 0 && wanted > (self.limit - state.allocated).min(self.device.free_memory()?)
            {
                return Err(CudaError::OutOfMemory { requested: least });
            }
        }
        let fits = |index: &usize| (size..=size + size / 2).contains(&state.idle[*index].len);
        if let Some(best) = (0..state.idle.len())
            .filter(fits)
            .min_by_key(|&i| state.idle[i].len)
        {
            return Ok(state.idle.swap_remove(best));
        }
        loop {
            if state.allocated + size <= self.limit
                && let Some(slab) = self.device.allocate(size)?
            {
                state.allocated += size;
                state.peak = state.peak.max(state.allocated);
                return Ok(slab);
            }
            let idle = state
                .idle
                .pop()
                .ok_or(CudaError::OutOfMemory { requested: least })?;
            state.allocated -= idle.len;
            self.device.free(idle);
        }
    }

    fn give_back(&self, slab: Buffer<u8>) {
        let mut state = self.state.lock();
        if *EXACT {
            state.allocated -= slab.len;
            self.device.free(slab);
        } else {
            state.idle.push(slab);
        }
    }
}

impl Drop for DevicePool {
    fn drop(&mut self) {
        for slab in std::mem::take(&mut self.state.get_mut().idle) {
            self.device.free(slab);
        }
    }
}

/// Hands out buffers that die together. Work that uses them must be over before it is dropped.
pub struct Arena {
    pool: Arc<DevicePool>,
    slab_size: usize,
    /// Each slab, with the bytes of it that are in use.
    slabs: Vec<(Buffer<u8>, usize)>,
}

/// How full an arena was at some time.
pub struct Mark(Vec<usize>);

impl Arena {
    /// Older slabs are taken as full, which keeps an allocation's cost flat.
    const OPEN_SLABS: usize = 16;

    /// For scratch, where small slabs leave little unused.
    pub fn new(pool: &Arc<DevicePool>) -> Self {
        Self {
            pool: Arc::clone(pool),
            slab_size: pool.slab_size / 8,
            slabs: Vec::new(),
        }
    }

    /// For many buffers of some megabytes.
    pub fn for_bulk(pool: &Arc<DevicePool>) -> Self {
        Self {
            pool: Arc::clone(pool),
            slab_size: pool.slab_size,
            slabs: Vec::new(),
        }
    }

    /// For one buffer, which gets a slab of about its own size.
    pub fn exact(pool: &Arc<DevicePool>) -> Self {
        Self {
            pool: Arc::clone(pool),
            slab_size: 0,
            slabs: Vec::new(),
        }
    }

    /// What it has taken from the pool.
    pub fn size(&self) -> usize {
        self.slabs.iter().map(|(slab, _)| slab.len).sum()
    }

    pub fn alloc<T>(&mut self, len: usize) -> Result<Buffer<T>> {
        self.alloc_leaving(len, 0)
    }

    /// Fails rather than leave the pool, or the device, with less than `headroom` bytes.
    pub fn alloc_leaving<T>(&mut self, len: usize, headroom: usize) -> Result<Buffer<T>> {
        let size = (len * size_of::<T>()).max(1).next_multiple_of(ALIGNMENT);
        let open = self.slabs.len().saturating_sub(Self::OPEN_SLABS)..self.slabs.len();
        let room = |index: &usize| self.slabs[*index].0.len - self.slabs[*index].1;
        let index = match open.filter(|i| room(i) >= size && !*EXACT).min_by_key(room) {
            Some(index) => index,
            None => {
                self.slabs
                    .push((self.pool.take(size, self.slab_size, headroom)?, 0));
                self.slabs.len() - 1
            }
        };
        let (slab, used) = &mut self.slabs[index];
        *used += size;
        Ok(Buffer::at(slab.item(*used - size), len))
    }

    pub(super) fn mark(&self) -> Mark {
        Mark(self.slabs.iter().map(|(_, used)| *used).collect())
    }

    /// Makes the buffers handed out since `mark` available again, to this arena alone.
    pub(super) fn rewind(&mut self, mark: Mark) {
        for (index, (_, used)) in self.slabs.iter_mut().enumerate() {
            *used = mark.0.get(index).copied().unwrap_or(0);
        }
    }

    pub(super) fn clear(&mut self) {
        for (slab, _) in self.slabs.drain(..) {
            self.pool.give_back(slab);
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.clear();
    }
}
