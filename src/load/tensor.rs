//! A loaded tensor, and the memory that it owns.

use std::fmt;
use std::ops::Range;

use datafusion::common::{Result, exec_err, resources_datafusion_err};
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::device::explain;
use super::{DType, Destination, Element, LoadStats, TensorPlan};
use crate::cuda::{self, Allocation, Device, PinnedPool, Stream};

const DOWNLOAD_SIZE: usize = 8 << 20;

/// A dense row-major array in host or device memory, which is freed with it.
pub struct Tensor {
    plan: TensorPlan,
    storage: Storage,
    stats: LoadStats,
}

enum Storage {
    Host(MmapRaw),
    Device(usize, Allocation),
}

impl Tensor {
    pub(super) async fn load(plan: TensorPlan, device: Option<usize>) -> Result<Self> {
        let len = plan.byte_len();
        let storage = match device {
            Some(ordinal) => {
                let memory = Device::open(ordinal).and_then(|device| Allocation::new(&device, len));
                Storage::Device(ordinal, memory.map_err(explain)?)
            }
            None => {
                let memory = MmapOptions::new().len(len).map_anon().map_err(|error| {
                    resources_datafusion_err!("cannot allocate {len} bytes for the tensor: {error}")
                })?;
                // Faulting small pages in would cost as much as decoding.
                let _ = memory.advise(Advice::HugePage);
                Storage::Host(memory.into())
            }
        };
        // SAFETY: the storage is new, has `len` bytes, and outlives the future that fills it.
        let destination = unsafe {
            match &storage {
                Storage::Host(memory) => Destination::host(memory.as_mut_ptr(), len),
                Storage::Device(ordinal, memory) => {
                    Destination::device(memory.bytes().ptr(), len, *ordinal, None)?
                }
            }
        };
        let stats = plan.fill(destination).await?;
        Ok(Self {
            plan,
            storage,
            stats,
        })
    }

    /// The rows, and the elements in each unless it is a vector.
    pub fn shape(&self) -> &[usize] {
        self.plan.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.plan.dtype()
    }

    /// See [`TensorPlan::key_rows`].
    pub fn key_rows(&self) -> &[Range<usize>] {
        self.plan.key_rows()
    }

    /// What was loaded: also the shape of all ranks' rows, and the conversion warning.
    pub fn plan(&self) -> &TensorPlan {
        &self.plan
    }

    /// Where the rows were decoded.
    pub fn stats(&self) -> LoadStats {
        self.stats
    }

    /// The ordinal of the GPU that holds it, unless the host does.
    pub fn device(&self) -> Option<usize> {
        match self.storage {
            Storage::Host(_) => None,
            Storage::Device(ordinal, _) => Some(ordinal),
        }
    }

    /// The address of the first element, on the host or the device. No work on it is pending, and
    /// it may be written through while nothing borrows the elements.
    pub fn data_ptr(&self) -> *mut u8 {
        match &self.storage {
            Storage::Host(memory) => memory.as_mut_ptr(),
            Storage::Device(_, memory) => {
                std::ptr::without_provenance_mut(memory.bytes().ptr() as usize)
            }
        }
    }

    /// The elements of a tensor on the host.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let len = self.len_as::<T>()?;
        let Storage::Host(memory) = &self.storage else {
            return exec_err!("the tensor is on a GPU; to_vec copies it to the host");
        };
        // SAFETY: the mapping starts on a page and holds `len` elements, of which any bits are one.
        Ok(unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), len) })
    }

    /// A copy of the elements on the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let Storage::Device(_, memory) = &self.storage else {
            return self.as_slice().map(<[T]>::to_vec);
        };
        let mut elements = vec![T::default(); self.len_as::<T>()?];
        // SAFETY: these are the elements' own bytes, and any bits are an element.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(&*elements))
        };
        download(memory, bytes).map_err(explain)?;
        Ok(elements)
    }

    fn len_as<T: Element>(&self) -> Result<usize> {
        if T::DTYPE != self.dtype() {
            return exec_err!("the tensor is {}, not {}", self.dtype(), T::DTYPE);
        }
        Ok(self.shape().iter().product())
    }
}

fn download(from: &Allocation, to: &mut [u8]) -> cuda::Result<()> {
    let mut pinned = PinnedPool::new(from.device(), |_| {}).take(to.len().min(DOWNLOAD_SIZE))?;
    let mut stream = Stream::new(from.device())?;
    for (start, part) in (0..)
        .step_by(DOWNLOAD_SIZE)
        .zip(to.chunks_mut(DOWNLOAD_SIZE))
    {
        stream.download(from.bytes().slice(start..start + part.len()), &mut pinned)?;
        part.copy_from_slice(&pinned[..part.len()]);
    }
    Ok(())
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("shape", &self.shape())
            .field("dtype", &self.dtype())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
