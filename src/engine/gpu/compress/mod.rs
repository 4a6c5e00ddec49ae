//! Compresses pages on the device, to zstd, snappy or LZ4.

mod framing;
#[cfg(test)]
pub mod rig;
#[cfg(test)]
mod tests;

use crate::cuda::abi::{COMPRESS_BLOCK_SIZE, CompressBlock, EncodeZstdArgs, Span};
use crate::cuda::{Lane, Result};
use framing::{Body, Output};

/// A page compression that the GPU writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Zstd,
    Snappy,
    Lz4Raw,
}

/// Compresses each page, given as the spans that make it up, to one zstd frame, raw snappy stream
/// or LZ4 block.
///
/// The spans returned lie in the lane's scratch or in the input. Work queued on this lane may read
/// them at once, and other lanes after its next wait.
pub fn compress(lane: &mut Lane, codec: Codec, pages: &[Vec<Span>]) -> Result<Vec<Vec<Span>>> {
    let mut blocks = Vec::new();
    let mut page_ends = Vec::new();
    let mut out_size = 0;
    for page in pages {
        let first = blocks.len();
        for span in page {
            for start in (0..span.size).step_by(COMPRESS_BLOCK_SIZE as usize) {
                let size = (span.size - start).min(COMPRESS_BLOCK_SIZE.into());
                blocks.push(CompressBlock {
                    data: span.data + start,
                    out: out_size,
                    size: size as u32,
                    ends_page: 0,
                });
                out_size += (size + 3).next_multiple_of(16);
            }
        }
        if let Some(last) = blocks[first..].last_mut() {
            last.ends_page = 1;
        }
        page_ends.push(first..blocks.len());
    }
    let mut bodies = vec![Body::default(); blocks.len()];
    if codec == Codec::Zstd {
        let out = lane.alloc::<u8>(out_size as usize)?;
        blocks.iter_mut().for_each(|block| block.out += out.ptr());
        let sizes = lane.alloc::<u32>(blocks.len())?;
        let args = EncodeZstdArgs {
            blocks: lane.upload(&blocks)?.ptr(),
            sizes: sizes.ptr(),
        };
        lane.launch(blocks.len(), args)?;
        for (body, size) in bodies.iter_mut().zip(lane.download(sizes)?) {
            body.size = size;
        }
    }
    let mut output = Output::default();
    for page in page_ends {
        output.add_page(codec, &blocks[page.clone()], &bodies[page]);
    }
    output.upload(lane)
}
