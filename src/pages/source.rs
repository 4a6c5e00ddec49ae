//! A file's bytes, as parquet's page reader asks for them. Every read blocks.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::Result;
use parquet::file::reader::{ChunkReader, Length};
use tokio::runtime::Handle;

use super::{damaged, local};

const SMALLEST_WINDOW: u64 = 256 << 10;
/// What is read beyond a page, for the next one's header. A local file has no other window, so
/// that a page is still in the core's cache when it is decompressed.
const LOOKAHEAD: u64 = 16 << 10;

pub struct FileBytes {
    /// The same bytes as `reader` has, with no other thread in between.
    local: Option<Arc<File>>,
    reader: Mutex<Box<dyn AsyncFileReader>>,
    runtime: Handle,
}

impl FileBytes {
    pub fn new(
        reader: Box<dyn AsyncFileReader>,
        local: Option<Arc<File>>,
        runtime: Handle,
    ) -> Arc<Self> {
        Arc::new(Self {
            local,
            reader: Mutex::new(reader),
            runtime,
        })
    }

    /// One call, which a store can make few requests of.
    pub fn fetch(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let fetched = match &self.local {
            Some(file) => {
                let read = |range| local::read(file, range);
                ranges.iter().map(read).collect::<io::Result<_>>()?
            }
            None => {
                let mut reader = self.reader.lock();
                self.runtime
                    .block_on(reader.get_byte_ranges(ranges.to_vec()))?
            }
        };
        let sizes = ranges.iter().map(|range| range.end - range.start);
        if !sizes.eq(fetched.iter().map(|bytes| bytes.len() as u64)) {
            return damaged("the file ends before its pages do");
        }
        Ok(fetched)
    }
}

/// The wanted parts of one column chunk, of which one window is in memory.
#[derive(Clone)]
pub struct ChunkBytes {
    file: Arc<FileBytes>,
    stretches: Arc<[Range<u64>]>,
    window_size: u64,
    /// With its place in the file.
    window: Arc<Mutex<(u64, Bytes)>>,
}

impl ChunkBytes {
    pub fn new(file: &Arc<FileBytes>, stretches: Vec<Range<u64>>, window_size: u64) -> Self {
        let window_size = match file.local {
            Some(_) => 0,
            None => window_size.max(SMALLEST_WINDOW),
        };
        let (file, stretches) = (Arc::clone(file), stretches.into());
        Self {
            file,
            stretches,
            window_size,
            window: Arc::default(),
        }
    }

    /// Fills the first window of each chunk.
    pub fn prefetch(file: &FileBytes, chunks: &[Self]) -> Result<()> {
        let first_window = |chunk: &Self| chunk.window_at(chunk.stretches[0].start, 1);
        let ranges = chunks
            .iter()
            .map(first_window)
            .collect::<Result<Vec<_>>>()?;
        for ((chunk, range), bytes) in chunks.iter().zip(&ranges).zip(file.fetch(&ranges)?) {
            *chunk.window.lock() = (range.start, bytes);
        }
        Ok(())
    }

    fn window_at(&self, start: u64, least: u64) -> Result<Range<u64>> {
        let holds =
            |stretch: &&Range<u64>| stretch.contains(&start) && least <= stretch.end - start;
        match self.stretches.iter().find(holds) {
            Some(stretch) => {
                let size = self.window_size.max(least + LOOKAHEAD);
                Ok(start..stretch.end.min(start + size))
            }
            None => damaged("a page lies outside its column chunk"),
        }
    }

    /// At least `least` bytes from `start`.
    fn bytes_from(&self, start: u64, least: usize) -> Result<Bytes> {
        let (at, bytes) = &mut *self.window.lock();
        if start < *at || start + least as u64 > *at + bytes.len() as u64 {
            let range = self.window_at(start, least as u64)?;
            bytes.clear();
            (*at, *bytes) = (start, self.file.fetch(&[range])?.remove(0));
        }
        Ok(bytes.slice((start - *at) as usize..))
    }
}

impl Length for ChunkBytes {
    fn len(&self) -> u64 {
        self.stretches[self.stretches.len() - 1].end
    }
}

impl ChunkReader for ChunkBytes {
    type T = HeaderBytes;

    fn get_read(&self, start: u64) -> Result<HeaderBytes> {
        Ok(HeaderBytes {
            chunk: self.clone(),
            at: start,
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.bytes_from(start, length)?.slice(..length))
    }
}

pub struct HeaderBytes {
    chunk: ChunkBytes,
    at: u64,
}

impl Read for HeaderBytes {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let size = (&self.chunk.bytes_from(self.at, 1)?[..]).read(to)?;
        self.at += size as u64;
        Ok(size)
    }
}
