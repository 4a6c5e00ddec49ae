//! Compresses pages on the device, to zstd, snappy or LZ4.
//!
//! ```text
//! spans ─ cut ─► blocks ─ probe ─┬─ find matches ─┬─ encode ─► bodies ─ framing ─► spans
//!                                └─── (floats) ───┘
//! ```
//!
//! Each step is one launch over all blocks. The host waits twice: to learn which blocks need
//! scratch for matches, and to learn their sizes. `docs/compression.md` explains the kernels.

mod framing;
#[cfg(test)]
pub mod rig;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::cuda::abi::{
    ANCHOR_SLOTS_PER_TILE, BlockBody, BlockProbe, COMPRESS_BLOCK_SIZE, CompressBlock,
    EncodeLz4Args, EncodeSnappyArgs, EncodeZstdArgs, FindMatchesArgs, LinkAnchorsArgs, MATCH_TILE,
    MAX_REGION_LOG, MatchRecord, ProbeBlocksArgs, Span,
};
use crate::cuda::{Buffer, Lane, Result};
use framing::{Output, ZSTD_BLOCK_HEADER_SIZE};

/// A page compression that the GPU writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Zstd,
    Snappy,
    Lz4Raw,
}

impl Codec {
    /// Matches stay within a region, so this also bounds their offsets.
    fn region_size(self) -> u32 {
        match self {
            Self::Zstd => 1 << MAX_REGION_LOG,
            Self::Snappy | Self::Lz4Raw => COMPRESS_BLOCK_SIZE,
        }
    }

    /// LZ4 wants five literals at the end, and no match to start in the last twelve bytes.
    fn final_literals(self) -> u32 {
        match self {
            Self::Zstd | Self::Snappy => 0,
            Self::Lz4Raw => 8,
        }
    }
}

/// Compresses each page, given as the spans that make it up, to one zstd frame, raw snappy stream
/// or LZ4 block. The same input always gives the same bytes.
///
/// The spans returned lie in the lane's scratch or in the input. Work queued on this lane may read
/// them at once, and other lanes after its next wait.
pub fn compress(lane: &mut Lane, codec: Codec, pages: &[Vec<Span>]) -> Result<Vec<Vec<Span>>> {
    let mut plan = Plan::new(codec, pages);
    let probed = plan.probe(lane)?;
    let bodies = plan.encode(lane, probed)?;
    let mut output = Output::default();
    for page in plan.pages {
        output.add_page(codec, &plan.blocks[page.clone()], &bodies[page]);
    }
    output.upload(lane)
}

/// The blocks of one call.
struct Plan {
    codec: Codec,
    blocks: Vec<CompressBlock>,
    /// The blocks of each page.
    pages: Vec<Range<usize>>,
    tiles: u32,
}

/// What the probe leaves on the device for the match finder.
#[derive(Clone, Copy)]
struct Probed {
    probes: Buffer<BlockProbe>,
    far_offsets: Buffer<u32>,
}

impl Plan {
    fn new(codec: Codec, pages: &[Vec<Span>]) -> Self {
        let mut plan = Self {
            codec,
            blocks: Vec::new(),
            pages: Vec::with_capacity(pages.len()),
            tiles: 0,
        };
        for page in pages {
            let first = plan.blocks.len();
            for &span in page {
                cut_evenly(span, codec.region_size()).for_each(|region| plan.add_region(region));
            }
            if let Some(last) = plan.blocks[first..].last_mut() {
                last.ends_page = 1;
            }
            plan.pages.push(first..plan.blocks.len());
        }
        plan
    }

    fn add_region(&mut self, region: Span) {
        let region_tiles = (region.size as u32).div_ceil(MATCH_TILE);
        for block in cut_evenly(region, COMPRESS_BLOCK_SIZE) {
            let history = (block.data - region.data) as u32;
            self.blocks.push(CompressBlock {
                data: block.data,
                size: block.size as u32,
                history,
                first_tile: self.tiles + history / MATCH_TILE,
                region_tiles,
                ..CompressBlock::default()
            });
        }
        self.tiles += region_tiles;
    }

