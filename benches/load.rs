//! Times `load_tensor` for the harness in `benches/load.py`.
//!
//! The argument is a [`Job`] as JSON. The runner prints `{}`, and then answers each line on
//! standard input with one load, as a line of JSON.

use std::error::Error;
use std::time::Instant;
use std::{env, io};

use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion_gpu_sink::{DType, LoadOptions, load_tensor};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Job {
    files: Vec<String>,
    column: String,
    device: Option<usize>,
    /// Also report a checksum, for which a tensor on the device is copied to the host.
    checks: bool,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // `cargo bench` and `cargo test --benches` start every benchmark with flags or with nothing.
    let Some(job) = env::args()
        .nth(1)
        .filter(|argument| argument.starts_with('{'))
    else {
        eprintln!("The runner takes its jobs from the harness: python3 benches/load.py --help");
        return Ok(());
    };
    let job: Job = serde_json::from_str(&job)?;
    let options = LoadOptions {
        columns: vec![job.column],
        device: job.device,
        ..LoadOptions::new(DType::Float32)
    };
    let runtime = RuntimeEnv::default();
    println!("{{}}");
    for request in io::stdin().lines() {
        request?;
        let start = Instant::now();
        let tensor = load_tensor(&job.files, &options, &runtime).await?;
        let seconds = start.elapsed().as_secs_f64();
        let mut metrics =
            json!({ "bytes": tensor.plan().byte_len(), "gpu_rows": tensor.stats().gpu_rows });
        if job.checks {
            metrics["checksum"] = json!(checksum(&tensor.to_vec()?, tensor.shape()[1]));
        }
        drop(tensor);
        println!("{}", json!({ "seconds": seconds, "metrics": metrics }));
    }
    Ok(())
}

/// The sum of each row's bits, weighted by its number from 1, modulo 2^64.
fn checksum(elements: &[f32], width: usize) -> u64 {
    let sums = elements.chunks(width).map(|row| {
        row.iter()
            .map(|value| u64::from(value.to_bits()))
            .sum::<u64>()
    });
    sums.zip(1..).fold(0, |all: u64, (sum, number)| {
        all.wrapping_add(sum.wrapping_mul(number))
    })
}
