//! The ways in which a run of statements ends early.

use std::error::Error;
use std::fmt::{self, Display};

use crate::signals::Signal;

#[derive(Debug)]
pub enum Failure {
    Error(String),
    Stopped(Signal),
    /// `\q`, which unwinds like a failure and exits like a success.
    Quit,
}

impl Failure {
    /// Says where an error happened.
    pub fn at(self, place: impl Display) -> Self {
        match self {
            Self::Error(message) => Self::Error(format!("{place}: {message}")),
            other => other,
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Error(_) => 1,
            Self::Stopped(signal) => signal.exit_code(),
            Self::Quit => 0,
        }
    }
}

impl<E: Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.to_string())
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(message) => write!(f, "Error: {message}"),
            Self::Stopped(Signal::Interrupt) => f.write_str("Interrupted"),
            Self::Stopped(Signal::Terminate) => f.write_str("Terminated"),
            Self::Quit => Ok(()),
        }
    }
}
