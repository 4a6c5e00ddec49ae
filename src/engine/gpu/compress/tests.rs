use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::rig::{
    CODECS, Page, Rig, assert_decodes_to, byte_planes, normal_floats, reference_size,
};
use super::{Codec, compress};
use crate::cuda::CudaError;
use crate::cuda::abi::{COMPRESS_BLOCK_SIZE, MAX_REGION_LOG};

const BLOCK: usize = COMPRESS_BLOCK_SIZE as usize;

/// Compresses the pages in one call, and checks that the reference decodes each.
fn round_trip(codec: Codec, pages: &[Page]) -> Vec<Vec<u8>> {
    let mut rig = Rig::new(&crate::test_gpu::open(), 1 << 30);
    let input = rig.upload(pages);
    let output = compress(&mut rig.lane, codec, &input).unwrap();
    assert_eq!(output.len(), pages.len());
    let compressed: Vec<_> = output.iter().map(|page| rig.download(page)).collect();
    for (compressed, page) in compressed.iter().zip(pages) {
        assert_decodes_to(codec, compressed, page);
    }
    compressed
}

#[track_caller]
fn assert_size(codec: Codec, page: Page, most_of_reference: f64) {
    let reference = reference_size(codec, &page);
    let size = round_trip(codec, &[page])[0].len();
    assert!(
        size as f64 <= reference as f64 * most_of_reference,
        "{codec:?} took {size} bytes, and the reference {reference}"
    );
}

fn noise(rng: &mut StdRng, size: usize) -> Vec<u8> {
    (0..size).map(|_| rng.random()).collect()
}

/// Each byte value is half as likely as the one before, so the best code would be too long.
fn skewed(rng: &mut StdRng, size: usize) -> Vec<u8> {
    let (first, step) = (rng.random::<u8>(), rng.random::<u8>());
    let value = |rank: u32| first.wrapping_add(step.wrapping_mul(rank as u8));
    (0..size)
        .map(|_| value(rng.random::<u32>().leading_zeros()))
        .collect()
}

/// Runs of literals and copies, whose lengths and offsets are spread over all magnitudes.
fn patchwork(rng: &mut StdRng, size: usize) -> Vec<u8> {
    let (literals_log, length_log) = (rng.random_range(0..10), rng.random_range(2..11));
    let mut below_power = |log: u32| {
        let limit = 1 << rng.random_range(0..=log);
        rng.random_range(0..limit)
    };
    let mut offsets = [1; 3];
    let mut bytes = vec![0];
    while bytes.len() < size {
        let literals = below_power(literals_log);
        bytes.extend((0..literals).map(|_| below_power(8) as u8));
        offsets[below_power(1)] = 1 + below_power(16) % bytes.len();
        offsets.swap(0, below_power(3) % 3);
        for _ in 0..below_power(length_log) {
            bytes.push(bytes[bytes.len() - offsets[0]]);
        }
    }
    bytes.truncate(size);
    bytes
}

/// PLAIN strings of words from a small vocabulary.
fn text(rng: &mut StdRng, size: usize) -> Vec<u8> {
    let mut word = |_| {
        let letters = 0..rng.random_range(2..10);
        letters.map(|_| rng.random_range('a'..='z')).collect()
    };
    let words: Vec<String> = (0..200).map(&mut word).collect();
    let mut bytes = Vec::new();
    while bytes.len() < size {
        let count = rng.random_range(2..9);
        let chosen = words.sample(rng, count).map(String::as_str);
        let value = chosen.collect::<Vec<_>>().join(" ");
        bytes.extend((value.len() as u32).to_le_bytes());
        bytes.extend(value.bytes());
    }
    bytes
}

fn repeated(pattern: &[u8], size: usize) -> Vec<u8> {
    pattern.iter().copied().cycle().take(size).collect()
}

