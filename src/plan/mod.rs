//! The seam with DataFusion: finds Parquet writes in a plan, and runs them on the sink.

pub mod cluster;
mod culprit;
mod exec;
mod listing;
mod ordering;
mod planner;
mod scan;
mod sink;
pub mod sql;
mod takeover;

use std::sync::Arc;

use datafusion::common::config::TableOptions;
use datafusion::execution::SessionStateBuilder;

pub use exec::GpuWriteExec;
pub use planner::clear_dead_writes;
pub use scan::GpuScanExec;
pub use sink::PartitionedParquetSink;

use crate::options::{GpuOptions, StatementOptions};

/// Installs the plugin on a session.
pub trait GpuSinkExt {
    /// Adds the `gpu.*` options, and takes over every write of Parquet files.
    ///
    /// Call it last: it builds on the builder's configuration and wraps its query planner.
    #[must_use]
    fn with_gpu_sink(self) -> Self;
}

impl GpuSinkExt for SessionStateBuilder {
    fn with_gpu_sink(mut self) -> Self {
        let config = self.config().get_or_insert_default();
        if config.options().extensions.get::<GpuOptions>().is_none() {
            config
                .options_mut()
                .extensions
                .insert(GpuOptions::default());
        }
        // datafusion-cli checks a statement's OPTIONS against these before the planner sees them.
        let defaults = TableOptions::default_from_session_config(config.options());
        self.table_options()
            .get_or_insert(defaults)
            .extensions
            .insert(StatementOptions);
        for factory in self
            .table_factories()
            .iter_mut()
            .flat_map(|factories| factories.values_mut())
        {
            *factory = Arc::new(takeover::TableFactory(Arc::clone(factory)));
        }
        let inner = self.query_planner().take();
        self.with_physical_optimizer_rule(Arc::new(scan::ScanOnGpu))
            .with_query_planner(Arc::new(planner::GpuQueryPlanner { inner }))
    }
}
