//! The memory that a load fills, and one job's way of writing to it.

use std::sync::Arc;

use datafusion::common::{Result, exec_err, plan_err};
use parking_lot::Mutex;

use super::DType;
use super::convert::convert;
use super::device::{DeviceTarget, DeviceWriter, explain};
use super::plan::Layout;
use crate::cuda::{Buffer, Device, Fence, ForeignMemory, Shelf};
use crate::pages::Unit;

/// Where the rows of a load were decoded. Those of binary files count for the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadStats {
    /// Rows whose pages went to the GPU still encoded.
    pub gpu_rows: usize,
    /// The other rows.
    pub host_rows: usize,
}

/// Memory of the caller's for [`TensorPlan::fill`](super::TensorPlan::fill).
pub struct Destination(Memory<(Buffer<u8>, Arc<Device>)>, Option<Fence>);

enum Memory<OnDevice> {
    Host { address: usize, len: usize },
    Device(OnDevice),
}

impl Destination {
    /// Host memory at any alignment.
    ///
    /// # Safety
    /// The `len` bytes at `ptr` must be writable, and used by nothing else until the future that
    /// fills them has ended or been dropped.
    pub unsafe fn host(ptr: *mut u8, len: usize) -> Self {
        Self(
            Memory::Host {
                address: ptr.expose_provenance(),
                len,
            },
            None,
        )
    }

    /// Memory of the GPU `ordinal`; the driver is asked whether it is. The load first waits for
    /// the work that is now queued on `stream`, which is a `CUstream`, or 1 or 2 for the legacy or
    /// this thread's default stream.
    ///
    /// # Safety
    /// As for [`host`](Self::host), apart from the work on `stream`, which must be live.
    pub unsafe fn device(
        ptr: u64,
        len: usize,
        ordinal: usize,
        stream: Option<usize>,
    ) -> Result<Self> {
        let device = Device::open(ordinal).map_err(explain)?;
        // An empty array often has no address.
        if len == 0 {
            return Ok(Self(Memory::Device((Buffer::default(), device)), None));
        }
        let memory = ForeignMemory::describe(ptr, len).map_err(explain)?;
        if memory.ordinal != ordinal {
            return plan_err!(
                "the destination is on GPU {}, not on GPU {ordinal}",
                memory.ordinal
            );
        }
        // SAFETY: the caller vouches for the stream.
        let fence = stream.map(|stream| unsafe { Fence::after_stream(&device, stream) });
        Ok(Self(
            Memory::Device((memory.bytes, device)),
            fence.transpose().map_err(explain)?,
        ))
    }

    pub(super) fn len(&self) -> usize {
        match &self.0 {
            Memory::Host { len, .. } => *len,
            Memory::Device((bytes, _)) => bytes.len(),
        }
    }
}

/// Every `stride`th element of the tensor, from `first`.
#[derive(Clone, Copy)]
pub struct Elements {
    pub first: usize,
    pub stride: usize,
}

impl Elements {
    /// The bytes from the first of `count` elements to the last, which must be among `len`.
    pub fn bytes(self, count: usize, dtype: DType, len: usize) -> std::ops::Range<usize> {
        let end = (self.first + (count - 1) * self.stride + 1) * dtype.size();
        assert!(end <= len, "a job writes only its own rows");
        self.first * dtype.size()..end
    }
}

pub struct Target {
    memory: Memory<DeviceTarget>,
    dtype: DType,
    stats: Mutex<LoadStats>,
}

impl Target {
    pub fn new(Destination(memory, fence): Destination, dtype: DType) -> Result<Self> {
        let memory = match memory {
            Memory::Host {
                address: 0,
                len: 1..,
            } => return exec_err!("the destination is a null pointer"),
            Memory::Host { address, len } => Memory::Host { address, len },
            Memory::Device((bytes, _)) if bytes.ptr() % dtype.size() as u64 != 0 => {
                return plan_err!("the destination's address is not aligned for {dtype}");
            }
            Memory::Device((bytes, device)) => {
                Memory::Device(DeviceTarget::new(device, bytes, dtype, fence))
            }
        };
        Ok(Self {
            memory,
            dtype,
            stats: Mutex::default(),
        })
    }

    pub fn stats(&self) -> LoadStats {
        *self.stats.lock()
    }

    pub fn shelf(&self) -> Option<Shelf> {
        match &self.memory {
            Memory::Host { .. } => None,
            Memory::Device(device) => Some(Shelf::new(&device.for_shelves)),
        }
    }

    /// For one job, which must keep to rows that no other has.
    pub fn writer(&self) -> Result<Writer<'_>> {
        let memory = match &self.memory {
            &Memory::Host { address, len } => Memory::Host { address, len },
            Memory::Device(device) => Memory::Device(device.writer().map_err(explain)?),
        };
        Ok(Writer {
            target: self,
            memory,
            misfit: None,
        })
    }
}

/// Its writes are over once it is finished or dropped.
pub struct Writer<'a> {
    target: &'a Target,
    memory: Memory<DeviceWriter<'a>>,
    misfit: Option<usize>,
}

impl Writer<'_> {
    /// Converts values that are on the host.
    pub fn put(&mut self, from: DType, values: &[u8], elements: Elements) -> Result<()> {
        let (to, count) = (self.target.dtype, values.len() / from.size());
        let misfit = match &mut self.memory {
            _ if count == 0 => None,
            Memory::Host { address, len } => {
                let range = elements.bytes(count, to, *len);
                let start = std::ptr::with_exposed_provenance_mut(*address + range.start);
                // SAFETY: the range is inside the destination, which is the load's alone while
                // jobs run, and inside this job's rows.
                let out = unsafe { std::slice::from_raw_parts_mut(start, range.len()) };
                let index = convert((from, values), (to, out), elements.stride).err();
                index.map(|index| elements.first + index * elements.stride)
            }
            Memory::Device(device) => device.put(from, values, elements).map_err(explain)?,
        };
        self.note(misfit);
        Ok(())
    }

    /// Decodes checked rows into the elements from `first`, or returns false if the host must.
    pub fn decode_on_device(&mut self, unit: &Unit, layout: &Layout, first: usize) -> Result<bool> {
        let Memory::Device(device) = &mut self.memory else {
            return Ok(false);
        };
        let Some(outcome) = device.decode(unit, layout, first).map_err(explain)? else {
            return Ok(false);
        };
        if outcome.is_damaged {
            return exec_err!("a page has an index that its dictionary lacks");
        }
        self.note(outcome.misfit);
        self.target.stats.lock().gpu_rows += (unit.rows.end - unit.rows.start) as usize;
        Ok(true)
    }

    pub fn count_host_rows(&self, rows: usize) {
        self.target.stats.lock().host_rows += rows;
    }

    fn note(&mut self, misfit: Option<usize>) {
        self.misfit = self.misfit.into_iter().chain(misfit).min();
    }

    /// The first element whose value did not fit the dtype.
    pub fn misfit(&self) -> Option<usize> {
        self.misfit
    }

    pub fn finish(self) -> Result<()> {
        match self.memory {
            Memory::Host { .. } => Ok(()),
            Memory::Device(device) => device.finish().map_err(explain),
        }
    }
}