/// How far from the end of an LZ4 block's content its last match starts, and how far it ends.
fn last_lz4_match(block: &[u8]) -> Option<(usize, usize)> {
    fn length(field: u8, bytes: &mut &[u8]) -> usize {
        let (mut length, mut goes_on) = (usize::from(field), field == 15);
        while goes_on {
            let byte = *bytes.split_off_first().unwrap();
            length += usize::from(byte);
            goes_on = byte == 255;
        }
        length
    }
    let (mut bytes, mut last_length) = (block, None);
    loop {
        let token = *bytes.split_off_first().unwrap();
        let literals = length(token >> 4, &mut bytes);
        if bytes.len() == literals {
            return last_length.map(|length| (length + literals, literals));
        }
        bytes = &bytes[literals + 2..];
        last_length = Some(4 + length(token & 15, &mut bytes));
    }
}

#[test]
fn empty_pages_and_spans() {
    for codec in CODECS {
        assert!(round_trip(codec, &[]).is_empty());
        round_trip(
            codec,
            &[vec![], vec![vec![]], vec![vec![], vec![7], vec![]]],
        );
    }
}

#[test]
fn sizes_around_the_edges_of_headers_and_blocks() {
    let rng = &mut StdRng::seed_from_u64(1);
    let edges = [2, 15, 32, 60, 256, 270, 1024, 4096, 16_384, BLOCK, 65_792];
    let sizes = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
    let pages: Vec<_> = sizes
        .flat_map(|size| [vec![noise(rng, size)], vec![skewed(rng, size)]])
        .collect();
    for codec in CODECS {
        round_trip(codec, &pages);
    }
}

#[test]
fn alphabets_of_every_size() {
    let rng = &mut StdRng::seed_from_u64(2);
    let mut pages = Vec::new();
    for last in (0..=20).chain([31, 63, 127, 128, 129, 200, 255]) {
        let even = (0..1500).map(|_| rng.random_range(0..=last)).collect();
        pages.push(vec![even]);
        let mut uneven = || rng.random_range(0..=last).min(rng.random_range(0..=last));
        pages.push(vec![(0..1500).map(|_| 255 - uneven()).collect()]);
    }
    round_trip(Codec::Zstd, &pages);
}

#[test]
fn matches_of_every_length_and_offset() {
    let rng = &mut StdRng::seed_from_u64(6);
    let mut pages: Vec<Page> = vec![vec![patchwork(rng, BLOCK + 3000)]];
    for _ in 0..40 {
        let spans = 0..rng.random_range(1..4);
        let span = |_| {
            let size = rng.random_range(0..4000) >> rng.random_range(0..4);
            let generate = [patchwork, patchwork, text, skewed, noise]
                .choose(rng)
                .unwrap();
            generate(rng, size)
        };
        pages.push(spans.map(span).collect());
    }
    for codec in CODECS {
        assert_eq!(round_trip(codec, &pages), round_trip(codec, &pages));
    }
}

#[test]
fn periodic_bytes_shrink_to_their_period() {
    let rng = &mut StdRng::seed_from_u64(7);
    let periods = [1, 2, 3, 5, 8, 31, 32, 33, 60, 64, 255, 256, 257, 1000];
    let pages = periods.map(|period| vec![repeated(&noise(rng, period), 4000 + period)]);
    for (codec, overhead) in CODECS.into_iter().zip([60, 220, 80]) {
        for (compressed, period) in round_trip(codec, &pages).iter().zip(periods) {
            let size = compressed.len();
            assert!(size < period + overhead, "{codec:?}: {size} for {period}");
        }
    }
}

#[test]
fn a_match_can_fill_a_whole_block() {
    let page = vec![repeated(b"abc", 2 * BLOCK)];
    assert!(round_trip(Codec::Zstd, std::slice::from_ref(&page))[0].len() < 60);
    assert_size(Codec::Snappy, page.clone(), 1.01);
    assert_size(Codec::Lz4Raw, page, 1.1);
}

#[test]
fn lz4_blocks_end_as_liblz4_requires() {
    let pages: Vec<_> = (0..14)
        .flat_map(|n| [vec![vec![0; 300], vec![0; n]], vec![vec![0; 250 + n]]])
        .collect();
    for block in round_trip(Codec::Lz4Raw, &pages) {
        let (start, end) = last_lz4_match(&block).unwrap();
        assert!(start >= 12 && end >= 5);
    }
}

