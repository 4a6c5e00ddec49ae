//! The progress line of a long write. indicatif draws it only when standard error is a terminal.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use datafusion_gpu_sink::{Progress, ProgressListener};
use indicatif::{HumanBytes, HumanCount, MultiProgress, ProgressBar, ProgressDrawTarget};
use parking_lot::Mutex;

/// A write that ends sooner than this would only flicker.
const SHOW_AFTER: Duration = Duration::from_millis(500);

/// Standard error, shared between progress lines and log messages.
#[derive(Clone)]
pub struct ProgressDisplay(MultiProgress);

impl ProgressDisplay {
    pub fn new(quiet: bool) -> Self {
        let target = if quiet {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        };
        Self(MultiProgress::with_draw_target(target))
    }

    pub fn listener(self) -> ProgressListener {
        let bars = Mutex::new(HashMap::<u64, ProgressBar>::new());
        ProgressListener::new(move |progress: &Progress| {
            let mut bars = bars.lock();
            if progress.done {
                if let Some(bar) = bars.remove(&progress.write) {
                    bar.finish_and_clear();
                }
            } else if progress.elapsed >= SHOW_AFTER {
                let bar = bars
                    .entry(progress.write)
                    .or_insert_with(|| self.0.add(ProgressBar::new_spinner()));
                bar.set_message(describe(progress));
                bar.tick();
            }
        })
    }
}

impl Write for ProgressDisplay {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stderr().write(message))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

fn describe(progress: &Progress) -> String {
    let seconds = progress.elapsed.as_secs_f64();
    format!(
        "Writing: {} rows, {}, {} files, {}/s, {seconds:.0} s",
        HumanCount(progress.rows),
        HumanBytes(progress.bytes),
        HumanCount(progress.files),
        HumanBytes((progress.bytes as f64 / seconds) as u64),
    )
}
