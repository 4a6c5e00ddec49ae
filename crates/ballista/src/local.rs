//! A whole cluster as child processes on loopback.

use std::io::{self, BufRead, BufReader};
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use clap::Args;
use datafusion_gpu_ballista::Scheduler;
use datafusion_gpu_sink::find_devices;
use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;

use crate::Outcome;
use crate::serve::LISTENING;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Args)]
pub struct LocalArgs {
    /// The executors to start, which take the GPUs in turn
    #[arg(long, value_name = "COUNT", default_value = "2", value_parser = clap::value_parser!(u16).range(1..=256))]
    executors: u16,

    /// Where shuffles and spill go [default: the temporary directory]
    #[arg(long, value_name = "DIRECTORY")]
    work_dir: Option<PathBuf>,
}

/// Dropping it stops the processes, and then removes their files.
pub struct LocalCluster {
    pub scheduler: Scheduler,
    _processes: Processes,
    _work_dir: TempDir,
}

#[derive(Default)]
struct Processes(Vec<Child>);

impl Processes {
    fn start(
        &mut self,
        role: &str,
        adapt: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<&mut Child> {
        let mut command = Command::new(env::current_exe()?);
        // In a group of its own, it is spared the Ctrl-C that stops a statement.
        adapt(command.arg(role).stdin(Stdio::null()).process_group(0));
        // SAFETY: the hook is one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        Ok(self.0.push_mut(command.spawn()?))
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for process in self.0.iter_mut().rev() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

/// The GPUs by the names that a child's `CUDA_VISIBLE_DEVICES` must use.
fn device_names() -> Vec<String> {
    let visible = env::var(VISIBLE_DEVICES).ok();
    let name = |ordinal: usize| match &visible {
        Some(names) => names.split(',').nth(ordinal).map(str::to_owned),
        None => Some(ordinal.to_string()),
    };
    let devices = find_devices().unwrap_or_default();
    devices
        .iter()
        .filter_map(|device| name(device.ordinal))
        .collect()
}

/// Call it on the main thread, with whose end the children end.
pub async fn start(args: &LocalArgs) -> Outcome<LocalCluster> {
    let parent = std::path::absolute(args.work_dir.clone().unwrap_or_else(env::temp_dir))?;
    let work_dir = tempfile::Builder::new()
        .prefix("cluster-")
        .tempdir_in(parent)?;
    let mut processes = Processes::default();
    let scheduler = processes.start("scheduler", |command| {
        command.arg("--port=0").stdout(Stdio::piped())
    })?;
    let mut line = String::new();
    BufReader::new(scheduler.stdout.as_mut().expect("piped above")).read_line(&mut line)?;
    let address = line
        .trim()
        .strip_prefix(LISTENING)
        .ok_or("the scheduler did not start")?;

    let (count, devices) = (usize::from(args.executors), device_names());
    let cores = thread::available_parallelism()
        .map_or(1, NonZeroUsize::get)
        .div_ceil(count);
    for number in 0..count {
        let device = devices
            .iter()
            .cycle()
            .nth(number)
            .map(|name| (VISIBLE_DEVICES, name));
        processes.start("executor", |command| {
            command.args([
                "--scheduler",
                address,
                "--vcores",
                &cores.to_string(),
                "--work-dir",
            ]);
            command.arg(work_dir.path()).envs(device)
        })?;
    }
    let scheduler = Scheduler::at(address)?;
    while scheduler.executor_cores().await?.len() < count {
        if processes
            .0
            .iter_mut()
            .any(|process| !matches!(process.try_wait(), Ok(None)))
        {
            return Err("an executor did not start".into());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(LocalCluster {
        scheduler,
        _processes: processes,
        _work_dir: work_dir,
    })
}
