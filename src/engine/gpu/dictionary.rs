//! Dictionaries and Bloom filters: a hash table for each column chunk of a slice.

use super::shred::Shredded;
use crate::cuda::abi::*;
use crate::cuda::{Arena, Buffer, Lane, Result};
use crate::engine::dictionary::{Tally, all_bytes, estimate_distinct, is_wanted};
use crate::format::{DictionaryUse, Layout, Leaf};

#[derive(Clone, Copy)]
pub struct Dictionary {
    /// PLAIN-encoded.
    pub values: Buffer<u8>,
    pub entries: u32,
}

/// The dictionary of each chunk that has one, and the indices of all their values.
pub struct Dictionaries {
    pub by_chunk: Vec<Option<Dictionary>>,
    pub indices: Buffer<u8>,
    pub index_size: usize,
}

pub fn build(
    lane: &mut Lane,
    kept: &mut Arena,
    layout: &Layout,
    leaf: &Leaf,
    shredded: &Shredded,
) -> Result<Dictionaries> {
    if shredded.is_direct {
        let all = all_bytes(leaf);
        let dictionary = Dictionary {
            values: lane.upload_to(&all, kept.alloc(all.len())?)?.bytes(),
            entries: all.len() as u32,
        };
        return Ok(Dictionaries {
            by_chunk: vec![Some(dictionary); shredded.chunks.len()],
            indices: shredded.data,
            index_size: 1,
        });
    }
    let mut built = Dictionaries {
        by_chunk: vec![None; shredded.chunks.len()],
        indices: Buffer::default(),
        index_size: 4,
    };
    let (values, count, chunks) = (
        shredded.values,
        shredded.values.count as usize,
        shredded.chunk_values(),
    );
    if leaf.dictionary == DictionaryUse::Never || count == 0 {
        return Ok(built);
    }
    let tally = |(pages, chunk): (&std::ops::Range<usize>, &ValueRange)| Tally {
        count: chunk.count.into(),
        plain_size: (shredded.pages[pages.end - 1].bytes.end
            - shredded.pages[pages.start].bytes.start) as u64,
    };
    let tallies: Vec<_> = shredded.chunks.iter().zip(&chunks).map(tally).collect();

    let (ranges, samples) = (
        lane.upload(&chunks)?.ptr(),
        lane.alloc::<Sample>(chunks.len())?,
    );
    lane.launch(
        chunks.len(),
        SampleChunksArgs {
            values,
            chunks: ranges,
            samples: samples.ptr(),
        },
    )?;
    // Half the estimate, since the exact count has the last word.
    let is_promising = |all: Tally, sample| {
        let Tally { count, plain_size } = estimate_distinct(all, sample);
        let doubt = if all.count > SAMPLE_SIZE.into() && 2 * count < all.count {
            2
        } else {
            1
        };
        is_wanted(
            layout,
            leaf,
            all,
            Tally {
                count: count / doubt,
                plain_size: plain_size / doubt,
            },
        )
    };
    let slot_count = |(all, sample): (&Tally, Sample)| {
        if is_promising(*all, sample) {
            (all.count as usize * 3 / 2 + 1).next_power_of_two()
        } else {
            0
        }
    };
    let sizes: Vec<_> = tallies
        .iter()
        .zip(lane.download(samples)?)
        .map(slot_count)
        .collect();
    if sizes.iter().all(|size| *size == 0) {
        return Ok(built);
    }

    let words = lane.filled(sizes.iter().sum(), 0xff)?;
    let mut tables = tables(words, &chunks, &sizes, 1);
    let all = Tables {
        values,
        tables: lane.upload(&tables)?.ptr(),
        count: tables.len() as u64,
    };
    let (slots, firsts, picked) = (
        lane.alloc::<u32>(count)?,
        lane.alloc::<u64>(count + 1)?,
        lane.alloc::<u64>(chunks.len())?,
    );
    lane.launch_threads(
        count,
        InsertValuesArgs {
            chunks: all,
            slots: slots.ptr(),
        },
    )?;
    lane.launch_threads(
        count,
        MarkFirstsArgs {
            chunks: all,
            slots: slots.ptr(),
            firsts: firsts.ptr(),
        },
    )?;
    lane.scan(firsts)?;
    lane.launch_threads(
        chunks.len(),
        PickSumsArgs {
            chunks: ranges,
            sums: firsts.ptr(),
            picked: picked.ptr(),
            count: chunks.len() as u64,
        },
    )?;
    let ends = lane.download(picked)?;

    let bytes = kept.alloc::<u8>((ends[ends.len() - 1] >> 32) as usize)?;
    for (chunk, (start, end)) in [0].iter().chain(&ends).zip(&ends).enumerate() {
        let entries = (end - start) as u32;
        let values = bytes.slice((start >> 32) as usize..(end >> 32) as usize);
        if entries > 0
            && is_wanted(
                layout,
                leaf,
                tallies[chunk],
                Tally {
                    count: entries.into(),
                    plain_size: values.len() as u64,
                },
            )
        {
            built.by_chunk[chunk] = Some(Dictionary { values, entries });
        } else {
            tables[chunk].words = 0;
        }
    }
    let chosen = Tables {
        tables: lane.upload(&tables)?.ptr(),
        ..all
    };
    lane.launch_threads(
        count,
        IndexValuesArgs {
            chunks: chosen,
            slots: slots.ptr(),
            firsts: firsts.ptr(),
            dictionaries: bytes.ptr(),
        },
    )?;
    built.indices = slots.bytes();
    Ok(built)
}

