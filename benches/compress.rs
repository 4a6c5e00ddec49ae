//! Measures the GPU compressors on generated embeddings, and on the pages of any Parquet files
//! given: `cargo bench --bench compress -- [--columns] [--untimed] [--mebibytes N] [FILE]...`
//!
//! Every result is decoded by the reference library, and must be the same in each copy of the
//! input. `--columns` adds the sizes of each column. `--untimed` makes each call once, for a
//! profiler or a sanitizer.

#[allow(dead_code, unused_imports, reason = "only a part is used here")]
#[path = "../src/engine/gpu/compress/mod.rs"]
mod compress;
#[allow(dead_code, unused_imports, reason = "only a part is used here")]
#[path = "../src/cuda/mod.rs"]
mod cuda;

/// Benchmarks are built with `cfg(test)`, so the tests of the modules above look for this.
mod test_gpu {
    pub fn open() -> std::sync::Arc<crate::cuda::Device> {
        crate::cuda::Device::open(0).expect("the benchmark needs a GPU")
    }
}

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::sync::Arc;
use std::time::Instant;
use std::{env, thread};

use parquet::file::reader::{FileReader, SerializedFileReader};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use compress::rig::{
    CODECS, Page, Rig, assert_decodes_to, byte_planes, normal_floats, reference_size,
};
use compress::{Codec, compress};
use cuda::abi::Span;
use cuda::{Device, DeviceInfo};

const LANES: usize = 4;
const CALLS_PER_LANE: usize = 4;
const TIMINGS: usize = 5;

const ROW_SIZE: usize = 4096;
const PAGE_ROWS: usize = 192;
const EMBEDDING_PAGES: usize = 2;
const BIT_PACKED_RUN: usize = 504;
const BIT_PACKED_RUN_HEADER: u8 = 127;

struct Workload {
    name: String,
    pages: Vec<Page>,
    /// The column of each page, if it came from a file.
    columns: Vec<String>,
}

struct Options {
    /// Each lane's input is as many copies of the workload as make up this size.
    call_size: usize,
    by_column: bool,
    timed: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut options = Options {
        call_size: 64 << 20,
        by_column: false,
        timed: true,
    };
    let mut workloads = embeddings();
    let mut arguments = env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--bench" => {}
            "--columns" => options.by_column = true,
            "--untimed" => options.timed = false,
            "--mebibytes" => {
                let value = arguments.next().ok_or("--mebibytes needs a number")?;
                options.call_size = value.parse::<usize>()? << 20;
            }
            path => workloads.push(read_pages(path)?),
        }
    }
    println!("{}", DeviceInfo::of(0)?);
    let device = test_gpu::open();
    println!(
        "{:<24} {:<7} {:>12} {:>13} {:>7} {:>10} {:>8}",
        "input", "codec", "GB/s, 1 lane", "GB/s, 4 lanes", "size", "reference", "scratch"
    );
    for workload in &workloads {
        for codec in CODECS {
            measure(&device, workload, codec, &options);
        }
    }
    Ok(())
}

fn embeddings() -> Vec<Workload> {
    let rng = &mut StdRng::seed_from_u64(0);
    let floats = normal_floats(rng, EMBEDDING_PAGES * PAGE_ROWS * ROW_SIZE / 4);
    let mut workload = |name: &str, page: fn(&mut StdRng, &[u8]) -> Page| Workload {
        name: name.into(),
        pages: (floats.chunks(PAGE_ROWS * ROW_SIZE))
            .map(|values| page(rng, values))
            .collect(),
        columns: Vec::new(),
    };
    vec![
        workload("float32", |_, values| vec![values.to_vec()]),
        workload("float32, byte planes", |_, values| byte_planes(values)),
        workload("float32, 10% duplicates", |rng, values| {
            let mut values = values.to_vec();
            for row in (5..PAGE_ROWS).step_by(10) {
                let earlier = rng.random_range(0..row) * ROW_SIZE;
                values.copy_within(earlier..earlier + ROW_SIZE, row * ROW_SIZE);
            }
            vec![values]
        }),
        workload("int8 indices", |_, values| {
            let index = |value: &[u8]| (bytemuck::pod_read_unaligned::<f32>(value) * 32.0) as i8;
            let indices: Vec<_> = values.chunks(4).map(|value| index(value) as u8).collect();
            let runs: Vec<_> = indices.chunks(BIT_PACKED_RUN).collect();
            vec![runs.join(&BIT_PACKED_RUN_HEADER)]
        }),
    ]
}