#[test]
fn text_and_integers_take_about_what_the_references_take() {
    let rng = &mut StdRng::seed_from_u64(8);
    let strings = text(rng, 80_000);
    let key = |_| rng.random_range(0..2_000_000_i64).to_le_bytes();
    let keys: Vec<_> = (0..5000).flat_map(key).collect();
    for codec in CODECS {
        assert_size(codec, vec![strings.clone()], 1.03);
        assert_size(codec, vec![keys.clone()], 1.01);
    }
}

#[test]
fn duplicate_and_zero_rows_among_floats_are_found() {
    const ROW: usize = 4096;
    let mut floats = normal_floats(&mut StdRng::seed_from_u64(9), 64 * ROW / 4);
    let zstd_size = |floats: &[u8]| round_trip(Codec::Zstd, &[vec![floats.to_vec()]])[0].len();
    let distinct = zstd_size(&floats);
    // Far apart, in different blocks, and differently placed in their tiles.
    floats.copy_within(ROW..2 * ROW, 60 * ROW + 100);
    let with_duplicate = zstd_size(&floats);
    assert!(with_duplicate + ROW * 85 / 100 < distinct);
    floats[20 * ROW..21 * ROW].fill(0);
    assert!(zstd_size(&floats) + ROW * 85 / 100 < with_duplicate);
}

#[test]
fn a_page_can_be_larger_than_the_zstd_window() {
    let mut bytes = noise(&mut StdRng::seed_from_u64(10), (1 << MAX_REGION_LOG) + 9000);
    let last_row = bytes.len() - 2000;
    bytes.copy_within(0..2000, last_row);
    let compressed = &round_trip(Codec::Zstd, &[vec![bytes.clone()]])[0];
    // Unlike a decoder with the whole output at hand, a streaming one holds offsets to the window.
    assert!(zstd::stream::decode_all(&compressed[..]).unwrap() == bytes);
}

#[test]
fn floats_need_little_more_scratch_than_their_size() {
    let floats = normal_floats(&mut StdRng::seed_from_u64(11), 60 << 10);
    let size = floats.len();
    for page in [byte_planes(&floats), vec![floats]] {
        let mut rig = Rig::new(&crate::test_gpu::open(), 3 * size);
        let input = rig.upload(&[page]);
        let before = rig.pool.peak();
        compress(&mut rig.lane, Codec::Zstd, &input).unwrap();
        assert!(rig.pool.peak() - before < size + size * 12 / 100);
    }
}

#[test]
fn floats_take_what_libzstd_takes() {
    let floats = normal_floats(&mut StdRng::seed_from_u64(3), 128 << 10);
    assert_size(Codec::Zstd, byte_planes(&floats), 0.99);
    assert_size(Codec::Zstd, vec![floats], 1.003);
}

#[test]
fn incompressible_bytes_are_not_copied() {
    let page = vec![noise(&mut StdRng::seed_from_u64(4), 2 * BLOCK + 5)];
    let mut rig = Rig::new(&crate::test_gpu::open(), 1 << 30);
    let input = rig.upload(&[page]);
    let whole = input[0][0];
    for codec in CODECS {
        let output = compress(&mut rig.lane, codec, &input).unwrap();
        let in_input = output[0]
            .iter()
            .filter(|span| (whole.data..whole.data + whole.size).contains(&span.data));
        assert_eq!(in_input.map(|span| span.size).sum::<u64>(), whole.size);
    }
}

#[test]
fn a_lack_of_memory_is_reported() {
    let mut rig = Rig::new(&crate::test_gpu::open(), 3 * BLOCK);
    let input = rig.upload(&[vec![skewed(&mut StdRng::seed_from_u64(5), 2 * BLOCK)]]);
    let outcome = compress(&mut rig.lane, Codec::Zstd, &input);
    assert!(matches!(outcome, Err(CudaError::OutOfMemory { .. })));
}
