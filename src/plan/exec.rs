//! The plan node that writes.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, ScalarValue, internal_err};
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

use super::ordering::{Arranged, InputOrder, arrange};
use super::scan::GpuScanExec;
use super::sink::{PartitionedParquetSink, as_input, display};
use crate::engine::cast_exactly;
use crate::options::GpuOptions;
use crate::sink::{Destination, Feeder, InputStream, WriteSpec, WrittenFile};

/// Reads all partitions of its input at once into a [`PartitionedParquetSink`].
///
/// Its one output partition has the row count, or under `gpu.return_files` a row for each file.
#[derive(Clone, Debug)]
pub struct GpuWriteExec {
    input: Arc<dyn ExecutionPlan>,
    input_order: InputOrder,
    /// Why the Parquet files that it reads are decoded on the host.
    stock_scan: Option<String>,
    sink: Arc<PartitionedParquetSink>,
    properties: Arc<PlanProperties>,
}

impl GpuWriteExec {
    /// Writes `input` in no order but that of each of its partitions.
    pub fn new(input: Arc<dyn ExecutionPlan>, sink: PartitionedParquetSink) -> Self {
        let count = |name| Field::new(name, DataType::UInt64, false);
        let spec = &sink.spec;
        let fields = if spec.options.return_files {
            let key = |index: &usize| {
                Field::new(
                    spec.schema.field(*index).name(),
                    spec.schema.field(*index).data_type().clone(),
                    true,
                )
            };
            let keys = spec.key_columns.iter().map(key);
            [Field::new("path", DataType::Utf8, false)]
                .into_iter()
                .chain(keys)
                .chain([count("rows"), count("bytes")])
                .collect()
        } else {
            vec![count("count")]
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
            stock_scan: None,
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
    ) -> Result<Self> {
        let Arranged {
            input,
            input_order,
            sort,
            declared,
        } = arrange(input, table_order)?;
        let spec = WriteSpec::new(
            destination,
            schema,
            parquet,
            options,
            (sort, &input.schema()),
            &declared,
        )?;
        Ok(Self {
            input_order,
            ..Self::new(input, PartitionedParquetSink::new(spec))
        })
    }

    /// Where the rows go.
    pub fn sink(&self) -> &PartitionedParquetSink {
        &self.sink
    }

    /// Takes the scan that stands for its input, or the reason for having none.
    pub(super) fn with_scan(&self, scan: Result<GpuScanExec, String>) -> Self {
        match scan {
            Ok(scan) => Self {
                input: Arc::new(scan),
                ..self.clone()
            },
            Err(reason) => Self {
                stock_scan: Some(reason),
                ..self.clone()
            },
        }
    }

    fn inputs(&self, feeder: &Arc<Feeder>, context: &Arc<TaskContext>) -> Result<Vec<InputStream>> {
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
        let mut columns: Vec<ArrayRef> = vec![Arc::new(StringArray::from_iter_values(
            files.iter().map(|file| &file.path),
        ))];
        for index in 0..self.sink.spec.key_columns.len() {
            let data_type = schema.field(1 + index).data_type();
            columns.push(match files {
                [] => new_empty_array(data_type),
                _ => cast_exactly(
                    &ScalarValue::iter_to_array(files.iter().map(|file| file.key[index].clone()))?,
                    data_type,
                )?,
            });
        }
        columns.push(Arc::new(UInt64Array::from_iter_values(
            files.iter().map(|file| file.rows),
        )));
        columns.push(Arc::new(UInt64Array::from_iter_values(
            files.iter().map(|file| file.bytes),
        )));
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

impl DisplayAs for GpuWriteExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut details = self.sink.describe();
        if let InputOrder::Kept { reason, .. } = self.input_order {
            details.push(("order", format!("kept from the input ({reason})")));
        }
        details.extend(
            self.stock_scan
                .iter()
                .map(|reason| ("scan", format!("stock ({reason})"))),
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
        let result = async move {
            let inputs = |feeder: &Arc<Feeder>| this.inputs(feeder, &context);
            this.result(&this.sink.write(inputs, &context).await?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            futures::stream::once(result),
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.sink.metrics()
    }
}
