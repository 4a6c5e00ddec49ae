//! Moves batches to the device: the bytes that their rows use, as they are, in one block each.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_select::dictionary::garbage_collect_any_dictionary;
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryViewArray, ByteView, OffsetSizeTrait,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer as HostBuffer, OffsetBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use parking_lot::Mutex;

use super::Resident;
use super::columns::Columns;
use crate::cuda::{self, Buffer, Device, PinnedPool, Stream, abi};
use crate::engine::rows::without_dictionaries;
use crate::engine::{CORES, Rows, copy_of};

/// Smaller copies do not reach the link's speed.
const PIECE: usize = 7 << 19;
const ALIGNMENT: usize = 16;

/// One batch of a window. Each column is host Arrow, is staged in the window's memory that
/// `owner` keeps alive, or was `resident` on the device already.
pub struct Batch {
    pub rows: usize,
    pub weight: u64,
    pub host_columns: Vec<Option<ArrayRef>>,
    /// By node. Until the batch is placed, staged addresses count from the start of its block.
    pub arrays: Vec<abi::Array>,
    pub order: abi::Batch,
    pub longest_sort_key: usize,
    /// Key ids and sort keys, where the window may have to be sorted on the host.
    pub host_keys: Option<(ScalarBuffer<u32>, BinaryArray)>,
    pub owner: Option<Arc<dyn Any + Send + Sync>>,
    resident: Option<Resident>,
    contents: Contents,
    block: Buffer<u8>,
}

impl Batch {
    pub fn new(columns: &Columns, rows: Rows, sort_keys: Option<BinaryArray>) -> Result<Self> {
        // Address 0 means no buffer, so the first starts later.
        let mut contents = Contents {
            buffers: Vec::new(),
            size: ALIGNMENT,
            arrays: Vec::with_capacity(columns.nodes),
            staged_nodes: Vec::new(),
        };
        let mut host_columns = Vec::new();
        let picks = rows
            .resident
            .as_ref()
            .and_then(|resident| resident.picks.as_ref());
        let picks = picks.map_or(0, |picks| contents.add(picks.inner().clone()));
        for (index, (column, on_device)) in rows.columns.iter().zip(columns.on_device()).enumerate()
        {
            if let Some(resident) = &rows.resident
                && let Some(nodes) = &resident.columns[index]
            {
                let first_row = nodes[0].first_row + resident.first_row;
                contents.arrays.push(abi::Array {
                    picks,
                    first_row,
                    ..nodes[0]
                });
                contents.arrays.extend(&nodes[1..]);
            } else if on_device {
                contents.add_array(column)?;
            }
            let kept = (!on_device)
                .then(|| without_dictionaries(column))
                .transpose()?;
            host_columns.push(kept.map(|kept| if rows.is_lent { copy_of(&kept) } else { kept }));
        }
        let order = abi::Batch {
            key_ids: contents.add(rows.key_ids.inner().clone()),
            weights: contents.add(rows.weights.inner().clone()),
            ..Default::default()
        };
        Ok(Self {
            rows: rows.len(),
            weight: rows.weight,
            host_columns,
            arrays: std::mem::take(&mut contents.arrays),
            order,
            longest_sort_key: rows
                .sort_keys()
                .and_then(|keys| keys.offsets().lengths().max())
                .unwrap_or(0),
            host_keys: sort_keys.map(|keys| (rows.key_ids, keys)),
            owner: None,
            resident: rows.resident,
            contents,
            block: Buffer::default(),
        })
    }

    pub fn size(&self) -> usize {
        self.contents.size
    }

    pub fn resident_size(&self) -> usize {
        self.resident.as_ref().map_or(0, |resident| resident.size)
    }

    /// What describing the batch takes on the host.
    pub fn host_size(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.arrays) + size_of_val(&*self.host_columns)
    }

    pub fn place(&mut self, block: Buffer<u8>, owner: Arc<dyn Any + Send + Sync>) {
        let settle = |address: &mut u64| {
            if *address != 0 {
                *address += block.ptr();
            }
        };
        for node in std::mem::take(&mut self.contents.staged_nodes) {
            let array = &mut self.arrays[node];
            [&mut array.validity, &mut array.values, &mut array.data]
                .into_iter()
                .for_each(settle);
        }
        let picks = self.arrays.iter_mut().map(|array| &mut array.picks);
        picks
            .chain([&mut self.order.key_ids, &mut self.order.weights])
            .for_each(settle);
        if let Some(resident) = &mut self.resident {
            // Only its memory is needed from here on.
            (resident.transit, resident.picks, resident.weights) = Default::default();
        }
        if let Some(sort_keys) = self.arrays.last().filter(|_| self.longest_sort_key > 0) {
            self.order.sort_offsets = sort_keys.values;
            self.order.sort_bytes = sort_keys.data - sort_keys.first_offset as u64;
        }
        (self.block, self.owner) = (block, Some(owner));
    }
}

