use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::rig::{
    CODECS, Page, Rig, assert_decodes_to, byte_planes, normal_floats, reference_size,
};
use super::{Codec, compress};
use crate::cuda::CudaError;
use crate::cuda::abi::COMPRESS_BLOCK_SIZE;
use crate::test_gpu;

const BLOCK: usize = COMPRESS_BLOCK_SIZE as usize;

/// Compresses the pages in one call, and checks that the reference decodes each.
fn round_trip(codec: Codec, pages: &[Page]) -> Vec<Vec<u8>> {
    let mut rig = Rig::new(&test_gpu::open(), 1 << 30);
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
fn floats_take_what_libzstd_takes() {
    let floats = normal_floats(&mut StdRng::seed_from_u64(3), 128 << 10);
    assert_size(Codec::Zstd, byte_planes(&floats), 0.99);
    assert_size(Codec::Zstd, vec![floats], 1.003);
}

#[test]
fn incompressible_bytes_are_not_copied() {
    let page = vec![noise(&mut StdRng::seed_from_u64(4), 2 * BLOCK + 5)];
    let mut rig = Rig::new(&test_gpu::open(), 1 << 30);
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
    let mut rig = Rig::new(&test_gpu::open(), 3 * BLOCK);
    let input = rig.upload(&[vec![skewed(&mut StdRng::seed_from_u64(5), 2 * BLOCK)]]);
    let outcome = compress(&mut rig.lane, Codec::Zstd, &input);
    assert!(matches!(outcome, Err(CudaError::OutOfMemory { .. })));
}
