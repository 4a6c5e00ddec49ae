//! The sink as DataFusion sees it.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::runtime::JoinSet;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::datasource::sink::DataSink;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::{StreamExt, TryStreamExt, stream};

use crate::engine::{CORES, gpu};
use crate::options::{Engine, GpuOptions};
use crate::sink::{Destination, Feeder, Input, InputStream, Rebatcher, Write, WriteSpec};
use crate::store::{Ticket, WriteMode};

/// Writes Parquet files, one directory a partition key, and publishes all of them or none.
///
/// [`GpuWriteExec`](crate::GpuWriteExec) feeds it from many partitions at once. As a
/// [`DataSink`], it takes one stream, in plans that are built by hand.
#[derive(Debug)]
pub struct PartitionedParquetSink {
    pub(super) spec: Arc<WriteSpec>,
    pub(super) metrics: ExecutionPlanMetricsSet,
}

pub(super) fn as_input(batches: SendableRecordBatchStream) -> InputStream {
    batches.map_ok(Input::from).boxed()
}

pub(super) fn destination_of(config: &FileSinkConfig) -> Result<Destination> {
    let url = config
        .table_paths
        .first()
        .ok_or_else(|| plan_datafusion_err!("the sink has no path to write to"))?;
    Ok(Destination {
        url: url.clone(),
        single_file: config.table_partition_cols.is_empty()
            && config.file_output_mode.single_file_output(url),
        key_names: config
            .table_partition_cols
            .iter()
            .map(|(name, _)| name.clone())
            .collect(),
        keep_keys: config.keep_partition_by_columns,
    })
}

impl PartitionedParquetSink {
    /// Takes what DataFusion's `ParquetSink` does, and the `gpu.*` options.
    pub fn try_new(
        config: &FileSinkConfig,
        parquet: &TableParquetOptions,
        mut options: GpuOptions,
    ) -> Result<Self> {
        match config.insert_op {
            InsertOp::Append => {}
            InsertOp::Overwrite => options.write_mode = WriteMode::Overwrite,
            InsertOp::Replace => return plan_err!("rows in Parquet files cannot be replaced"),
        }
        let schema = config.output_schema();
        WriteSpec::new(
            destination_of(config)?,
            Arc::clone(schema),
            parquet,
            options,
            (Vec::new(), schema),
            &[],
        )?
        .for_this_machine()
        .map(Self::new)
    }

    pub(super) fn new(spec: WriteSpec) -> Self {
        Self::with_metrics(spec, ExecutionPlanMetricsSet::new())
    }

    pub(super) fn with_metrics(spec: WriteSpec, metrics: ExecutionPlanMetricsSet) -> Self {
        Self {
            spec: Arc::new(spec),
            metrics,
        }
    }

    /// Reads all streams at once. The order of each is kept within a key.
    pub(super) async fn feed(
        &self,
        ticket: Option<Ticket>,
        streams: impl FnOnce(&Arc<Feeder>) -> Result<Vec<InputStream>>,
        context: &TaskContext,
    ) -> Result<Write> {
        let write = Write::begin(Arc::clone(&self.spec), ticket, context, &self.metrics).await?;
        let streams = match streams(write.feeder()) {
            Ok(streams) => streams,
            Err(error) => return write.abort().await.and(Err(error)),
        };
        let at_once = (CORES.current_num_threads() / streams.len().max(1)).max(1);
        let mut feeders = JoinSet::new();
        for batches in streams {
            let (feeder, mut rebatcher) = (Arc::clone(write.feeder()), Rebatcher::default());
            let ready =
                batches
                    .map(Some)
                    .chain(stream::iter([None]))
                    .map(move |batch| match batch {
                        Some(batch) => rebatcher.push(batch?),
                        None => Ok(rebatcher.flush()),
                    });
            feeders.spawn(async move {
                feeder
                    .feed(
                        ready
                            .map_ok(|ready| stream::iter(ready).map(Ok))
                            .try_flatten(),
                        at_once,
                    )
                    .await
            });
        }
        while let Some(fed) = feeders.join_next().await {
            if let Err(error) =
                fed.unwrap_or_else(|error| Err(DataFusionError::ExecutionJoin(Box::new(error))))
            {
                feeders.abort_all();
                while feeders.join_next().await.is_some() {}
                return write.abort().await.and(Err(error));
            }
        }
        Ok(write)
    }

    /// Names and values for EXPLAIN.
    pub(super) fn describe(&self) -> Vec<(&'static str, String)> {
        let WriteSpec {
            destination,
            options,
            layout,
            sort,
            ..
        } = &*self.spec;
        let reason = (options.engine != Engine::Cpu)
            .then(|| self.spec.reason_against_gpu())
            .flatten();
        let uses_gpu = options.engine != Engine::Cpu && reason.is_none();
        let engine = match reason {
            Some(reason) => format!("cpu ({reason})"),
            None if !uses_gpu => "cpu".to_string(),
            None if options.engine == Engine::Gpu || options.min_input_size == 0 => {
                "gpu".to_string()
            }
            None => format!(
                "gpu (cpu under {})",
                datafusion::common::human_readable_size(options.min_input_size)
            ),
        };
        let host_columns = self
            .spec
            .host_columns()
            .into_iter()
            .map(|(name, reason)| format!("{name} ({reason})"));
        let host_compressed = layout
            .leaves
            .iter()
            .filter(|leaf| gpu::compresses_on_host(leaf.compression));
        let lists = [
            (
                "devices",
                Some(self.spec.devices())
                    .filter(|devices| uses_gpu && devices.len() > 1)
                    .into_iter()
                    .flatten()
                    .map(usize::to_string)
                    .collect(),
            ),
            ("partitioned_by", destination.key_names.clone()),
            ("sort", sort.iter().map(ToString::to_string).collect()),
            ("cpu_columns", host_columns.filter(|_| uses_gpu).collect()),
            (
                "cpu_compression",
                host_compressed
                    .filter(|_| uses_gpu)
                    .map(|leaf| leaf.descr.path().string())
                    .collect(),
            ),
        ];
        let lists = lists
            .into_iter()
            .filter(|(_, items)| !items.is_empty())
            .map(|(name, items)| (name, format!("[{}]", items.join(", "))));
        [("target", destination.location()), ("engine", engine)]
            .into_iter()
            .chain(lists)
            .collect()
    }
}

pub(super) fn display(
    details: &[(&str, String)],
    format: DisplayFormatType,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let details: Vec<_> = details
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    match format {
        DisplayFormatType::TreeRender => {
            write!(f, "sink=PartitionedParquetSink\n{}", details.join("\n"))
        }
        _ => write!(f, "PartitionedParquetSink({})", details.join(", ")),
    }
}

impl DisplayAs for PartitionedParquetSink {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        display(&self.describe(), format, f)
    }
}

#[async_trait]
impl DataSink for PartitionedParquetSink {
    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn schema(&self) -> &SchemaRef {
        &self.spec.schema
    }

    async fn write_all(
        &self,
        data: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        Ok(self
            .feed(None, |_| Ok(vec![as_input(data)]), context)
            .await?
            .commit()
            .await?
            .iter()
            .map(|file| file.rows)
            .sum())
    }
}
