//! An Arrow array whose buffers are another library's device memory.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use crate::cuda::{ForeignMemory, abi};

/// What the second buffer of a type holds.
#[derive(Clone, Copy)]
pub enum Values {
    None,
    Bits,
    /// Values or dictionary keys of this size.
    Fixed(usize),
    Offsets(usize),
}

impl Values {
    pub fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        Ok(match data_type {
            Null | Struct(_) | FixedSizeList(..) => Self::None,
            Boolean => Self::Bits,
            Utf8 | Binary | List(_) | Map(..) => Self::Offsets(4),
            LargeUtf8 | LargeBinary | LargeList(_) => Self::Offsets(8),
            FixedSizeBinary(size) => Self::Fixed(*size as usize),
            Dictionary(keys, _) => Self::of(keys)?,
            other => match other.primitive_width() {
                Some(size) => Self::Fixed(size),
                None => return exec_err!("{other} cannot be read from a GPU; copy it to the host"),
            },
        })
    }
}

pub struct DeviceArray {
    pub data_type: DataType,
    pub layout: Values,
    pub offset: usize,
    pub len: usize,
    /// Absent when nothing is NULL.
    pub validity: Option<ForeignMemory>,
    pub values: Option<ForeignMemory>,
    /// The address of string bytes, whose size only the offsets tell.
    pub data: u64,
    /// A dictionary's values count as its child.
    pub children: Vec<DeviceArray>,
}

impl DeviceArray {
    /// Checks that the validity and values at these addresses are device memory, long enough and
    /// aligned. Offsets and keys are the producer's word, as in any Arrow import.
    pub fn new(
        data_type: DataType,
        layout: Values,
        (offset, len): (usize, usize),
        [validity, values, data]: [u64; 3],
        children: Vec<Self>,
    ) -> Result<Self> {
        let end = offset.saturating_add(len);
        let (size, alignment) = match layout {
            Values::None => (0, 1),
            Values::Bits => (end.div_ceil(8), 1),
            Values::Fixed(size) if matches!(data_type, DataType::FixedSizeBinary(_)) => {
                (end.saturating_mul(size), 1)
            }
            Values::Fixed(size) => (end.saturating_mul(size), size.min(8)),
            Values::Offsets(size) => (end.saturating_add(1).saturating_mul(size), size),
        };
        if !values.is_multiple_of(alignment as u64) {
            return exec_err!("its values do not start on a multiple of {alignment} bytes");
        }
        let least_items = match data_type {
            DataType::Struct(_) => end,
            DataType::FixedSizeList(_, width) => end.saturating_mul(width as usize),
            _ => 0,
        };
        if len > 0 && children.iter().any(|child| child.len < least_items) {
            return exec_err!("it is longer than its children");
        }
        // Kernels number the items of a list from the start of its child.
        if matches!(layout, Values::Offsets(_))
            && children
                .iter()
                .any(|child| child.items() > u32::MAX as usize)
        {
            return exec_err!(
                "its lists have more than {} items; write it in parts",
                u32::MAX
            );
        }
        let memory = |address, size| {
            (len > 0 && size > 0)
                .then(|| ForeignMemory::describe(address, size))
                .transpose()
        };
        Ok(Self {
            validity: memory(validity, if validity == 0 { 0 } else { end.div_ceil(8) })?,
            values: memory(values, size)?,
            data_type,
            layout,
            offset,
            len,
            data,
            children,
        })
    }

    fn memories(&self) -> Vec<ForeignMemory> {
        let below = self.children.iter().flat_map(Self::memories);
        self.validity
            .into_iter()
            .chain(self.values)
            .chain(below)
            .collect()
    }

    /// `None` if it has no bytes.
    pub fn ordinal(&self) -> Option<usize> {
        self.memories().first().map(|memory| memory.ordinal)
    }

    /// Without the bytes of strings.
    pub fn size(&self) -> usize {
        self.memories()
            .iter()
            .map(|memory| memory.bytes.len())
            .sum()
    }

    /// The length of its longest node.
    pub fn items(&self) -> usize {
        self.children
            .iter()
            .map(Self::items)
            .fold(self.len, usize::max)
    }

    /// Adds its nodes as kernels read them, parent first, with row `start` as their first.
    pub fn push_nodes(&self, start: usize, nodes: &mut Vec<abi::Array>) {
        let at = self.offset + start;
        let address = |memory: Option<ForeignMemory>, bytes: usize| {
            memory.map_or(0, |memory| memory.bytes.ptr() + bytes as u64)
        };
        let skipped = match self.layout {
            Values::None => 0,
            Values::Bits => at / 8,
            Values::Fixed(size) | Values::Offsets(size) => at * size,
        };
        nodes.push(abi::Array {
            validity: address(self.validity, at / 8),
            values: address(self.values, skipped),
            data: self.data,
            validity_bit: at as u32 % 8,
            value_bit: at as u32 % 8,
            is_unpacked: self.has_bytes_for_booleans().into(),
            ..Default::default()
        });
        let first_item = match self.data_type {
            DataType::Struct(_) => at,
            DataType::FixedSizeList(_, width) => at * width as usize,
            _ => 0,
        };
        self.children
            .iter()
            .for_each(|child| child.push_nodes(first_item, nodes));
    }

    /// As in tensors.
    pub fn has_bytes_for_booleans(&self) -> bool {
        matches!(
            (&self.data_type, self.layout),
            (DataType::Boolean, Values::Fixed(_))
        )
    }
}
