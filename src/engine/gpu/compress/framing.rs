//! Joins compressed blocks into pages.
//!
//! The host writes the few bytes that lie between blocks: the head of a stream, and the headers of
//! bytes that stay as they are. Those bytes are not copied; their spans point at the input.

use super::Codec;
use crate::cuda::abi::{BlockBody, CompressBlock, MAX_REGION_LOG, Span};
use crate::cuda::{Lane, Result};

const ZSTD_MAGIC: u32 = 0xFD2F_B528;
const ZSTD_WINDOW_LOG: u32 = MAX_REGION_LOG;
pub(super) const ZSTD_BLOCK_HEADER_SIZE: usize = 3;

#[derive(Clone, Copy)]
enum Piece {
    /// Its address counts from the start of [`Output::headers`].
    Header(Span),
    Device(Span),
}

/// The compressed pages of one call.
#[derive(Default)]
pub(super) struct Output {
    headers: Vec<u8>,
    pages: Vec<Vec<Piece>>,
    page: Vec<Piece>,
}

impl Output {
    pub fn add_page(&mut self, codec: Codec, blocks: &[CompressBlock], bodies: &[BlockBody]) {
        let size = blocks.iter().map(|block| u64::from(block.size)).sum();
        match codec {
            Codec::Zstd => {
                self.header(|out| zstd_frame_header(out, size));
                self.add_zstd_blocks(blocks, bodies);
            }
            Codec::Snappy => {
                self.header(|out| varint(out, size));
                self.add_elements(blocks, bodies, |out, literals, _| {
                    snappy_literals_tag(out, literals)
                });
            }
            Codec::Lz4Raw => self.add_elements(blocks, bodies, lz4_token),
        }
        self.pages.push(std::mem::take(&mut self.page));
    }

    /// Queues the upload of the headers, and returns the spans of each page.
    pub fn upload(self, lane: &mut Lane) -> Result<Vec<Vec<Span>>> {
        let headers = lane.upload(&self.headers)?.ptr();
        let locate = |piece| match piece {
            Piece::Header(Span { data, size }) => span(headers + data, size),
            Piece::Device(span) => span,
        };
        let pages = self.pages.into_iter();
        Ok(pages
            .map(|page| page.into_iter().map(locate).collect())
            .collect())
    }

    fn add_zstd_blocks(&mut self, blocks: &[CompressBlock], bodies: &[BlockBody]) {
        if blocks.is_empty() {
            self.header(|out| zstd_raw_block_header(out, 0, true));
        }
        for (block, body) in blocks.iter().zip(bodies) {
            if body.size == 0 {
                self.header(|out| zstd_raw_block_header(out, block.size, block.ends_page != 0));
                self.device(span(block.data, block.size));
            } else {
                self.device(span(block.out, body.size));
            }
        }
    }

    /// Snappy and LZ4 have no blocks. A body runs from its block's first match to the last, and
    /// all the bytes between two bodies are one run of literals, which `announce` heads.
    fn add_elements(
        &mut self,
        blocks: &[CompressBlock],
        bodies: &[BlockBody],
        announce: fn(&mut Vec<u8>, u64, Option<u32>),
    ) {
        let mut literals = Vec::new();
        let end_run = |output: &mut Self, literals: &mut Vec<Span>, next_match| {
            let count = literals.iter().map(|span| span.size).sum();
            output.header(|out| announce(out, count, next_match));
            literals.drain(..).for_each(|span| output.device(span));
        };
        for (block, body) in blocks.iter().zip(bodies) {
            if body.size == 0 {
                literals.push(span(block.data, block.size));
                continue;
            }
            literals.push(span(block.data, body.leading_literals));
            end_run(self, &mut literals, Some(body.first_match_length));
            self.device(span(block.out, body.size));
            let matches_end = block.data + u64::from(block.size - body.trailing_literals);
            literals.push(span(matches_end, body.trailing_literals));
        }
        end_run(self, &mut literals, None);
    }

    fn header(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.headers.len() as u64;
        write(&mut self.headers);
        let size = self.headers.len() as u64 - start;
        match self.page.last_mut() {
            _ if size == 0 => {}
            Some(Piece::Header(last)) => last.size += size,
            _ => self.page.push(Piece::Header(span(start, size))),
        }
    }

    fn device(&mut self, span: Span) {
        match self.page.last_mut() {
            _ if span.size == 0 => {}
            Some(Piece::Device(last)) if last.data + last.size == span.data => {
                last.size += span.size;
            }
            _ => self.page.push(Piece::Device(span)),
        }
    }
}

fn span(data: u64, size: impl Into<u64>) -> Span {
    let size = size.into();
    Span { data, size }
}

/// RFC 8878, section 3.1.1.1. Decoders refuse huge windows, so only a small page is its own.
fn zstd_frame_header(out: &mut Vec<u8>, size: u64) {
    const SINGLE_SEGMENT: u8 = 1 << 5;
    let (size_flag, field, field_size) = match size {
        0..256 => (0, size, 1),
        256..65_792 => (1, size - 256, 2),
        65_792..0x1_0000_0000 => (2, size, 4),
        _ => (3, size, 8),
    };
    out.extend(ZSTD_MAGIC.to_le_bytes());
    if size <= 1 << ZSTD_WINDOW_LOG {
        out.push(size_flag << 6 | SINGLE_SEGMENT);
    } else {
        out.extend([size_flag << 6, (ZSTD_WINDOW_LOG as u8 - 10) << 3]);
    }
    out.extend(&field.to_le_bytes()[..field_size]);
}

fn zstd_raw_block_header(out: &mut Vec<u8>, size: u32, is_last: bool) {
    out.extend(&(size << 3 | u32::from(is_last)).to_le_bytes()[..ZSTD_BLOCK_HEADER_SIZE]);
}

fn varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 128 {
        out.push(value as u8 | 128);
        value >>= 7;
    }
    out.push(value as u8);
}

fn snappy_literals_tag(out: &mut Vec<u8>, count: u64) {
    match count.checked_sub(1) {
        None => {}
        Some(field @ 0..60) => out.push((field as u8) << 2),
        Some(field) => {
            let field_size = field.ilog2() as u8 / 8 + 1;
            out.push((59 + field_size) << 2);
            out.extend(&field.to_le_bytes()[..field_size.into()]);
        }
    }
}

fn lz4_token(out: &mut Vec<u8>, literals: u64, next_match: Option<u32>) {
    let match_field = next_match.map_or(0, |length| (length - 4).min(15));
    out.push((literals.min(15) as u8) << 4 | match_field as u8);
    if let Some(rest) = literals.checked_sub(15) {
        out.extend(std::iter::repeat_n(255, (rest / 255) as usize));
        out.push((rest % 255) as u8);
    }
}
