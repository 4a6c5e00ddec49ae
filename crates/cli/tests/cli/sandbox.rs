//! An empty working and home directory, and the program started in it.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_datafusion-gpu-cli");

/// A write that runs until it is stopped, and stages files from its start.
pub const ENDLESS_COPY: &str = "COPY (SELECT value % 4 AS k, repeat(md5(value::text), 100) AS text \
     FROM range(1000000000000)) TO 'out/' STORED AS PARQUET PARTITIONED BY (k) \
     OPTIONS ('format.compression' 'uncompressed', 'gpu.max_file_rows' '1000');";

pub struct Sandbox(TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Killed when a failed test drops it, since it may never end by itself.
pub struct Running(pub Child);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// The names in a directory, hidden ones too, in order.
    pub fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .env("HOME", self.0.path())
            .env("TERM", "xterm")
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env_remove("RUST_LOG")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        finish(self.command(PROGRAM).args(arguments), "")
    }

    /// Prints nothing but results, as CSV.
    pub fn csv(&self, arguments: &[&str]) -> Outcome {
        self.pipe(arguments, "")
    }

    pub fn pipe(&self, arguments: &[&str], input: &str) -> Outcome {
        finish(
            self.command(PROGRAM)
                .args(["--quiet", "--format=csv"])
                .args(arguments),
            input,
        )
    }
}

pub fn finish(command: &mut Command, input: &str) -> Outcome {
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    Outcome {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "gave up waiting for {what}"
        );
        sleep(Duration::from_millis(10));
    }
}

impl Outcome {
    /// Standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_failure(&self, code: i32, message: &str) {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert!(self.stderr.contains(message), "no {message:?} in {self:?}");
    }
}

impl Running {
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("the exit", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
