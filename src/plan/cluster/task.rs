//! The plan node that an executor runs.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::wire::Description;
use crate::plan::listing::{file_fields, files_as_columns};
use crate::plan::{GpuWriteExec, PartitionedParquetSink};
use crate::store::Ticket;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Assignment {
    pub write: Description,
    pub ticket: Ticket,
}

/// Stages the rows of all its input partitions as one part of a write, and publishes nothing.
///
/// The first output partition does the work. It gives a row for each file, and a row of NULLs for
/// each input partition, by which the client sees that it got every part once. The others are empty.
#[derive(Clone, Debug)]
pub struct WriteTaskExec {
    input: Arc<dyn ExecutionPlan>,
    assignment: Arc<Assignment>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl WriteTaskExec {
    pub(super) fn new(input: Arc<dyn ExecutionPlan>, assignment: Arc<Assignment>) -> Result<Self> {
        let mut fields = file_fields(&*assignment.write.schema()?, &assignment.write.key_names)?;
        fields.push(Field::new("staged", DataType::Utf8, true));
        // A key may have the name of another column.
        let numbered = (0..)
            .zip(fields)
            .map(|(n, field): (u32, Field)| field.with_name(n.to_string()).with_nullable(true));
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(Schema::new(Vec::from_iter(numbered)))),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Self {
            input,
            assignment,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// The node without its input, for a plan codec.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_string(&*self.assignment).map_err(std::io::Error::from)?;
        Ok(format!("{RELEASE} {json}").into_bytes())
    }

    /// Fails unless the bytes are of this very release. It needs no GPU.
    pub fn from_bytes(bytes: &[u8], input: Arc<dyn ExecutionPlan>) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let (release, json) = text
            .split_once(' ')
            .ok_or_else(|| exec_datafusion_err!("this is no write task"))?;
        if release != RELEASE {
            return exec_err!(
                "the client has datafusion-gpu-sink {release}, and this process {RELEASE}"
            );
        }
        Self::new(
            input,
            Arc::new(serde_json::from_str(json).map_err(std::io::Error::from)?),
        )
    }

    async fn stage(self, context: Arc<TaskContext>) -> Result<[RecordBatch; 2]> {
        let Assignment { write, ticket } = &*self.assignment;
        let sink = PartitionedParquetSink::with_metrics(
            write.spec(&self.input.schema())?,
            self.metrics.clone(),
        );
        let node = GpuWriteExec::new(Arc::clone(&self.input), sink).with_best_scan();
        let (staged, files): (Vec<_>, Vec<_>) = node
            .feed(Some(ticket.clone()), &context)
            .await?
            .hand_over()
            .await?
            .into_iter()
            .unzip();

        let schema = self.schema();
        let mut columns = files_as_columns(&files, &schema.fields()[1..=write.key_names.len()])?;
        let staged = staged
            .iter()
            .map(serde_json::to_string)
            .collect::<Result<Vec<_>, _>>();
        columns
            .push(Arc::new(StringArray::from(staged.map_err(std::io::Error::from)?)) as ArrayRef);
        let partitions = self.input.output_partitioning().partition_count();
        let marks = schema
            .fields()
            .iter()
            .map(|field| new_null_array(field.data_type(), partitions))
            .collect();
        Ok([
            RecordBatch::try_new(Arc::clone(&schema), columns)?,
            RecordBatch::try_new(schema, marks)?,
        ])
    }
}

impl DisplayAs for WriteTaskExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "WriteTaskExec: partitioned_by=[{}]",
            self.assignment.write.key_names.join(", ")
        )
    }
}

impl ExecutionPlan for WriteTaskExec {
    fn name(&self) -> &str {
        "WriteTaskExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = &children[..] else {
            return internal_err!("WriteTaskExec has one input");
        };
        Ok(Arc::new(Self::new(
            Arc::clone(input),
            Arc::clone(&self.assignment),
        )?))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        const ROWS_IN_A_MESSAGE: usize = 1024;
        let work = stream::iter((partition == 0).then(|| self.clone()))
            .then(move |task| task.stage(Arc::clone(&context)));
        let slices = |batch: RecordBatch| {
            let starts = (0..batch.num_rows()).step_by(ROWS_IN_A_MESSAGE);
            starts.map(move |start| {
                Ok(batch.slice(start, ROWS_IN_A_MESSAGE.min(batch.num_rows() - start)))
            })
        };
        let rows = work.map_ok(move |batches| stream::iter(batches.into_iter().flat_map(slices)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            rows.try_flatten(),
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
