//! `datafusion-gpu-cli`: datafusion-cli's flags, prompt, functions and object stores, with
//! datafusion-gpu-sink loaded.

use std::process::ExitCode;

use clap::Parser;
use datafusion_gpu_cli::Args;
use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    datafusion_gpu_cli::shell(&Args::parse(), async |session| Ok(session)).await
}