    /// Sets `parse_size` in the blocks that are worth a search for matches.
    fn probe(&mut self, lane: &mut Lane) -> Result<Probed> {
        let (count, tiles) = (self.blocks.len(), self.tiles as usize);
        let probes = lane.alloc::<BlockProbe>(count)?;
        let anchors = lane.alloc::<u32>(tiles)?;
        let found = lane.scoped(|lane| {
            let slots = lane.filled::<u32>(tiles * ANCHOR_SLOTS_PER_TILE as usize, 0xFF)?;
            let blocks = lane.upload(&self.blocks)?.ptr();
            let probe = ProbeBlocksArgs {
                blocks,
                probes: probes.ptr(),
                anchors: anchors.ptr(),
                anchor_slots: slots.ptr(),
                is_zstd: (self.codec == Codec::Zstd).into(),
            };
            lane.launch(count, probe)?;
            let link = LinkAnchorsArgs {
                blocks,
                probes: probes.ptr(),
                anchors: anchors.ptr(),
                anchor_slots: slots.ptr(),
            };
            lane.launch(count, link)?;
            lane.download(probes)
        })?;
        let record_size = size_of::<MatchRecord>() as u32;
        for (block, probe) in self.blocks.iter_mut().zip(found) {
            if probe.has_matches != 0 {
                block.parse_size = (2 * (block.size + record_size)).next_multiple_of(record_size);
            }
        }
        Ok(Probed {
            probes,
            far_offsets: anchors,
        })
    }

    fn encode(&mut self, lane: &mut Lane, probed: Probed) -> Result<Vec<BlockBody>> {
        let (codec, count) = (self.codec, self.blocks.len());
        // A body that would outgrow its block is dropped.
        let out_size = |block: &CompressBlock| match codec {
            Codec::Zstd => ZSTD_BLOCK_HEADER_SIZE as u32 + block.size,
            _ if block.parse_size > 0 => block.size,
            _ => 0,
        };
        self.allot(lane, out_size, |block| &mut block.out)?;
        lane.scoped(|lane| {
            self.allot(lane, |block| block.parse_size, |block| &mut block.parse)?;
            let blocks = lane.upload(&self.blocks)?.ptr();
            let find = FindMatchesArgs {
                blocks,
                probes: probed.probes.ptr(),
                far_offsets: probed.far_offsets.ptr(),
                is_zstd: (codec == Codec::Zstd).into(),
                final_literals: codec.final_literals(),
            };
            lane.launch(count, find)?;
            let results = lane.alloc::<BlockBody>(count)?;
            let bodies = results.ptr();
            match codec {
                Codec::Zstd => lane.launch(count, EncodeZstdArgs { blocks, bodies }),
                Codec::Snappy => lane.launch(count, EncodeSnappyArgs { blocks, bodies }),
                Codec::Lz4Raw => lane.launch(count, EncodeLz4Args { blocks, bodies }),
            }?;
            lane.download(results)
        })
    }

    /// Points a field of each block at its part of one new buffer, unless that part is empty.
    fn allot(
        &mut self,
        lane: &mut Lane,
        size: impl Fn(&CompressBlock) -> u32,
        field: impl Fn(&mut CompressBlock) -> &mut u64,
    ) -> Result<()> {
        let padded = |block: &CompressBlock| size(block).next_multiple_of(16) as usize;
        let mut next = lane
            .alloc::<u8>(self.blocks.iter().map(padded).sum())?
            .ptr();
        for block in self.blocks.iter_mut().filter(|block| size(block) > 0) {
            *field(block) = next;
            next += padded(block) as u64;
        }
        Ok(())
    }
}

/// Cuts into the fewest parts of at most `limit` bytes, at whole tiles and of about one size.
fn cut_evenly(span: Span, limit: u32) -> impl Iterator<Item = Span> {
    let parts = span.size.div_ceil(limit.into()).max(1);
    let step = span.size.div_ceil(parts).max(1);
    let step = step.next_multiple_of(MATCH_TILE.into());
    (0..span.size).step_by(step as usize).map(move |at| Span {
        data: span.data + at,
        size: step.min(span.size - at),
    })
}
