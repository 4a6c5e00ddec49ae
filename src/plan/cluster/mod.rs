//! Spreads a write over the executors of a cluster, whose scheduler and shuffle are someone else's.
//!
//! ```text
//! client      GpuWriteExec      begins the write, and commits the files that are reported back
//!                 │ Cluster::run
//! executors   WriteTaskExec     stages the files of all partitions in a task
//!             RepartitionExec   by key, unless the shuffle is skipped
//! ```
//!
//! `datafusion-gpu-ballista` implements [`Cluster`] for Ballista.

mod coordinator;
mod probe;
mod task;
mod wire;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;

pub(super) use coordinator::Coordinator;
pub(super) use probe::has_few_keys;
pub use task::WriteTaskExec;
pub(super) use wire::Order;

/// Runs physical plans on other machines.
#[async_trait]
pub trait Cluster: fmt::Debug + Send + Sync {
    /// Returns the rows of all partitions, each from exactly one successful task. A task may run
    /// several partitions of a [`WriteTaskExec`], and must then run them all.
    async fn run(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;
}

/// As an extension of a `SessionConfig`, sends that session's writes to a cluster.
#[derive(Debug)]
pub struct WriteOn(pub Arc<dyn Cluster>);
