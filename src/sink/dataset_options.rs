//! The settings of a write without a query.

use datafusion::arrow::compute::SortOptions;
use datafusion::common::config::{ConfigField, TableParquetOptions};
use datafusion::common::{DataFusionError, Result, config_err};
use datafusion::prelude::SessionContext;

use crate::options::{GpuOptions, parse_flag};

/// How a [`DatasetWriter`](super::DatasetWriter) writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DatasetOptions {
    /// The key columns, outermost directory first.
    pub partition_by: Vec<String>,
    /// The columns that order each key's rows, over all appends. Without any, rows keep their order.
    pub order_by: Vec<(String, SortOptions)>,
    /// Whether the files have the key columns too.
    pub keep_partition_by_columns: bool,
    /// Whether a batch's memory may change once it is appended, as that of a NumPy array can.
    /// What the writer keeps on the host is then a copy.
    pub batches_are_reused: bool,
    /// The `format.*` options.
    pub parquet: TableParquetOptions,
    /// The `gpu.*` options.
    pub gpu: GpuOptions,
}

impl DatasetOptions {
    /// The session's settings, with no keys and no order.
    pub fn of_session(ctx: &SessionContext) -> Self {
        let config = ctx.copied_config();
        Self {
            keep_partition_by_columns: config.options().execution.keep_partition_by_columns,
            parquet: ctx.copied_table_options().parquet,
            gpu: config
                .options()
                .extensions
                .get()
                .cloned()
                .unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Sets an option from text. The name is that of a `gpu.*` or `format.*` option, with or
    /// without its prefix, or `keep_partition_by_columns`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if name == "keep_partition_by_columns" {
            self.keep_partition_by_columns = parse_flag(name, value)?;
            return Ok(());
        }
        if GpuOptions::has(name) || name.starts_with("gpu.") {
            return self.gpu.set(name, value);
        }
        match self.parquet.set(name.trim_prefix("format."), value) {
            Err(DataFusionError::Configuration(message)) if message.contains("not found") => {
                config_err!(
                    "unknown option '{name}'; the options are {}, keep_partition_by_columns, \
                 and DataFusion's for writing Parquet, such as compression and max_row_group_size",
                    GpuOptions::NAMES.join(", ")
                )
            }
            outcome => outcome.map_err(|error| error.context(format!("option '{name}'"))),
        }
    }
}
