//! Launches the encoders that take one stream of one page each: levels, indices and values.

use parquet::basic::Encoding;

use super::shred::{PageRanges, Shredded};
use crate::cuda::abi::*;
use crate::cuda::{Arena, Buffer, Kernel, Lane, Result};

/// Planes smaller than this gain less from a code of their own than it costs.
const SMALLEST_PLANE: u64 = 1024;

/// A stream to encode, and the most bytes that can come of it.
pub struct Stream(PageJob, usize);

impl Stream {
    fn new(items: Buffer<u8>, item_size: usize, most_bytes: usize) -> Self {
        let count = (items.len() / item_size) as u32;
        Self(
            PageJob {
                items: items.ptr(),
                count,
                item_size: item_size as u32,
                ..Default::default()
            },
            most_bytes,
        )
    }

    pub fn hybrid(items: Buffer<u8>, item_size: usize, bits: u32, prefix: u32) -> Self {
        let Self(job, most_bytes) = Self::new(
            items,
            item_size,
            (items.len() / item_size).div_ceil(8) * (bits as usize + 1) + 16,
        );
        Self(
            PageJob {
                bits,
                prefix,
                ..job
            },
            most_bytes,
        )
    }

    fn deltas(items: Buffer<u8>, item_size: usize) -> Self {
        let blocks = (items.len() / item_size).div_ceil(DELTA_BLOCK as usize);
        Self::new(
            items,
            item_size,
            32 + blocks * (16 + DELTA_BLOCK as usize * item_size),
        )
    }
}

/// Runs a kernel with a block for each stream, and returns what each wrote to `kept`.
fn run<K: Kernel>(
    lane: &mut Lane,
    kept: &mut Arena,
    streams: Vec<Stream>,
    kernel: impl FnOnce(u64) -> K,
) -> Result<Vec<Span>> {
    if streams.is_empty() {
        return Ok(Vec::new());
    }
    let (out, sizes) = (
        kept.alloc::<u8>(streams.iter().map(|stream| stream.1).sum())?,
        lane.alloc::<u32>(streams.len())?,
    );
    let mut end = 0;
    let place = |(index, Stream(job, most_bytes))| {
        end += most_bytes;
        PageJob {
            out: out.item(end - most_bytes),
            out_size: sizes.item(index),
            ..job
        }
    };
    let jobs: Vec<_> = streams.into_iter().enumerate().map(place).collect();
    let table = lane.upload(&jobs)?;
    lane.launch(jobs.len(), kernel(table.ptr()))?;
    Ok(jobs
        .iter()
        .zip(lane.download(sizes)?)
        .map(|(job, size)| Span {
            data: job.out,
            size: size.into(),
        })
        .collect())
}

pub fn run_hybrid(lane: &mut Lane, kept: &mut Arena, streams: Vec<Stream>) -> Result<Vec<Span>> {
    run(lane, kept, streams, |jobs| EncodeHybridArgs { jobs })
}

/// Encodes the values of `pages` without a dictionary, and returns the parts of each.
pub fn encode_values(
    lane: &mut Lane,
    kept: &mut Arena,
    shredded: &Shredded,
    pages: &[&PageRanges],
    encoding: Encoding,
    is_boolean: bool,
) -> Result<Vec<Vec<Span>>> {
    let size = shredded.values.size as usize;
    let plain = pages
        .iter()
        .map(|page| shredded.data.slice(page.bytes.clone()));
    let same_size = || {
        plain
            .clone()
            .map(|items| Stream::new(items, size.max(1), items.len()))
            .collect()
    };
    let whole = match encoding {
        Encoding::PLAIN if is_boolean => {
            run(lane, kept, same_size(), |jobs| PackBooleansArgs { jobs })?
        }
        Encoding::RLE => run_hybrid(
            lane,
            kept,
            plain
                .map(|items| Stream::hybrid(items, 1, 1, PREFIX_LENGTH))
                .collect(),
        )?,
        Encoding::DELTA_BINARY_PACKED => run(
            lane,
            kept,
            plain.map(|items| Stream::deltas(items, size)).collect(),
            |jobs| EncodeDeltasArgs { jobs },
        )?,
        Encoding::BYTE_STREAM_SPLIT => {
            let planes = |all: Span| match all.size / size as u64 {
                ..SMALLEST_PLANE => vec![all],
                plane => (0..size as u64)
                    .map(|n| Span {
                        data: all.data + n * plane,
                        size: plane,
                    })
                    .collect(),
            };
            return Ok(
                run(lane, kept, same_size(), |jobs| SplitStreamsArgs { jobs })?
                    .into_iter()
                    .map(planes)
                    .collect(),
            );
        }
        Encoding::DELTA_LENGTH_BYTE_ARRAY | Encoding::DELTA_BYTE_ARRAY => {
            return encode_string_deltas(
                lane,
                kept,
                shredded,
                pages,
                same_size(),
                encoding == Encoding::DELTA_BYTE_ARRAY,
            );
        }
        _ => plain.map(Buffer::span).collect(),
    };
    Ok(whole.into_iter().map(|span| vec![span]).collect())
}

fn encode_string_deltas(
    lane: &mut Lane,
    kept: &mut Arena,
    shredded: &Shredded,
    pages: &[&PageRanges],
    streams: Vec<Stream>,
    share_prefixes: bool,
) -> Result<Vec<Vec<Span>>> {
    let values = shredded.values;
    let sizes = (0..1 + usize::from(share_prefixes))
        .map(|_| lane.alloc::<u32>(values.count as usize))
        .collect::<Result<Vec<_>>>()?;
    let ranges = lane
        .upload(
            &pages
                .iter()
                .map(|page| page.value_range())
                .collect::<Vec<_>>(),
        )?
        .ptr();
    let (prefix_sizes, suffix_sizes) = (
        if share_prefixes { sizes[0].ptr() } else { 0 },
        sizes[sizes.len() - 1].ptr(),
    );
    let suffixes = run(lane, kept, streams, |jobs| SplitStringsArgs {
        values,
        pages: ranges,
        jobs,
        prefix_sizes,
        suffix_sizes,
    })?;

    let of_page = |page: &&PageRanges| {
        sizes
            .iter()
            .map(|sizes| Stream::deltas(sizes.slice(page.values.clone()).bytes(), 4))
            .collect::<Vec<_>>()
    };
    let encoded = run(
        lane,
        kept,
        pages.iter().flat_map(of_page).collect(),
        |jobs| EncodeDeltasArgs { jobs },
    )?;
    Ok(encoded
        .chunks(sizes.len())
        .zip(suffixes)
        .map(|(sizes, suffixes)| [sizes, &[suffixes]].concat())
        .collect())
}
