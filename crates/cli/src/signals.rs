//! Turns Ctrl-C and SIGTERM into dropping the running statement, which makes a write clean up.

use std::io;
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Tools such as `timeout` signal a process and then its group. The echo must not end the cleanup.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Interrupt = 2,
    Terminate = 15,
}

impl Signal {
    /// What a shell reports for a process that died of this signal.
    pub fn exit_code(self) -> u8 {
        128 + self as u8
    }
}

#[derive(Clone, Default)]
pub struct Signals {
    running: Arc<Mutex<Option<oneshot::Sender<Signal>>>>,
}

impl Signals {
    /// Takes over both signals. Between statements they end the process, but for Ctrl-C in an
    /// interactive session.
    pub fn watch(interactive: bool) -> io::Result<Self> {
        let mut interrupts = signal(SignalKind::interrupt())?;
        let mut terminations = signal(SignalKind::terminate())?;
        let signals = Self::default();
        let running = Arc::clone(&signals.running);
        tokio::spawn(async move {
            let mut delivered: Option<(Signal, Instant)> = None;
            loop {
                let received = tokio::select! {
                    Some(()) = interrupts.recv() => Signal::Interrupt,
                    Some(()) = terminations.recv() => Signal::Terminate,
                    else => return,
                };
                let is_echo =
                    delivered.is_some_and(|(last, at)| last == received && at.elapsed() < ECHO);
                if let Some(statement) = running.lock().take() {
                    statement.send(received).ok();
                    delivered = Some((received, Instant::now()));
                } else if !(is_echo || interactive && received == Signal::Interrupt) {
                    process::exit(received.exit_code().into());
                }
            }
        });
        Ok(signals)
    }

    /// Runs `statement` to its end, or drops it when a signal arrives.
    pub async fn guard<T>(&self, statement: impl Future<Output = T>) -> Result<T, Signal> {
        let (sender, mut receiver) = oneshot::channel();
        *self.running.lock() = Some(sender);
        let output = tokio::select! {
            output = statement => output,
            Ok(signal) = &mut receiver => return Err(signal),
        };
        self.running.lock().take();
        // A signal that came as the statement ended still stops the statements after it.
        receiver.try_recv().map_or(Ok(output), Err)
    }
}
