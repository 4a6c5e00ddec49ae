//! The product as users meet it. GPU tests run on a card if there is one, else on the emulator.

mod audit;
mod cgroup;
mod devices;
#[path = "../emulator/load.rs"]
mod emulator;
mod encoding;
mod files;
mod frames;
mod generate;
mod interfaces;
mod keys;
mod memory;
mod ordering;
mod properties;
mod readers;
mod scan;
mod scan_damage;
mod scan_plans;
mod scan_readers;
mod scan_support;
mod scan_vectors;
mod slt;
mod statistics;
mod support;
mod tensors;
mod workers;
