//! Watches, delays and fails the calls that the store layer makes.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Pass,
    Fail(ErrorKind),
    /// The call takes effect and then reports an error.
    LoseReply,
}

pub const BROKEN: Fate = Fate::Fail(ErrorKind::Other);

#[derive(Clone, Debug)]
pub struct Call {
    pub number: usize,
    pub action: String,
    pub path: String,
}

impl Call {
    pub fn publishes(&self, suffix: &str) -> bool {
        matches!(&*self.action, "link" | "put") && self.path.ends_with(suffix)
    }
}

type Rule = Arc<dyn Fn(&Call) -> Fate + Send + Sync>;

#[derive(Default)]
pub struct Faults {
    rule: Mutex<Option<Rule>>,
    calls: Mutex<Vec<Call>>,
}

impl Faults {
    /// Calls are numbered from zero again.
    pub fn set(&self, rule: impl Fn(&Call) -> Fate + Send + Sync + 'static) {
        *self.rule.lock() = Some(Arc::new(rule));
        self.calls.lock().clear();
    }

    /// Ends the rule, and returns the calls made under it.
    pub fn clear(&self) -> Vec<Call> {
        *self.rule.lock() = None;
        std::mem::take(&mut self.calls.lock())
    }

    pub fn fate(&self, action: &str, path: &str) -> Fate {
        let mut calls = self.calls.lock();
        let call = Call {
            number: calls.len(),
            action: action.to_owned(),
            path: path.to_owned(),
        };
        calls.push(call.clone());
        drop(calls);
        let rule = self.rule.lock().clone();
        rule.map_or(Fate::Pass, |rule| rule(&call))
    }
}

static WATCHED: Mutex<Vec<(PathBuf, Weak<Faults>)>> = Mutex::new(Vec::new());

/// Puts the system calls on paths below `directory` under `faults`.
pub fn watch(directory: &Path, faults: &Arc<Faults>) {
    let mut watched = WATCHED.lock();
    watched.retain(|(_, faults)| faults.strong_count() > 0);
    watched.push((directory.to_owned(), Arc::downgrade(faults)));
}

pub fn intercept<T>(
    action: &str,
    path: &Path,
    run: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let watcher = WATCHED.lock().iter().find_map(|(directory, faults)| {
        let below = path.strip_prefix(directory).ok()?;
        Some((faults.upgrade()?, below))
    });
    match watcher.map(|(faults, below)| faults.fate(action, &below.to_string_lossy())) {
        None | Some(Fate::Pass) => run(path),
        Some(Fate::Fail(kind)) => Err(io::Error::new(kind, "injected fault")),
        Some(Fate::LoseReply) => run(path).and(Err(io::Error::other("injected fault"))),
    }
}