/// Host buffers, each with its place in the block.
struct Contents {
    buffers: Vec<(usize, HostBuffer)>,
    size: usize,
    arrays: Vec<abi::Array>,
    staged_nodes: Vec<usize>,
}

impl Contents {
    fn add(&mut self, buffer: HostBuffer) -> u64 {
        let at = self.size;
        self.size += buffer.len().next_multiple_of(ALIGNMENT);
        self.buffers.push((at, buffer));
        at as u64
    }

    fn add_bits(&mut self, bits: &BooleanBuffer) -> (u64, u32) {
        let first_bit = bits.offset() % 8;
        (
            self.add(
                bits.inner()
                    .slice_with_length(bits.offset() / 8, (first_bit + bits.len()).div_ceil(8)),
            ),
            first_bit as u32,
        )
    }

    /// Adds offsets, and returns the start and length of what they span.
    fn add_offsets<O: OffsetSizeTrait>(
        &mut self,
        node: &mut abi::Array,
        offsets: &OffsetBuffer<O>,
    ) -> (usize, usize) {
        let (first, end) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        (node.values, node.first_offset) =
            (self.add(offsets.inner().inner().clone()), first as i64);
        (first, end - first)
    }

    fn add_strings<O: OffsetSizeTrait>(
        &mut self,
        node: &mut abi::Array,
        offsets: &OffsetBuffer<O>,
        data: &HostBuffer,
    ) {
        let (first, size) = self.add_offsets(node, offsets);
        node.data = self.add(data.slice_with_length(first, size));
    }

    fn add_lists<O: OffsetSizeTrait>(
        &mut self,
        node: &mut abi::Array,
        offsets: &OffsetBuffer<O>,
        items: &dyn Array,
    ) -> ArrayRef {
        let (first, count) = self.add_offsets(node, offsets);
        items.slice(first, count)
    }

    /// Views share their buffers with other batches, so only the stretch in use is taken.
    fn add_views(&mut self, node: &mut abi::Array, array: &BinaryViewArray, is_compact: bool) {
        const LONGEST_INLINE: u32 = 12;
        let mut stretches = vec![(usize::MAX, 0); array.data_buffers().len()];
        let mut used = 0;
        if !stretches.is_empty() {
            for view in array
                .views()
                .iter()
                .map(|view| ByteView::from(*view))
                .filter(|view| view.length > LONGEST_INLINE)
            {
                if let Some((start, end)) = stretches.get_mut(view.buffer_index as usize) {
                    *start = (view.offset as usize).min(*start);
                    *end = (view.offset as usize + view.length as usize).max(*end);
                    used += view.length as usize;
                }
            }
        }
        if !is_compact
            && stretches
                .iter()
                .map(|(start, end)| end.saturating_sub(*start))
                .sum::<usize>()
                > 2 * used
        {
            return self.add_views(node, &array.gc(), true);
        }
        node.values = self.add(array.views().inner().clone());
        let mut starts = Vec::with_capacity(stretches.len());
        for (buffer, (start, end)) in array.data_buffers().iter().zip(stretches) {
            starts.push(if start < end {
                self.add(buffer.slice_with_length(start, end - start)) as i64 - start as i64
            } else {
                0
            });
        }
        let table = self.size as i64;
        node.data = self.add(starts.into_iter().map(|start| start - table).collect());
    }