/// A Bloom filter for each chunk, sized as if its values were all distinct.
pub fn fill_filters(
    lane: &mut Lane,
    kept: &mut Arena,
    shredded: &Shredded,
    ndv: u64,
    fpp: f64,
) -> Result<Vec<Span>> {
    const BLOCK_WORDS: usize = 8;
    const MOST_WORDS: usize = 32 << 20;
    let bits_per_value = -8.0 / (1.0 - fpp.powf(1.0 / 8.0)).ln();
    let size =
        |chunk: &ValueRange| (ndv.min(chunk.count.into()) as f64 * bits_per_value / 32.0) as usize;
    let chunks = shredded.chunk_values();
    let sizes: Vec<_> = chunks
        .iter()
        .map(|chunk| {
            size(chunk)
                .clamp(BLOCK_WORDS, MOST_WORDS)
                .next_power_of_two()
        })
        .collect();
    let words = kept.alloc(sizes.iter().sum())?;
    lane.fill(words, 0)?;
    let filters = tables(words, &chunks, &sizes, BLOCK_WORDS);
    let all = Tables {
        values: shredded.values,
        tables: lane.upload(&filters)?.ptr(),
        count: filters.len() as u64,
    };
    lane.launch_threads(
        shredded.values.count as usize,
        FillFiltersArgs { chunks: all },
    )?;
    Ok(filters
        .iter()
        .zip(sizes)
        .map(|(filter, size)| Span {
            data: filter.words,
            size: 4 * size as u64,
        })
        .collect())
}

/// Shares `words` out among the chunks. A size is 0, or a power of two times `words_per_slot`.
fn tables(
    words: Buffer<u32>,
    chunks: &[ValueRange],
    sizes: &[usize],
    words_per_slot: usize,
) -> Vec<Table> {
    let mut start = 0;
    let table = |(chunk, size): (&ValueRange, &usize)| {
        start += size;
        let words = if *size > 0 {
            words.item(start - size)
        } else {
            0
        };
        Table {
            words,
            first_value: chunk.first,
            mask: (size / words_per_slot).saturating_sub(1) as u32,
        }
    };
    chunks.iter().zip(sizes).map(table).collect()
}
