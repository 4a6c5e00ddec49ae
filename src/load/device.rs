//! Decodes pages on a GPU, and converts values into a tensor there.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use parking_lot::Mutex;

use super::DType;
use super::plan::Layout;
use super::target::Elements;
use crate::cuda::abi::*;
use crate::cuda::{Buffer, CudaError, Device, DevicePool, Fence, Lane, PinnedPool, Result};
use crate::decode::{block_size, decode};
use crate::pages::{ColumnPages, Unit};

/// For all threads together, and taken on demand.
const SCRATCH_LIMIT: usize = 1 << 30;
/// A unit that costs more has a huge page, which the host decodes.
const LARGEST_UNIT: usize = 32 << 20;
const UPLOAD_SIZE: usize = 1 << 20;

/// The sink's advice on a full device does not apply to a load.
pub fn explain(error: CudaError) -> DataFusionError {
    match error {
        CudaError::OutOfMemory { .. } => DataFusionError::ResourcesExhausted(error.to_string()),
        other => other.into(),
    }
}

pub struct DeviceTarget {
    idle: Mutex<Vec<Lane>>,
    pool: Arc<DevicePool>,
    pinned: Arc<PinnedPool>,
    pub for_shelves: Arc<PinnedPool>,
    tensor: Buffer<u8>,
    dtype: DType,
    fence: Option<Fence>,
}

impl DeviceTarget {
    pub fn new(
        device: Arc<Device>,
        tensor: Buffer<u8>,
        dtype: DType,
        fence: Option<Fence>,
    ) -> Self {
        Self {
            idle: Mutex::default(),
            pinned: PinnedPool::new(&device, |_| {}),
            for_shelves: PinnedPool::new(&device, |_| {}),
            pool: DevicePool::new(device, SCRATCH_LIMIT),
            tensor,
            dtype,
            fence,
        }
    }

    pub fn writer(&self) -> Result<DeviceWriter<'_>> {
        let idle = self.idle.lock().pop();
        let lane = idle.map_or_else(|| self.new_lane(), Ok)?;
        Ok(DeviceWriter { target: self, lane })
    }

    fn new_lane(&self) -> Result<Lane> {
        let mut lane = Lane::new(&self.pool, &self.pinned)?;
        if let Some(fence) = &self.fence {
            lane.wait_for(fence)?;
        }
        Ok(lane)
    }

    /// The arguments for `count` values, once their elements are known to be in the tensor.
    fn placing(
        &self,
        from: DType,
        count: usize,
        elements: Elements,
        misfit: Buffer<u64>,
    ) -> PlaceElementsArgs {
        elements.bytes(count, self.dtype, self.tensor.len());
        PlaceElementsArgs {
            tensor: self.tensor.ptr(),
            misfit: misfit.ptr(),
            from: number_type(from),
            to: number_type(self.dtype),
            first: elements.first as u64,
            stride: elements.stride as u64,
            count: count as u64,
            ..Default::default()
        }
    }
}

pub struct Outcome {
    pub is_damaged: bool,
    pub misfit: Option<usize>,
}

pub struct DeviceWriter<'a> {
    target: &'a DeviceTarget,
    lane: Lane,
}

impl DeviceWriter<'_> {
    /// Uploads values. Returns the first element whose value does not fit.
    pub fn put(
        &mut self,
        from: DType,
        values: &[u8],
        mut elements: Elements,
    ) -> Result<Option<usize>> {
        let DeviceTarget { tensor, dtype, .. } = *self.target;
        if from == dtype && elements.stride == 1 {
            let range = elements.bytes(values.len() / from.size(), dtype, tensor.len());
            self.lane.upload_bulk(&[(0, values)], tensor.slice(range))?;
            return Ok(None);
        }
        let misfit = self.lane.filled(1, u8::MAX)?;
        for part in values.chunks(UPLOAD_SIZE) {
            let count = part.len() / from.size();
            let args = self.target.placing(from, count, elements, misfit);
            self.lane.scoped(|lane| {
                let values = lane.alloc(part.len())?;
                lane.upload_bulk(&[(0, part)], values)?;
                lane.launch_threads(
                    count,
                    PlaceElementsArgs {
                        values: values.ptr(),
                        ..args
                    },
                )
            })?;
            elements.first += count * elements.stride;
        }
        let misfit = self.read_misfit(misfit)?;
        self.lane.clear().map(|()| misfit)
    }

    /// `None` if the unit needs more scratch than there is.
    pub fn decode(
        &mut self,
        unit: &Unit,
        layout: &Layout,
        first: usize,
    ) -> Result<Option<Outcome>> {
        if unit.columns.iter().map(ColumnPages::cost).sum::<usize>() > LARGEST_UNIT {
            return Ok(None);
        }
        let outcome = self.decode_and_place(unit, layout, first);
        self.lane.clear()?;
        match outcome {
            Err(CudaError::OutOfMemory { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    fn decode_and_place(&mut self, unit: &Unit, layout: &Layout, first: usize) -> Result<Outcome> {
        let block = self.lane.alloc(block_size(unit))?;
        let decoded = decode(&mut self.lane, unit, block)?;
        let misfit = self.lane.filled(1, u8::MAX)?;
        let stride = layout.columns.len();
        let count = (unit.rows.end - unit.rows.start) as usize * layout.width / stride;
        for (index, (column, arrays)) in layout.columns.iter().zip(&decoded.columns).enumerate() {
            let elements = Elements {
                first: first + index,
                stride,
            };
            let mut args = self.target.placing(column.dtype, count, elements, misfit);
            let (root, first_row) = (arrays[0].values, u64::from(arrays[0].first_row));
            (args.values, args.skipped) = match arrays.get(1) {
                Some(items) => (items.values, root + first_row * size_of::<u32>() as u64),
                None => (root + first_row * column.dtype.size() as u64, 0),
            };
            self.lane.launch_threads(count, args)?;
        }
        Ok(Outcome {
            misfit: self.read_misfit(misfit)?,
            is_damaged: self.lane.download(decoded.faults)?[0] > 0,
        })
    }

    fn read_misfit(&mut self, misfit: Buffer<u64>) -> Result<Option<usize>> {
        let element = self.lane.download(misfit)?[0];
        Ok((element != u64::MAX).then_some(element as usize))
    }

    pub fn finish(mut self) -> Result<()> {
        self.lane.wait()?;
        self.target.idle.lock().push(self.lane);
        Ok(())
    }
}

fn number_type(dtype: DType) -> NumberType {
    use DType::*;
    let kind = match dtype {
        Int8 | Int16 | Int32 | Int64 => NUMBER_SIGNED,
        UInt8 | UInt16 | UInt32 | UInt64 => NUMBER_UNSIGNED,
        Float16 | Float32 | Float64 => NUMBER_FLOAT,
        BFloat16 => NUMBER_BFLOAT,
    };
    NumberType {
        kind,
        size: dtype.size() as u32,
    }
}
