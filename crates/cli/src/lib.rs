//! The shell of `datafusion-gpu-cli`, for programs that give it another session.

mod args;
mod context;
mod failure;
mod progress;
mod repl;
mod script;
mod secrets;
mod shell;
mod signals;
mod statements;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use datafusion::DATAFUSION_VERSION;
use datafusion::execution::SessionStateBuilder;
use datafusion_gpu_sink::find_devices;

pub use crate::args::{Args, parse_bytes};
use crate::failure::Failure;
use crate::progress::ProgressDisplay;
use crate::script::Script;
use crate::shell::Shell;
use crate::signals::Signals;

/// Changes the session before the plugin is installed on it.
pub trait Adapt:
    AsyncFnOnce(SessionStateBuilder) -> datafusion::error::Result<SessionStateBuilder>
{
}

impl<F: AsyncFnOnce(SessionStateBuilder) -> datafusion::error::Result<SessionStateBuilder>> Adapt
    for F
{
}

/// Sets up logging, runs what `args` ask for, and prints any error.
pub async fn shell(args: &Args, adapt: impl Adapt) -> ExitCode {
    let progress = ProgressDisplay::new(args.quiet);
    env_logger::Builder::from_env(
        env_logger::Env::new().default_filter_or("error,datafusion_gpu_sink=warn"),
    )
    .target(env_logger::Target::Pipe(Box::new(progress.clone())))
    .init();

    let outcome = if args.gpu_info {
        print_devices()
    } else {
        run(args, progress, adapt).await
    };
    match outcome {
        Ok(()) | Err(Failure::Quit) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::from(failure.exit_code())
        }
    }
}

fn print_devices() -> Result<(), Failure> {
    let devices =
        find_devices().map_err(|reason| Failure::Error(format!("No usable GPU: {reason}")))?;
    for device in devices {
        writeln!(io::stdout(), "{device}")?;
    }
    Ok(())
}

async fn run(args: &Args, progress: ProgressDisplay, adapt: impl Adapt) -> Result<(), Failure> {
    // Opened first: a mistyped name then stops the run before anything is written, and
    // `--data-path` does not change what the names mean.
    let scripts: Vec<_> = args
        .scripts()
        .iter()
        .map(|path| Script::open(path))
        .collect::<Result<_, _>>()?;
    if let Some(directory) = &args.data_path {
        env::set_current_dir(directory)
            .map_err(|error| Failure::from(error).at(directory.display()))?;
    }

    let interactive = args.is_repl() && io::stdin().is_terminal();
    let mut shell = Shell::new(
        args,
        progress.listener(),
        Signals::watch(interactive)?,
        adapt,
    )
    .await?;
    if !args.quiet {
        let version = env!("CARGO_PKG_VERSION");
        writeln!(
            io::stdout(),
            "DataFusion GPU CLI v{version} (DataFusion {DATAFUSION_VERSION})"
        )?;
    }

    for script in scripts {
        let outcome = script.run(&mut shell).await;
        if interactive {
            repl::report(outcome)?
        } else {
            outcome?
        }
    }
    for command in &args.command {
        shell.run_sql(command).await?;
    }
    if interactive {
        repl::run(&mut shell).await
    } else if args.is_repl() {
        Script::stdin().run(&mut shell).await
    } else {
        Ok(())
    }
}
