//! Copies rows of a device array to the host: for keys, and for whatever the CPU has to encode.

use std::ops::Range;

use datafusion::arrow::array::{ArrayData, ArrayRef, make_array, new_empty_array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::{Result, exec_err};

use super::array::{DeviceArray, Values};
use crate::cuda::ForeignMemory;

fn read(address: u64, bytes: Range<usize>) -> Result<Buffer> {
    let mut buffer = MutableBuffer::from_len_zeroed(bytes.len());
    if !bytes.is_empty() {
        ForeignMemory::describe(address + bytes.start as u64, bytes.len())?.read(&mut buffer)?;
    }
    Ok(buffer.into())
}

fn read_bits(address: u64, bits: Range<usize>) -> Result<Buffer> {
    let bytes = read(address, bits.start / 8..bits.end.div_ceil(8))?;
    Ok(BooleanBuffer::new(bytes, bits.start % 8, bits.len()).sliced())
}

/// The offsets counted from their first, and what they span.
fn rebase<O: ArrowNativeType + std::ops::Sub<Output = O>>(
    offsets: &Buffer,
) -> Result<(Buffer, Range<usize>)> {
    let offsets = offsets.typed_data::<O>();
    let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
    if first < O::default() || !offsets.is_sorted() {
        return exec_err!("the offsets of an array on the GPU are out of order");
    }
    Ok((
        offsets.iter().map(|offset| *offset - first).collect(),
        first.as_usize()..last.as_usize(),
    ))
}

impl DeviceArray {
    pub fn download(&self, start: usize, count: usize) -> Result<ArrayRef> {
        if count == 0 {
            return Ok(new_empty_array(&self.data_type));
        } else if start + count > self.len {
            return exec_err!("the offsets of an array on the GPU pass the end of its items");
        }
        let rows = self.offset + start..self.offset + start + count;
        let values = self.values.map_or(0, |values| values.bytes.ptr());
        let (mut buffers, mut items) = (Vec::new(), rows.clone());
        match self.layout {
            Values::None => {}
            Values::Bits => buffers.push(read_bits(values, rows.clone())?),
            Values::Fixed(_) if self.has_bytes_for_booleans() => {
                buffers.push(
                    read(values, rows.clone())?
                        .iter()
                        .map(|byte| *byte != 0)
                        .collect(),
                );
            }
            Values::Fixed(size) => buffers.push(read(values, rows.start * size..rows.end * size)?),
            Values::Offsets(size) => {
                let offsets = read(values, rows.start * size..(rows.end + 1) * size)?;
                let (offsets, spanned) = if size == 4 {
                    rebase::<i32>(&offsets)?
                } else {
                    rebase::<i64>(&offsets)?
                };
                buffers.push(offsets);
                if self.children.is_empty() {
                    buffers.push(read(self.data, spanned.clone())?);
                }
                items = spanned;
            }
        }
        let child = |child: &Self| {
            let items = match self.data_type {
                DataType::FixedSizeList(_, width) => {
                    rows.start * width as usize..rows.end * width as usize
                }
                DataType::Dictionary(..) => 0..child.len,
                _ => items.clone(),
            };
            Ok(child.download(items.start, items.len())?.to_data())
        };
        let validity = self
            .validity
            .map(|bits| read_bits(bits.bytes.ptr(), rows.clone()));
        let data = ArrayData::builder(self.data_type.clone())
            .len(count)
            .null_bit_buffer(validity.transpose()?)
            .buffers(buffers)
            .child_data(self.children.iter().map(child).collect::<Result<_>>()?);
        Ok(make_array(data.build()?))
    }
}
