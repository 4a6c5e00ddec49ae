//! One thread's view of the device: a stream, its scratch memory, and a way for small tables.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;

use super::abi::{CopyWordsArgs, SCAN_TILE, ScanTilesArgs, SumTilesArgs};
use super::{Arena, Buffer, DevicePool, Fence, Kernel, Pinned, PinnedPool, Result, Stream};

const MAILBOX_SIZE: usize = 1 << 20;
const BULK_PIECE: usize = 2 << 20;

pub struct Lane {
    // Dropped first, which waits for the work that uses the fields below.
    stream: Stream,
    arena: Arena,
    pinned: Arc<PinnedPool>,
    /// Tables pass through here by a kernel: a copy engine would queue them behind bulk copies.
    mailbox: Pinned,
    /// Bytes of the mailbox that queued kernels may still read.
    posted: usize,
}

impl Lane {
    pub fn new(pool: &Arc<DevicePool>, pinned: &Arc<PinnedPool>) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(pool.device())?,
            arena: Arena::new(pool),
            pinned: Arc::clone(pinned),
            mailbox: pinned.take(MAILBOX_SIZE)?,
            posted: 0,
        })
    }

    /// Uninitialised scratch that lasts until `clear`, or the end of the enclosing `scoped`.
    pub fn alloc<T>(&mut self, len: usize) -> Result<Buffer<T>> {
        self.arena.alloc(len)
    }

    /// Scratch with every byte set to `byte`.
    pub fn filled<T>(&mut self, len: usize, byte: u8) -> Result<Buffer<T>> {
        let buffer = self.alloc::<T>(len)?;
        self.fill(buffer, byte)?;
        Ok(buffer)
    }

    pub fn fill<T>(&mut self, buffer: Buffer<T>, byte: u8) -> Result<()> {
        self.stream.fill(buffer.bytes(), byte)
    }

    /// Runs `work`, then reuses the scratch it took. Stream order makes that safe with no wait.
    pub fn scoped<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mark = self.arena.mark();
        let outcome = work(self);
        self.arena.rewind(mark);
        outcome
    }

    /// Waits for queued work, and gives all scratch back to the pool.
    pub fn clear(&mut self) -> Result<()> {
        self.wait()?;
        self.arena.clear();
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.stream.wait()?;
        self.posted = 0;
        Ok(())
    }

    /// Makes work that is queued from now on wait for `fence`. The host does not wait.
    pub fn wait_for(&mut self, fence: &Fence) -> Result<()> {
        self.stream.wait_for(fence)
    }

    pub fn launch<K: Kernel>(&mut self, blocks: usize, args: K) -> Result<()> {
        self.stream.launch(blocks, args)
    }

    /// Launches enough blocks for `threads` threads.
    pub fn launch_threads<K: Kernel>(&mut self, threads: usize, args: K) -> Result<()> {
        self.launch(threads.div_ceil(K::THREADS as usize), args)
    }

    /// Copies a table into new scratch.
    pub fn upload<T: Pod>(&mut self, items: &[T]) -> Result<Buffer<T>> {
        let buffer = self.alloc::<T>(items.len())?;
        self.upload_to(items, buffer)
    }

    pub fn upload_to<T: Pod>(&mut self, items: &[T], buffer: Buffer<T>) -> Result<Buffer<T>> {
        assert_eq!(items.len(), buffer.len());
        let mut to = buffer.ptr();
        for part in bytemuck::cast_slice::<T, u8>(items).chunks(MAILBOX_SIZE) {
            let from = self.post(part.len())?;
            self.mailbox[from..from + part.len()].copy_from_slice(part);
            self.copy_words(self.mailbox.device_ptr() + from as u64, to, part.len())?;
            to += part.len() as u64;
        }
        Ok(buffer)
    }

    /// Fills `to` from `parts`, which each come with their place in it. One piece is copied to
    /// pinned memory while the one before travels.
    pub fn upload_bulk(&mut self, parts: &[(usize, &[u8])], to: Buffer<u8>) -> Result<()> {
        for start in (0..to.len()).step_by(BULK_PIECE) {
            let range = start..to.len().min(start + BULK_PIECE);
            let mut piece = self.pinned.take(range.len())?;
            piece.copy_range(range.clone(), parts);
            self.wait()?;
            self.stream.upload(piece, to.slice(range))?;
        }
        Ok(())
    }

    /// Fills `to` from `parts` that a `Shelf` keeps, which each come with their place in it.
    pub fn upload_shelved(&mut self, parts: &[(usize, &Bytes)], to: Buffer<u8>) -> Result<()> {
        parts.iter().try_for_each(|(at, part)| {
            self.stream
                .upload_shelved(part, to.slice(*at..at + part.len()))
        })
    }

    /// Waits for queued work and reads a table, which must start on a multiple of four bytes.
    pub fn download<T: Pod>(&mut self, buffer: Buffer<T>) -> Result<Vec<T>> {
        let mut items = vec![T::zeroed(); buffer.len()];
        let mut from = buffer.ptr();
        for part in bytemuck::cast_slice_mut::<T, u8>(&mut items).chunks_mut(MAILBOX_SIZE) {
            let to = self.post(part.len())?;
            self.copy_words(from, self.mailbox.device_ptr() + to as u64, part.len())?;
            self.wait()?;
            part.copy_from_slice(&self.mailbox[to..to + part.len()]);
            from += part.len() as u64;
        }
        Ok(items)
    }

    /// Waits for queued work and copies bulk data to the start of `to`.
    pub fn download_into(&mut self, from: Buffer<u8>, to: &mut Pinned) -> Result<()> {
        self.stream.download(from, to)
    }

    /// Replaces each item by the sum of those before it. The last one is only written: the total.
    pub fn scan(&mut self, items: Buffer<u64>) -> Result<()> {
        let tiles = items.len().div_ceil(SCAN_TILE as usize);
        self.scoped(|lane| {
            let tile_sums = lane.alloc::<u64>(tiles)?.ptr();
            let (count, items) = (items.len() as u64 - 1, items.ptr());
            lane.launch(
                tiles - 1,
                SumTilesArgs {
                    items,
                    tile_sums,
                    count,
                },
            )?;
            lane.launch(
                tiles,
                ScanTilesArgs {
                    items,
                    tile_sums,
                    count,
                },
            )
        })
    }

    /// Finds `size` bytes of the mailbox that no queued kernel uses.
    fn post(&mut self, size: usize) -> Result<usize> {
        let size = size.next_multiple_of(16);
        if self.posted + size > MAILBOX_SIZE {
            self.wait()?;
        }
        self.posted += size;
        Ok(self.posted - size)
    }

    fn copy_words(&mut self, from: u64, to: u64, size: usize) -> Result<()> {
        let count = size.div_ceil(4);
        self.launch_threads(
            count,
            CopyWordsArgs {
                from,
                to,
                count: count as u64,
            },
        )
    }
}