    fn add_array(&mut self, array: &dyn Array) -> Result<()> {
        let mut node = abi::Array::default();
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
            (node.validity, node.validity_bit) = self.add_bits(nulls.inner());
        }
        let mut children = Vec::new();
        let at = &mut node;
        match array.data_type() {
            DataType::Null => {}
            DataType::Boolean => {
                (at.values, at.value_bit) = self.add_bits(array.as_boolean().values())
            }
            DataType::Utf8 => self.add_strings(
                at,
                array.as_string::<i32>().offsets(),
                array.as_string::<i32>().values(),
            ),
            DataType::LargeUtf8 => self.add_strings(
                at,
                array.as_string::<i64>().offsets(),
                array.as_string::<i64>().values(),
            ),
            DataType::Binary => self.add_strings(
                at,
                array.as_binary::<i32>().offsets(),
                array.as_binary::<i32>().values(),
            ),
            DataType::LargeBinary => self.add_strings(
                at,
                array.as_binary::<i64>().offsets(),
                array.as_binary::<i64>().values(),
            ),
            DataType::Utf8View => {
                self.add_views(at, &array.as_string_view().clone().to_binary_view(), false)
            }
            DataType::BinaryView => self.add_views(at, array.as_binary_view(), false),
            DataType::List(_) => children.push(self.add_lists(
                at,
                array.as_list::<i32>().offsets(),
                array.as_list::<i32>().values(),
            )),
            DataType::LargeList(_) => children.push(self.add_lists(
                at,
                array.as_list::<i64>().offsets(),
                array.as_list::<i64>().values(),
            )),
            DataType::Map(..) => children.push(self.add_lists(
                at,
                array.as_map().offsets(),
                array.as_map().entries(),
            )),
            DataType::FixedSizeList(..) => {
                children.push(Arc::clone(array.as_fixed_size_list().values()))
            }
            DataType::Struct(_) => children.extend_from_slice(array.as_struct().columns()),
            DataType::Dictionary(..) => {
                let whole = array.as_any_dictionary();
                let trimmed = (whole.values().len() > whole.len())
                    .then(|| garbage_collect_any_dictionary(whole))
                    .transpose()?;
                let dictionary = trimmed
                    .as_ref()
                    .map_or(whole, |trimmed| trimmed.as_any_dictionary());
                at.values = self.add(fixed_size_values(dictionary.keys()));
                children.push(Arc::clone(dictionary.values()));
            }
            _ => at.values = self.add(fixed_size_values(array)),
        }
        self.staged_nodes.push(self.arrays.len());
        self.arrays.push(node);
        children.iter().try_for_each(|child| self.add_array(child))
    }
}

fn fixed_size_values(array: &dyn Array) -> HostBuffer {
    let size = match array.data_type() {
        DataType::FixedSizeBinary(size) => *size as usize,
        other => other
            .primitive_width()
            .expect("`Columns` sends other types to the host"),
    };
    let data = array.to_data();
    data.buffers()[0].slice_with_length(data.offset() * size, data.len() * size)
}

/// A ring of pinned buffers, each with a stream to copy it on, that many threads fill in turn.
pub struct Stager {
    ring: Vec<Mutex<Option<Stream>>>,
    next: AtomicUsize,
    device: Arc<Device>,
    pinned: Arc<PinnedPool>,
    piece: usize,
}

impl Stager {
    pub fn new(device: &Arc<Device>, pinned: Arc<PinnedPool>, budget: usize) -> Self {
        let piece = PIECE.min(budget / 2).next_multiple_of(ALIGNMENT);
        let ring = (0..(budget / piece).clamp(2, CORES.current_num_threads().max(4)))
            .map(|_| Mutex::new(None))
            .collect();
        Self {
            ring,
            next: AtomicUsize::new(0),
            device: Arc::clone(device),
            pinned,
            piece,
        }
    }

    /// Queues the batch's copy, and lets go of its host buffers.
    pub fn upload(&self, batch: &mut Batch) -> cuda::Result<()> {
        let buffers = std::mem::take(&mut batch.contents.buffers);
        let size = batch.block.len();
        let piece = size.div_ceil(size.div_ceil(self.piece));
        for start in (0..size).step_by(piece) {
            let end = size.min(start + piece);
            let mut slot = self.ring[self.next.fetch_add(1, Relaxed) % self.ring.len()].lock();
            let stream = match &mut *slot {
                Some(stream) => stream,
                empty => empty.insert(Stream::new(&self.device)?),
            };
            let mut pinned = stream
                .wait()?
                .pop()
                .map_or_else(|| self.pinned.take(self.piece), Ok)?;
            pinned.copy_range(start..end, &buffers);
            stream.upload(pinned, batch.block.slice(start..end))?;
        }
        Ok(())
    }

    /// Waits for the copies queued so far.
    pub fn wait(&self) -> cuda::Result<()> {
        self.ring.iter().try_for_each(|slot| {
            slot.lock()
                .as_mut()
                .map_or(Ok(()), |stream| stream.wait().map(drop))
        })
    }
}
