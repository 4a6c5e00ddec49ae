//! The prompt, with datafusion-cli's completion, highlighting and history file.

use datafusion_cli::helper::CliHelper;
use rustyline::Editor;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;

use crate::failure::Failure;
use crate::shell::Shell;
use crate::signals::Signal;

const HISTORY_FILE: &str = ".history";

pub async fn run(shell: &mut Shell) -> Result<(), Failure> {
    let mut editor = Editor::new()?;
    editor.load_history(HISTORY_FILE).ok();
    let outcome = converse(&mut editor, shell).await;
    if let Err(error) = editor.save_history(HISTORY_FILE) {
        eprintln!("Could not save {HISTORY_FILE}: {error}");
    }
    outcome
}

async fn converse(
    editor: &mut Editor<CliHelper, FileHistory>,
    shell: &mut Shell,
) -> Result<(), Failure> {
    loop {
        // The last statement may have changed the dialect.
        editor.set_helper(Some(CliHelper::new(&shell.dialect(), shell.color())));
        let entry = match editor.readline("> ") {
            Ok(entry) => entry,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(entry.trim_end())?;
        report(match entry.strip_prefix('\\') {
            Some(command) => shell.run_command(command).await,
            None => shell.run_sql(&entry).await,
        })?;
    }
}

/// Prints a failure that an interactive session survives, and passes on one that ends it.
pub fn report(outcome: Result<(), Failure>) -> Result<(), Failure> {
    match outcome {
        Err(failure @ (Failure::Error(_) | Failure::Stopped(Signal::Interrupt))) => {
            eprintln!("{failure}");
            Ok(())
        }
        other => other,
    }
}
