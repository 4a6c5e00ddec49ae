//! The scheduler's and the executor's processes.

use std::io;
use std::net::{IpAddr, TcpListener};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;

use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use clap::Args;
use datafusion_gpu_ballista::{Scheduler, executor_config, scheduler_config};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use crate::{Outcome, parse_scheduler};

/// The scheduler's first line, before its address.
pub const LISTENING: &str = "Listening on ";
const HEARTBEAT_SECONDS: u64 = 1;

#[derive(Args)]
pub struct Network {
    /// The address to listen on. Nothing is authenticated, so open it only to a trusted network
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    bind_host: IpAddr,

    /// The name by which the other machines reach this one [default: --bind-host]
    #[arg(long, value_name = "HOST")]
    external_host: Option<String>,
}

impl Network {
    fn external_host(&self) -> Outcome<String> {
        match &self.external_host {
            None if self.bind_host.is_unspecified() => {
                Err("--external-host is needed with this --bind-host".into())
            }
            host => Ok(host.clone().unwrap_or_else(|| self.bind_host.to_string())),
        }
    }

    /// `port`, or for 0 one that is free now. Ballista binds an executor's ports itself.
    fn free_ports<const N: usize>(&self, ports: [u16; N]) -> io::Result<[u16; N]> {
        let held = ports.map(|port| TcpListener::bind((self.bind_host, port)));
        let mut found = [0; N];
        for (found, listener) in found.iter_mut().zip(held) {
            *found = listener?.local_addr()?.port();
        }
        Ok(found)
    }
}

#[derive(Args)]
pub struct SchedulerArgs {
    #[command(flatten)]
    network: Network,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 50050)]
    port: u16,

    /// The silence after which an executor counts as lost, and its tasks run again
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    executor_timeout: NonZeroU64,
}

#[derive(Args)]
pub struct ExecutorArgs {
    /// The cluster's scheduler
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050", value_parser = parse_scheduler)]
    scheduler: Scheduler,

    #[command(flatten)]
    network: Network,

    /// The port for shuffles; 0 takes a free one
    #[arg(long, default_value_t = 0)]
    port: u16,

    /// The port for the scheduler's calls; 0 takes a free one
    #[arg(long, default_value_t = 0)]
    grpc_port: u16,

    /// The partitions that it runs at once [default: one a core]
    #[arg(long, value_name = "COUNT")]
    vcores: Option<NonZeroUsize>,

    /// Host memory for its tasks, such as 64g [default: Ballista's share of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = datafusion_gpu_cli::parse_bytes)]
    memory_limit: Option<u64>,

    /// Where shuffles and spill go [default: the temporary directory]
    #[arg(long, value_name = "DIRECTORY")]
    work_dir: Option<PathBuf>,
}

fn log_warnings() {
    // The shuffle reader logs an error whenever a LIMIT has had enough. Real ones fail their task.
    let filter =
        "error,datafusion_gpu_sink=warn,ballista_core::execution_plans::shuffle_reader=off";
    env_logger::init_from_env(env_logger::Env::new().default_filter_or(filter));
}

pub async fn scheduler(args: SchedulerArgs) -> Outcome<()> {
    log_warnings();
    let (host, external_host) = (args.network.bind_host, args.network.external_host()?);
    let listener = tokio::net::TcpListener::bind((host, args.port)).await;
    let listener =
        listener.map_err(|error| format!("cannot listen on port {}: {error}", args.port))?;
    let (address, timeout) = (listener.local_addr()?, args.executor_timeout.get());
    let config = SchedulerConfig {
        bind_host: host.to_string(),
        bind_port: address.port(),
        external_host,
        executor_timeout_seconds: timeout,
        expire_dead_executor_interval_seconds: timeout.div_ceil(4),
        ..scheduler_config()
    };
    let cluster = BallistaCluster::new_from_config(&config).await?;
    let server =
        create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
    println!("{LISTENING}{address}");
    Ok(start_grpc_service_with_listener(listener, server).await?)
}

pub async fn executor(args: ExecutorArgs) -> Outcome<()> {
    log_warnings();
    let parent = args.work_dir.unwrap_or_else(std::env::temp_dir);
    let work_dir = tempfile::Builder::new()
        .prefix("executor-")
        .tempdir_in(parent)?;
    let [port, grpc_port] = args.network.free_ports([args.port, args.grpc_port])?;
    let config = ExecutorProcessConfig {
        bind_host: args.network.bind_host.to_string(),
        external_host: Some(args.network.external_host()?),
        port,
        grpc_port,
        scheduler_host: args.scheduler.host().into(),
        scheduler_port: args.scheduler.port(),
        vcores: args.vcores.map_or(0, NonZeroUsize::get),
        memory_pool_size: args.memory_limit,
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        ..executor_config(work_dir.path().to_string_lossy().into())
    };
    Ok(start_executor_process(Arc::new(config)).await?)
}
