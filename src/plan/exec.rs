//! The plan node that writes.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, human_readable_size, internal_err};
use datafusion::datasource::sink::DataSink;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{
    Distribution, EquivalenceProperties, LexOrdering, OrderingRequirements, PhysicalExpr,
};
use datafusion::physical_plan::execution_plan::{EvaluationType, SchedulingType};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PlanProperties,
};

use super::cluster::{Coordinator, WriteOn};
use super::listing::{file_fields, files_as_columns};
use super::ordering::{Arranged, InputOrder, arrange};
use super::scan::{Decoder, GpuScanExec, reads_parquet};
use super::sink::{PartitionedParquetSink, as_input, display};

use crate::options::{Engine, GpuOptions};
use crate::sink::{Destination, Feeder, InputStream, Write, WriteSpec, WrittenFile};
use crate::store::Ticket;

/// Reads all partitions of its input at once into a [`PartitionedParquetSink`].
///
/// Its one output partition has the row count, or under `gpu.return_files` a row for each file.
#[derive(Clone, Debug)]
pub struct GpuWriteExec {
    input: Arc<dyn ExecutionPlan>,
    input_order: InputOrder,
    /// Why the Parquet files that it reads are decoded on the host.
    host_scan: Option<String>,
    /// Whether those files are too small for `auto` to take a GPU.
    has_small_files: bool,
    /// Present when the executors of a cluster do the writing.
    coordinator: Option<Arc<Coordinator>>,
    sink: Arc<PartitionedParquetSink>,
    properties: Arc<PlanProperties>,
}

impl GpuWriteExec {
    /// Writes `input` in no order but that of each of its partitions.
    pub fn new(input: Arc<dyn ExecutionPlan>, sink: PartitionedParquetSink) -> Self {
        let spec = &sink.spec;
        let fields = match spec.options.return_files {
            true => file_fields(&spec.schema, &spec.destination.key_names)
                .expect("the spec has found its keys"),
            false => vec![Field::new("count", DataType::UInt64, false)],
        };
        let schema = EquivalenceProperties::new(Arc::new(Schema::new(fields)));
        let properties = PlanProperties::new(
            schema,
            Partitioning::UnknownPartitioning(1),
            input.pipeline_behavior(),
            input.boundedness(),
        )
        .with_scheduling_type(SchedulingType::Cooperative)
        .with_evaluation_type(EvaluationType::Eager);
        Self {
            input,
            input_order: InputOrder::Any,
            host_scan: None,
            has_small_files: false,
            coordinator: None,
            sink: Arc::new(sink),
            properties: Arc::new(properties),
        }
    }

    /// Takes in the input's ORDER BY, and the order that the table declares.
    pub(super) fn plan(
        input: Arc<dyn ExecutionPlan>,
        destination: Destination,
        schema: SchemaRef,
        parquet: &TableParquetOptions,
        options: GpuOptions,
        table_order: Option<LexOrdering>,
        session: &dyn Session,
    ) -> Result<Self> {
        let cluster = session.config().get_extension::<WriteOn>();
        let Arranged {
            input,
            input_order,
            sort,
            declared,
        } = arrange(input, table_order, cluster.is_some())?;
        let spec = WriteSpec::new(
            destination,
            schema,
            parquet,
            options,
            (sort, &input.schema()),
            &declared,
        )?;
        let (spec, coordinator) = match cluster {
            Some(cluster) => {
                let is_one_stream = matches!(input_order, InputOrder::Kept { .. });
                let coordinator = Coordinator::new(
                    Arc::clone(&cluster.0),
                    &spec,
                    parquet,
                    &declared,
                    is_one_stream,
                )?;
                (spec, Some(Arc::new(coordinator)))
            }
            None => (spec.for_this_machine()?, None),
        };
        Ok(Self {
            input_order,
            coordinator,
            ..Self::new(input, PartitionedParquetSink::new(spec))
        })
    }

    /// Where the rows go.
    pub fn sink(&self) -> &PartitionedParquetSink {
        &self.sink
    }

    /// Puts a `GpuScanExec` over its input where that reads Parquet, and notes why the device
    /// decodes nothing, if so.
    pub(super) fn with_best_scan(mut self) -> Self {
        if self.coordinator.is_some()
            || self.input.is::<GpuScanExec>()
            || !reads_parquet(&self.input)
        {
            return self;
        }
        let scan = self.scan_on_device();
        let on_host = || {
            let scan = GpuScanExec::new(&self.input, &self.sink.spec, Decoder::Host);
            scan.ok().filter(|scan| scan.check_sizes().is_ok())
        };
        if let Some(scan) = scan.or_else(on_host) {
            self.input = Arc::new(scan);
        }
        self
    }

