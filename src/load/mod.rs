//! Parquet and raw binary files into one row-major tensor, a share to each rank.
//!
//! ```text
//! listing   paths, globs and keys become files, in one order
//! survey    their rows are counted; `columns` reads one footer
//! plan      the shape is checked, and `share` picks the rank's rows
//! workers   jobs run on all cores, each for rows of its own
//!   groups    a job is rows of a row group, whose levels `rows` checks
//!   binary    a job is a stretch of a raw file
//! target    values are converted into host memory, or by `device` into a GPU's
//! ```

mod binary;
mod columns;
mod convert;
mod device;
mod dtype;
mod file;
mod groups;
mod listing;
mod options;
mod plan;
mod rows;
mod share;
mod survey;
mod target;
mod tensor;
mod workers;

use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnv;

pub use dtype::{DType, Element};
pub use options::{FileFormat, LoadOptions, PartitionKey};
pub use plan::TensorPlan;
pub use share::Share;
pub use target::{Destination, LoadStats};
pub use tensor::Tensor;

/// Listings or footers that are asked for at once.
const CONCURRENT_REQUESTS: usize = 32;

/// Reads files, directories and globs as one row-major tensor, in host or device memory.
///
/// URLs are looked up among the object stores of `runtime`. Dropping the future stops the load.
/// [`TensorPlan`] does the same in two steps, for memory that the caller supplies.
///
/// ```
/// # #[tokio::main] async fn main() -> datafusion::error::Result<()> {
/// use datafusion::prelude::SessionContext;
/// use datafusion_gpu_sink::{DType, LoadOptions, Share, load_tensor};
///
/// let ctx = SessionContext::new();
/// # let directory = tempfile::tempdir()?;
/// # std::env::set_current_dir(&directory)?;
/// let copy = "COPY (SELECT [value, -value] AS pair FROM range(5)) TO 'pairs.parquet'";
/// ctx.sql(copy).await?.collect().await?;
///
/// let options = LoadOptions {
///     share: Share::Even { rank: 1, world_size: 2 },
///     ..LoadOptions::new(DType::Int64)
/// };
/// let tensor = load_tensor(["pairs.parquet"], &options, &ctx.runtime_env()).await?;
/// assert_eq!(tensor.shape(), [2, 2]);
/// assert_eq!(tensor.to_vec::<i64>()?, [3, -3, 4, -4]);
/// # Ok(()) }
/// ```
pub async fn load_tensor(
    paths: impl IntoIterator<Item = impl AsRef<str>>,
    options: &LoadOptions,
    runtime: &RuntimeEnv,
) -> Result<Tensor> {
    TensorPlan::new(paths, options, runtime).await?.load().await
}
