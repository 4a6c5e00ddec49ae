//! `datafusion-gpu-ballista`: a scheduler, an executor, a shell for a cluster, or all on one machine.

mod local;
mod serve;

use std::error::Error;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use datafusion_gpu_ballista::Scheduler;
use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Partitioned Parquet writes on a Ballista cluster, on every executor's GPU
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the scheduler, which needs no GPU
    Scheduler(serve::SchedulerArgs),
    /// Run an executor, on the first GPU that it can see or else on the CPU
    Executor(serve::ExecutorArgs),
    /// Run SQL on a cluster
    Sql {
        /// The cluster's scheduler
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050", value_parser = parse_scheduler)]
        scheduler: Scheduler,
        #[command(flatten)]
        shell: ShellArgs,
    },
    /// Start a scheduler and executors on loopback, run SQL on them, and stop them
    Local {
        #[command(flatten)]
        cluster: local::LocalArgs,
        #[command(flatten)]
        shell: ShellArgs,
    },
}

type ShellArgs = datafusion_gpu_cli::Args;

fn parse_scheduler(address: &str) -> Result<Scheduler, String> {
    Scheduler::at(address).map_err(|error| error.message().into())
}

async fn shell(scheduler: &Scheduler, args: &ShellArgs) -> ExitCode {
    datafusion_gpu_cli::shell(args, async |session| scheduler.connect(session).await).await
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Args::parse().command {
        Command::Scheduler(args) => serve::scheduler(args).await.map(|()| ExitCode::SUCCESS),
        Command::Executor(args) => serve::executor(args).await.map(|()| ExitCode::SUCCESS),
        Command::Sql {
            scheduler,
            shell: args,
        } => Ok(shell(&scheduler, &args).await),
        Command::Local {
            cluster,
            shell: args,
        } => match local::start(&cluster).await {
            Ok(cluster) => Ok(shell(&cluster.scheduler, &args).await),
            Err(error) => Err(error),
        },
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("Error: {error}");
        ExitCode::FAILURE
    })
}
