//! Ctrl-C and SIGTERM.

use std::io::{BufRead, BufReader, Read, Write};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::sandbox::{ENDLESS_COPY, PROGRAM, Running, Sandbox, wait_until};

#[test]
fn a_signalled_write_leaves_nothing_and_drew_no_progress_into_a_pipe() {
    for (prefix, signal, code, message) in [
        ("", Signal::INT, 130, "Interrupted\n"),
        ("", Signal::TERM, 143, "Terminated\n"),
        // Runs the write on a task of its own.
        ("EXPLAIN ANALYZE", Signal::TERM, 143, "Terminated\n"),
    ] {
        let copy = format!("{prefix} {ENDLESS_COPY}");
        let sandbox = Sandbox::new();
        let arguments = [
            "-c",
            "SET gpu.engine = 'cpu'",
            &copy,
            "COPY (SELECT 1) TO 'next.parquet'",
        ];
        let mut running = Running(sandbox.command(PROGRAM).args(arguments).spawn().unwrap());
        wait_until("staged files", || !sandbox.list("").is_empty());
        // Long enough for a terminal to get a progress line.
        sleep(Duration::from_secs(1));

        // Twice, as `timeout` does.
        kill_process(Pid::from_child(&running.0), signal).unwrap();
        kill_process(Pid::from_child(&running.0), signal).unwrap();
        assert_eq!(running.exit_code(), Some(code));
        assert_eq!(sandbox.list(""), [""; 0]);
        let mut stderr = String::new();
        running
            .0
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut stderr)
            .unwrap();
        assert_eq!(stderr, message);
    }
}

#[test]
fn a_signal_ends_the_wait_for_piped_input() {
    let sandbox = Sandbox::new();
    let mut running = Running(
        sandbox
            .command(PROGRAM)
            .args(["-q", "--format=csv"])
            .spawn()
            .unwrap(),
    );
    writeln!(running.0.stdin.as_ref().unwrap(), "SELECT 1 AS answered;").unwrap();
    let mut replies = BufReader::new(running.0.stdout.take().unwrap()).lines();
    assert_eq!(replies.next().unwrap().unwrap(), "answered");
    kill_process(Pid::from_child(&running.0), Signal::TERM).unwrap();
    assert_eq!(running.exit_code(), Some(143));
}
