//! datafusion-gpu-sink on [Ballista](https://datafusion.apache.org/ballista/), as it is.
//!
//! A client plans each write, has the executors stage its files, and commits them. Ballista's
//! scheduler and executors need only one more codec and the cloud stores, which
//! [`scheduler_config`] and [`executor_config`] add for people who build their own binaries.
//!
//! ```no_run
//! # async fn example() -> datafusion::error::Result<()> {
//! use datafusion::execution::SessionStateBuilder;
//! use datafusion::prelude::SessionContext;
//! use datafusion_gpu_ballista::Scheduler;
//! use datafusion_gpu_sink::GpuSinkExt;
//!
//! let session = SessionStateBuilder::new().with_default_features();
//! let session = Scheduler::at("localhost:50050")?.connect(session).await?;
//! let ctx = SessionContext::from(session.with_gpu_sink().build());
//! # Ok(()) }
//! ```
#![warn(missing_docs)]

mod client;
mod codec;
mod servers;

pub use client::Scheduler;
pub use codec::{WriteTaskCodec, physical_codec};
pub use servers::{executor_config, scheduler_config};
