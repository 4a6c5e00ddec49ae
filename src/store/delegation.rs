//! One write whose files are staged by tasks in other processes.
//!
//! Each try at a task stages whole files under a name of its own, inside the write's attempt. The
//! write publishes only the files that it is handed, and the rest go when the attempt is cleared.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::backend::Backend;
use super::layout::join;

/// What a task needs to stage files for a write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket(pub(super) Attempt);

impl Ticket {
    /// Where a task stages its files.
    pub(super) fn directory_of(&self, task: &str) -> String {
        join(&self.0.staged(), task)
    }

    pub(super) fn check_write_is_live(&self, backend: &dyn Backend) -> io::Result<()> {
        if backend.read(&self.0.owner())?.is_some() {
            return Ok(());
        }
        let problem = format!(
            "{} is not there: the write has ended, or this machine does not share its target",
            backend.show(&self.0.owner())
        );
        Err(io::Error::new(ErrorKind::NotFound, problem))
    }
}
