//! Partitioned Parquet writes for Apache DataFusion, on the GPU with a CPU fallback.
//!
//! One call installs the plugin. It then runs `COPY`, `INSERT` into a listing table and
//! `DataFrame::write_parquet`: in bounded memory, with one file a key, and all or nothing.
//!
//! ```
//! # #[tokio::main] async fn main() -> datafusion::error::Result<()> {
//! use datafusion::execution::SessionStateBuilder;
//! use datafusion::prelude::SessionContext;
//! use datafusion_gpu_sink::GpuSinkExt;
//!
//! let state = SessionStateBuilder::new().with_default_features().with_gpu_sink().build();
//! let ctx = SessionContext::new_with_state(state);
//! # let directory = tempfile::tempdir()?;
//! # std::env::set_current_dir(&directory)?;
//! let copy = "COPY (SELECT value % 3 AS centroid, [random(), random()] AS embedding FROM range(100))
//!             TO 'out/' STORED AS PARQUET PARTITIONED BY (centroid)";
//! ctx.sql(copy).await?.collect().await?;
//! assert_eq!(std::fs::read_dir("out")?.count(), 3);
//! # Ok(()) }
//! ```
//!
//! [`GpuOptions`] lists the settings, and [`DatasetWriter`] appends batches without a query.
//! [`load_tensor`] reads the files back as one tensor, a share to each rank.

// Imports point one way: plan → sink → engine → decode → cuda. format, pages, store and memory
// serve them, and know nothing above themselves. `sink` tells the whole way of a row.
#![warn(missing_docs)]

#[cfg(feature = "cloud")]
mod cloud;
mod cuda;
mod decode;
mod engine;
mod format;
mod frame;
mod load;
mod memory;
mod metrics;
mod options;
mod pages;
mod plan;
mod sink;
mod store;
#[cfg(test)]
mod test_gpu;

#[cfg(feature = "cloud")]
pub use cloud::CloudStores;
pub use cuda::{CudaError, DeviceInfo, find_devices};
pub use frame::{ArrowDeviceArray, Frame, Owner, Place, RawTensor, dlpack};
pub use load::{
    DType, Destination, Element, FileFormat, LoadOptions, LoadStats, PartitionKey, Share, Tensor,
    TensorPlan, load_tensor,
};
pub use metrics::{Progress, ProgressListener};
pub use options::{Engine, FloatEncoding, GpuOptions};
pub use plan::cluster;
pub use plan::sql::*;
pub use plan::{GpuScanExec, GpuSinkExt, GpuWriteExec, PartitionedParquetSink, clear_dead_writes};
pub use sink::{DatasetOptions, DatasetWriter, WrittenFile};
pub use store::WriteMode;
