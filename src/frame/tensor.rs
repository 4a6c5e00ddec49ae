//! Takes a tensor as a column: its first dimension is the rows, and each further one a list.

use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, make_array};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::array::{DeviceArray, Values};
use super::dlpack::DLDataType;
use super::{Column, Frame, Owner};
use crate::cuda::{Device, Fence, ForeignMemory};

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// In memory that the CPU reads.
    Host,
    /// On the GPU that the driver names for its address.
    Device {
        /// The `CUstream` whose queued work must end before the tensor is touched, if any. 1 and 2
        /// are the legacy and the per-thread default stream.
        stream: Option<usize>,
    },
}

/// A tensor as DLPack and `__cuda_array_interface__` describe it.
#[derive(Clone, Debug)]
pub struct RawTensor {
    /// Of its first item.
    pub address: u64,
    /// The type of an item.
    pub dtype: DLDataType,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// In bytes; `None` for row-major order.
    pub strides: Option<Vec<isize>>,
    /// Where the address points.
    pub place: Place,
}

impl RawTensor {
    /// Its bytes. Fails unless they are one row-major block.
    pub fn contiguous_size(&self) -> Result<usize> {
        let mut size = self.dtype.size();
        for (dimension, length) in self.shape.iter().enumerate().rev() {
            let stride = self
                .strides
                .as_ref()
                .map_or(Some(&(size as isize)), |strides| strides.get(dimension))
                .copied();
            if stride != Some(size as isize) && *length > 1 && !self.shape.contains(&0) {
                return exec_err!(
                    "it is strided or transposed; pass tensor.contiguous() or ascontiguousarray(array)"
                );
            }
            size = size
                .checked_mul(*length)
                .ok_or_else(|| exec_datafusion_err!("its shape is too large"))?;
        }
        Ok(size)
    }

    /// The GPU that holds it, as the driver says; `None` on the host or with no items.
    pub fn ordinal(&self) -> Result<Option<usize>> {
        match (self.place, self.contiguous_size()?) {
            (Place::Host, _) | (_, 0) => Ok(None),
            (_, size) => Ok(Some(ForeignMemory::describe(self.address, size)?.ordinal)),
        }
    }

    /// The type and length of each node, from the items up to the rows.
    fn nodes(&self) -> Result<Vec<(DataType, usize)>> {
        if self.shape.is_empty() {
            return exec_err!("it is one value, and a column needs a dimension");
        }
        let mut nodes = vec![(self.dtype.to_arrow()?, self.shape.iter().product())];
        for dimension in (1..self.shape.len()).rev() {
            let Ok(width @ 1..) = i32::try_from(self.shape[dimension]) else {
                return exec_err!("its rows must have 1 to {} items", i32::MAX);
            };
            let items = nodes[nodes.len() - 1].0.clone();
            nodes.push((
                DataType::new_fixed_size_list(items, width, true),
                self.shape[..dimension].iter().product(),
            ));
        }
        Ok(nodes)
    }

    fn on_device(&self) -> Result<DeviceArray> {
        let mut below = None;
        for (data_type, len) in self.nodes()? {
            let (layout, values) = match below {
                None => (Values::Fixed(self.dtype.size()), self.address),
                Some(_) => (Values::None, 0),
            };
            below = Some(DeviceArray::new(
                data_type,
                layout,
                (0, len),
                [0, values, 0],
                Vec::from_iter(below),
            )?);
        }
        Ok(below.expect("there is a node for the items"))
    }

    fn on_host(&self, bytes: Buffer) -> Result<ArrayRef> {
        let mut below = None;
        for (data_type, len) in self.nodes()? {
            let node = ArrayData::builder(data_type.clone())
                .len(len)
                .align_buffers(true);
            let node = match below {
                Some(items) => node.add_child_data(items),
                None if data_type == DataType::Boolean => {
                    node.add_buffer(bytes.iter().map(|byte| *byte != 0).collect())
                }
                None => node.add_buffer(bytes.clone()),
            };
            below = Some(node.build()?);
        }
        Ok(make_array(below.expect("there is a node for the items")))
    }
}

impl Frame {
    /// Adds a tensor as a column, with no copy. A matrix gives a list in each row. A strided tensor
    /// is refused.
    ///
    /// Call it on the producer's thread, which a default stream may depend on.
    ///
    /// # Safety
    /// The tensor's memory is valid while `owner` lives, and its stream is live.
    pub unsafe fn push_tensor(
        &mut self,
        name: &str,
        tensor: &RawTensor,
        owner: Owner,
    ) -> Result<()> {
        let import = || {
            let size = tensor.contiguous_size()?;
            let Place::Device { stream } = tensor.place else {
                let owner = Arc::new(AssertUnwindSafe(owner));
                let bytes = match NonNull::new(tensor.address as *mut u8) {
                    // SAFETY: the caller vouches for the bytes, and the buffer keeps their owner.
                    Some(first) => unsafe { Buffer::from_custom_allocation(first, size, owner) },
                    None => Buffer::default(),
                };
                let array = tensor.on_host(bytes)?;
                return Ok((array.data_type().clone(), Column::Host(array)));
            };
            let array = tensor.on_device()?;
            if let Some((ordinal, stream)) = array.ordinal().zip(stream) {
                // SAFETY: the caller vouches for the stream.
                self.fences
                    .push(unsafe { Fence::after_stream(&Device::open(ordinal)?, stream) }?);
            }
            self.owners.push(owner);
            Ok((array.data_type.clone(), Column::Device(array)))
        };
        let imported: Result<_> = import();
        let (data_type, column) =
            imported.map_err(|error| error.context(format!("column '{name}'")))?;
        self.push(Field::new(name, data_type, true), column)
    }
}
