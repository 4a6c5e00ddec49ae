//! Runs the program as a user would, each time in an empty directory.

mod flags;
mod keys;
mod sandbox;
mod scripts;
mod signals;
mod terminal;
