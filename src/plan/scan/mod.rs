//! Feeds a write from Parquet files whose pages are decoded on the device, or, where it takes none,
//! whose lists of numbers are decoded by `pages::vectors`.
//!
//! ```text
//! split   which columns reach the files untouched: the heavy ones
//! light   DataFusion scans, filters and computes the others, and numbers the rows that are left
//! heavy   pages that hold those rows go to their decoder
//! ahead   while the rows before them are taken in
//! file    the two meet again by row number
//! ```
//!
//! All pruning, hive columns and schema adapting are thus DataFusion's own. Pages that the decoder
//! cannot take, for whatever reason, are read by parquet's own, which also judges the damaged.

mod ahead;
mod exec;
mod file;
mod heavy;
mod light;
mod split;

pub use exec::{GpuScanExec, ScanOnGpu};
pub(super) use split::{Decoder, reads_parquet};
