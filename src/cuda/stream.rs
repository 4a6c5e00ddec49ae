//! An ordered queue of copies and launches.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cudarc::driver::sys;

use super::{Buffer, Device, Fence, Kernel, Pinned, Result};

/// Most waits are over sooner than a sleeping thread is woken.
const SHORT_WAIT: Duration = Duration::from_micros(150);

pub struct Stream {
    device: Arc<Device>,
    handle: sys::CUstream,
    /// Waiting on this event sleeps, where waiting on the stream would spin on a core.
    event: sys::CUevent,
    /// Whether the event follows all queued work.
    is_recorded: bool,
    /// Sources of queued uploads, kept out of reach until the next wait.
    uploading: Vec<Pinned>,
    shared: Vec<Bytes>,
}

// SAFETY: streams and events may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let mut stream = Self {
            device: Arc::clone(device),
            handle: null_mut(),
            event: null_mut(),
            is_recorded: true,
            uploading: Vec::new(),
            shared: Vec::new(),
        };
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let sleeping = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointers are to fields of a local.
        unsafe {
            device.call("cuStreamCreate", || {
                sys::cuStreamCreate(&mut stream.handle, non_blocking)
            })?;
            device.call("cuEventCreate", || {
                sys::cuEventCreate(&mut stream.event, sleeping)
            })?;
        }
        Ok(stream)
    }

    pub fn launch<K: Kernel>(&mut self, blocks: usize, mut args: K) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        self.is_recorded = false;
        let function = self.device.function(K::NAME)?;
        let mut params = [(&raw mut args).cast()];
        let (blocks, params) = (blocks as u32, params.as_mut_ptr());
        // SAFETY: the kernel takes one `K`, from the same header; the driver copies it now.
        self.device.call(K::NAME, || unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                K::THREADS,
                1,
                1,
                0,
                self.handle,
                params,
                null_mut(),
            )
        })
    }

    pub fn fill(&mut self, bytes: Buffer<u8>, value: u8) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.is_recorded = false;
        // SAFETY: only device memory is touched.
        self.device.call("cuMemsetD8Async", || unsafe {
            sys::cuMemsetD8Async(bytes.ptr(), value, bytes.len(), self.handle)
        })
    }

    /// Queues a copy that fills `to`. The next `wait` hands `from` back.
    pub fn upload(&mut self, from: Pinned, to: Buffer<u8>) -> Result<()> {
        let source = from[..to.len()].as_ptr();
        self.uploading.push(from);
        // SAFETY: the source is long enough, and `uploading` holds it until the copy is done.
        unsafe { self.copy_from(source, to) }?;
        // Recorded now, the event has long passed when the buffer is wanted again.
        self.record()
    }

    /// Queues a copy that fills `to`, from bytes that a `Shelf` keeps.
    pub fn upload_shelved(&mut self, from: &Bytes, to: Buffer<u8>) -> Result<()> {
        self.shared.push(from.clone());
        // SAFETY: the source is long enough, and `shared` holds it until the copy is done.
        unsafe { self.copy_from(from[..to.len()].as_ptr(), to) }
    }

    /// # Safety
    /// `source` must have the bytes for `to` until the next wait is over.
    unsafe fn copy_from(&mut self, source: *const u8, to: Buffer<u8>) -> Result<()> {
        self.is_recorded = false;
        // SAFETY: the caller's promise.
        self.device.call("cuMemcpyHtoDAsync", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.ptr(), source.cast(), to.len(), self.handle)
        })
    }

    /// Copies `from` to the start of `to`, and waits for it.
    pub fn download(&mut self, from: Buffer<u8>, to: &mut Pinned) -> Result<()> {
        let target = to[..from.len()].as_mut_ptr();
        self.is_recorded = false;
        // SAFETY: the target is long enough, and stays borrowed until the wait is over.
        self.device.call("cuMemcpyDtoHAsync", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(target.cast(), from.ptr(), from.len(), self.handle)
        })?;
        self.wait().map(drop)
    }

    /// Makes work that is queued from now on wait for `fence`. The host does not wait.
    pub fn wait_for(&mut self, fence: &Fence) -> Result<()> {
        self.is_recorded = false;
        // SAFETY: the handle is this stream's own.
        unsafe { fence.hold_back(self.handle) }
    }

    fn record(&mut self) -> Result<()> {
        // SAFETY: both handles are this stream's own.
        self.device.call("cuEventRecord", || unsafe {
            sys::cuEventRecord(self.event, self.handle)
        })?;
        self.is_recorded = true;
        Ok(())
    }

    /// Waits for all queued work, and returns the buffers that were being uploaded.
    pub fn wait(&mut self) -> Result<Vec<Pinned>> {
        if !self.is_recorded {
            self.record()?;
        }
        let began = Instant::now();
        // SAFETY: the event is this stream's own.
        self.device.call("cuEventSynchronize", || unsafe {
            while sys::cuEventQuery(self.event) == sys::CUresult::CUDA_ERROR_NOT_READY
                && began.elapsed() < SHORT_WAIT
            {
                std::thread::yield_now();
            }
            sys::cuEventSynchronize(self.event)
        })?;
        self.shared.clear();
        Ok(std::mem::take(&mut self.uploading))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: each handle was created by `new` and is destroyed once. A device that fails
        // these calls runs nothing any more.
        unsafe {
            if !self.event.is_null() {
                let _ = self.wait();
                let _ = self
                    .device
                    .call("cuEventDestroy", || sys::cuEventDestroy_v2(self.event));
            }
            if !self.handle.is_null() {
                let _ = self
                    .device
                    .call("cuStreamDestroy", || sys::cuStreamDestroy_v2(self.handle));
            }
        }
    }
}