    fn scan_on_device(&mut self) -> Option<GpuScanExec> {
        let spec = &self.sink.spec;
        let (engine, least) = (spec.options.engine, spec.options.min_input_size);
        if engine == Engine::Cpu {
            return None;
        }
        self.host_scan = Some(match GpuScanExec::new(&self.input, spec, Decoder::Device) {
            Ok(scan) if engine == Engine::Auto && scan.stored_size() < least as u64 => {
                self.has_small_files = true;
                format!("the files have under {}", human_readable_size(least))
            }
            Ok(scan) if let Err(reason) = scan.check_sizes() => reason,
            // Asked last, since starting the driver takes longer than a small write.
            Ok(scan) => return spec.reason_against_gpu().is_none().then_some(scan),
            Err(reason) => reason,
        });
        None
    }

    /// Begins the write, or a task of one, and gives it all of the input.
    pub(super) async fn feed(
        &self,
        ticket: Option<Ticket>,
        context: &Arc<TaskContext>,
    ) -> Result<Write> {
        self.sink
            .feed(ticket, |feeder| self.inputs(feeder, context), context)
            .await
    }

    async fn write(&self, context: &Arc<TaskContext>) -> Result<Vec<WrittenFile>> {
        match &self.coordinator {
            Some(coordinator) => {
                coordinator
                    .write(&self.sink.spec, &self.input, context, &self.sink.metrics)
                    .await
            }
            None => self.feed(None, context).await?.commit().await,
        }
    }

    fn inputs(&self, feeder: &Arc<Feeder>, context: &Arc<TaskContext>) -> Result<Vec<InputStream>> {
        if self.has_small_files {
            feeder.expect_little();
        }
        let scan = self.input.downcast_ref::<GpuScanExec>();
        if let Some(scan) = scan.filter(|scan| scan.serves(&self.sink.spec)) {
            return scan.inputs(feeder, context);
        }
        let partitions = 0..self.input.output_partitioning().partition_count();
        partitions
            .map(|partition| {
                self.input
                    .execute(partition, Arc::clone(context))
                    .map(as_input)
            })
            .collect()
    }

    fn result(&self, files: &[WrittenFile]) -> Result<RecordBatch> {
        let schema = self.schema();
        if !self.sink.spec.options.return_files {
            let count = UInt64Array::from(vec![files.iter().map(|file| file.rows).sum::<u64>()]);
            return Ok(RecordBatch::try_new(schema, vec![Arc::new(count)])?);
        }
        let keys = &schema.fields()[1..=self.sink.spec.key_columns.len()];
        Ok(RecordBatch::try_new(
            Arc::clone(&schema),
            files_as_columns(files, keys)?,
        )?)
    }
}

impl DisplayAs for GpuWriteExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut details = self.sink.describe();
        if let Some(coordinator) = &self.coordinator {
            // Each executor chooses its own engine.
            details.retain(|(name, _)| matches!(*name, "target" | "partitioned_by" | "sort"));
            details.push(("cluster", coordinator.describe().into()));
        }
        if let InputOrder::Kept { reason, .. } = self.input_order {
            details.push(("order", format!("kept from the input ({reason})")));
        }
        details.extend(
            self.host_scan
                .iter()
                .filter(|_| self.sink.spec.reason_against_gpu().is_none())
                .map(|reason| match self.input.is::<GpuScanExec>() {
                    true => ("scan", format!("host ({reason})")),
                    false => ("scan", format!("stock ({reason})")),
                }),
        );
        if format != DisplayFormatType::TreeRender {
            write!(f, "GpuWriteExec: sink=")?;
        }
        display(&details, format, f)
    }
}

impl ExecutionPlan for GpuWriteExec {
    fn name(&self) -> &str {
        "GpuWriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![match self.input_order {
            InputOrder::Any => Distribution::UnspecifiedDistribution,
            InputOrder::Kept { .. } => Distribution::SinglePartition,
        }])
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        match &self.input_order {
            InputOrder::Any => vec![None],
            InputOrder::Kept { required, .. } => vec![required.clone().map(Into::into)],
        }
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![matches!(self.input_order, InputOrder::Kept { .. })]
    }

    /// One stream is spread over the cores here, and keeps its order.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (children.pop(), children.len()) {
            (Some(input), 0) => Ok(Arc::new(Self {
                input,
                ..Arc::unwrap_or_clone(self)
            })),
            _ => internal_err!("GpuWriteExec has one input"),
        }
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.sink
            .spec
            .sort
            .iter()
            .try_fold(TreeNodeRecursion::Continue, |state, key| {
                state.visit_sibling(|| f(&key.expr))
            })
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition != 0 {
            return internal_err!("GpuWriteExec has one partition");
        }
        let this = self.clone();
        let result = async move { this.result(&this.write(&context).await?) };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            futures::stream::once(result),
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.sink.metrics()
    }
}
