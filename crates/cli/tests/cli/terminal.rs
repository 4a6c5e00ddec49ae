//! The prompt and the progress line, on a pseudo-terminal.

use std::fs::{self, File};
use std::io::Write;

use tempfile::NamedTempFile;

use crate::sandbox::{ENDLESS_COPY, PROGRAM, Running, Sandbox, wait_until};

const ON_A_TERMINAL: &str =
    "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
const CTRL_C: &str = "\x03";
/// The hint that an empty prompt shows.
const PROMPT: &str = "for help";

struct Terminal {
    running: Running,
    screen: NamedTempFile,
    seen: usize,
}

impl Terminal {
    fn open(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let screen = NamedTempFile::new().unwrap();
        let mut command = sandbox.command("python3");
        command.args(["-c", ON_A_TERMINAL, PROGRAM]).args(arguments);
        let child = command
            .stdout(File::create(&screen).unwrap())
            .spawn()
            .unwrap();
        Self {
            running: Running(child),
            screen,
            seen: 0,
        }
    }

    fn press(&mut self, keys: &str) {
        self.running
            .0
            .stdin
            .as_ref()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
    }

    fn enter(&mut self, line: &str) {
        self.expect(PROMPT);
        self.press(&format!("{line}\r"));
    }

    fn printed(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.screen).unwrap())
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        wait_until(text, || {
            let found = self.printed()[self.seen..].find(text);
            self.seen += found.map_or(0, |at| at + text.len());
            found.is_some()
        });
    }
}

#[test]
fn the_prompt_outlives_an_error_and_an_interrupted_write() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::open(&sandbox, &[]);
    terminal.enter("SELECT * FROM missing;");
    terminal.expect("not found");

    terminal.enter(ENDLESS_COPY);
    for part in ["Writing: ", " rows, ", " files, ", "B/s"] {
        terminal.expect(part);
    }
    terminal.press(CTRL_C);
    terminal.expect("Interrupted");

    terminal.enter(
        r#"COPY (SELECT 1 AS "a b", 2) TO 'kept/' STORED AS PARQUET PARTITIONED BY ("a b");"#,
    );
    terminal.expect("1 row(s) fetched");
    terminal.enter("\\q");
    assert_eq!(terminal.running.exit_code(), Some(0));
    assert_eq!(sandbox.list(""), [".history", "kept"]);
    assert_eq!(sandbox.list("kept"), ["a b=1"]);
}