fn read_pages(path: &str) -> Result<Workload, Box<dyn Error>> {
    let file = SerializedFileReader::new(File::open(path)?)?;
    let (mut pages, mut columns) = (Vec::new(), Vec::new());
    for index in 0..file.num_row_groups() {
        let group = file.get_row_group(index)?;
        for (column, chunk) in group.metadata().columns().iter().enumerate() {
            for page in group.get_column_page_reader(column)? {
                pages.push(vec![page?.buffer().to_vec()]);
                columns.push(chunk.column_path().string());
            }
        }
    }
    Ok(Workload {
        name: path.rsplit('/').next().unwrap_or(path).into(),
        pages,
        columns,
    })
}

/// A lane with its own input.
struct Worker {
    rig: Rig,
    input: Vec<Vec<Span>>,
}

fn measure(device: &Arc<Device>, workload: &Workload, codec: Codec, options: &Options) {
    let pages = &workload.pages;
    let size: usize = pages.iter().flatten().map(Vec::len).sum();
    let copies = options.call_size.div_ceil(size).max(1);
    let new_worker = |_| {
        let mut rig = Rig::new(device, 8 * copies * size + (1 << 20));
        let input = (0..copies).flat_map(|_| rig.upload(pages)).collect();
        Worker { rig, input }
    };
    let mut workers: Vec<_> = (0..LANES).map(new_worker).collect();

    let Worker { rig, input } = &mut workers[0];
    let memory_before = rig.pool.peak();
    let output = compress(&mut rig.lane, codec, input).unwrap();
    let scratch = rig.pool.peak() - memory_before;
    let compressed: Vec<_> = output.iter().map(|page| rig.download(page)).collect();
    let first_copy = &compressed[..pages.len()];
    assert!(
        compressed
            .chunks(pages.len())
            .all(|copy| copy == first_copy)
    );

    let mut columns = BTreeMap::<_, [usize; 3]>::new();
    let (mut ours, mut reference) = (0, 0);
    for (index, (compressed, page)) in first_copy.iter().zip(pages).enumerate() {
        assert_decodes_to(codec, compressed, page);
        let sizes = [
            page.concat().len(),
            compressed.len(),
            reference_size(codec, page),
        ];
        ours += sizes[1];
        reference += sizes[2];
        if let Some(column) = workload.columns.get(index).filter(|_| options.by_column) {
            let totals = columns.entry(column).or_default();
            (0..3).for_each(|i| totals[i] += sizes[i]);
        }
    }

    let call_size = (copies * size) as f64;
    let [alone, together] = [1, LANES].map(|lanes| {
        if options.timed {
            let rate = call_size * calls_per_second(&mut workers[..lanes], codec);
            format!("{:.1}", rate / 1e9)
        } else {
            "-".into()
        }
    });
    println!(
        "{:<24} {:<7} {alone:>12} {together:>13} {:>7.4} {:>10.4} {:>7.2}x",
        workload.name,
        format!("{codec:?}"),
        ours as f64 / size as f64,
        reference as f64 / size as f64,
        scratch as f64 / call_size,
    );
    for (column, [raw, ours, reference]) in columns {
        println!("  {column:<22} {raw:>10} bytes to {ours:>10}, reference {reference:>10}");
    }
}

/// The median rate of whole calls, with the host's work and waits, on all the workers at once.
fn calls_per_second(workers: &mut [Worker], codec: Codec) -> f64 {
    let run = |Worker { rig, input }: &mut Worker| {
        for _ in 0..CALLS_PER_LANE {
            let call = |lane: &mut _| compress(lane, codec, input);
            rig.lane.scoped(call).unwrap();
        }
        rig.lane.wait().unwrap();
    };
    let mut timings = [(); TIMINGS].map(|()| {
        let start = Instant::now();
        thread::scope(|scope| {
            for worker in workers.iter_mut() {
                scope.spawn(|| run(worker));
            }
        });
        start.elapsed()
    });
    timings.sort();
    (workers.len() * CALLS_PER_LANE) as f64 / timings[TIMINGS / 2].as_secs_f64()
}
