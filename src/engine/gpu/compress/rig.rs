//! What the tests and the benchmark share: pages moved to and from the device, and the codecs of
//! the parquet crate as the reference.

use std::sync::Arc;

use parquet::basic::{Compression, ZstdLevel};
use parquet::compression::{CodecOptionsBuilder, create_codec};
use rand::RngExt;

use super::Codec;
use crate::cuda::abi::{CopyJob, CopySpansArgs, Span};
use crate::cuda::{Device, DevicePool, Lane, PinnedPool};

pub const CODECS: [Codec; 3] = [Codec::Zstd, Codec::Snappy, Codec::Lz4Raw];

/// The bytes of each span.
pub type Page = Vec<Vec<u8>>;

pub struct Rig {
    pub lane: Lane,
    pub pool: Arc<DevicePool>,
}

impl Rig {
    pub fn new(device: &Arc<Device>, memory_limit: usize) -> Self {
        let pool = DevicePool::new(Arc::clone(device), memory_limit);
        let lane = Lane::new(&pool, &PinnedPool::new(device, |_| {})).unwrap();
        Self { lane, pool }
    }

    /// Each span ends where its buffer does, so its size sets its alignment, and a memory checker
    /// sees any read past its end.
    pub fn upload(&mut self, pages: &[Page]) -> Vec<Vec<Span>> {
        let mut upload = |bytes: &Vec<u8>| {
            let padded = [&vec![0xEE; bytes.len().wrapping_neg() % 16], &bytes[..]].concat();
            let buffer = self.lane.upload(&padded).unwrap();
            buffer
                .slice(padded.len() - bytes.len()..padded.len())
                .span()
        };
        let pages = pages.iter();
        pages
            .map(|page| page.iter().map(&mut upload).collect())
            .collect()
    }

    pub fn download(&mut self, page: &[Span]) -> Vec<u8> {
        let size = page.iter().map(|span| span.size as usize).sum();
        let packed = self.lane.scoped(|lane| {
            let packed = lane.alloc::<u8>(size)?;
            let mut end = packed.ptr();
            let job = |&Span { data: from, size }| {
                let to = end;
                end += size;
                CopyJob { from, to, size }
            };
            let jobs = lane.upload(&page.iter().map(job).collect::<Vec<_>>())?;
            lane.launch(jobs.len(), CopySpansArgs { jobs: jobs.ptr() })?;
            lane.download(packed)
        });
        packed.unwrap()
    }
}

fn reference(codec: Codec) -> Box<dyn parquet::compression::Codec> {
    let compression = match codec {
        Codec::Zstd => Compression::ZSTD(ZstdLevel::try_new(3).unwrap()),
        Codec::Snappy => Compression::SNAPPY,
        Codec::Lz4Raw => Compression::LZ4_RAW,
    };
    let options = CodecOptionsBuilder::default().build();
    create_codec(compression, &options).unwrap().unwrap()
}

pub fn reference_size(codec: Codec, page: &Page) -> usize {
    let mut compressed = Vec::new();
    reference(codec)
        .compress(&page.concat(), &mut compressed)
        .unwrap();
    compressed.len()
}

#[track_caller]
pub fn assert_decodes_to(codec: Codec, compressed: &[u8], page: &Page) {
    let (expected, mut decoded) = (page.concat(), Vec::new());
    let outcome = reference(codec).decompress(compressed, &mut decoded, Some(expected.len()));
    assert!(
        outcome.is_ok() && decoded == expected,
        "{codec:?} did not round-trip spans of {:?} bytes: {outcome:?}",
        page.iter().map(Vec::len).collect::<Vec<_>>()
    );
}

/// The bytes of standard normal float32 values.
pub fn normal_floats(rng: &mut impl RngExt, count: usize) -> Vec<u8> {
    let mut normal = || {
        let radius = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt();
        (radius * (std::f64::consts::TAU * rng.random::<f64>()).cos()) as f32
    };
    (0..count).flat_map(|_| normal().to_le_bytes()).collect()
}

/// Float32 values as BYTE_STREAM_SPLIT lays them out.
pub fn byte_planes(floats: &[u8]) -> Page {
    let plane = |first| floats[first..].iter().step_by(4).copied().collect();
    (0..4).map(plane).collect()
}
