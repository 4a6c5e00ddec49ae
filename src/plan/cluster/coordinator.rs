//! The client's side of a write on a cluster: it shapes the tasks' plan, and makes the one commit.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, config_err, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};
use futures::TryStreamExt;

use super::task::Assignment;
use super::wire::Description;
use super::{Cluster, Order, WriteTaskExec};
use crate::plan::listing::file_in_row;
use crate::sink::{Sealed, Write, WriteSpec, WrittenFile};

/// What S3 copies in one request, which is how a task's file is published there.
const LARGEST_COPY: usize = 5 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Spread {
    /// Each key goes to one task.
    ByKey,
    /// Each task writes the rows that it reads.
    InPlace,
    OneTask,
}

#[derive(Debug)]
pub struct Coordinator {
    cluster: Arc<dyn Cluster>,
    description: Description,
    spread: Spread,
}

impl Coordinator {
    pub fn new(
        cluster: Arc<dyn Cluster>,
        spec: &WriteSpec,
        parquet: &TableParquetOptions,
        declared: &[PhysicalSortExpr],
        is_one_stream: bool,
    ) -> Result<Self> {
        if spec.destination.url.scheme() != "file" && spec.options.max_file_size > LARGEST_COPY {
            return config_err!(
                "on a cluster, gpu.max_file_size can be at most 5 GiB in an object store"
            );
        }
        let (has_keys, is_sorted) = (!spec.key_columns.is_empty(), !spec.sort.is_empty());
        let spread = match spec.options.shuffle {
            _ if is_one_stream || spec.destination.single_file || is_sorted && !has_keys => {
                Spread::OneTask
            }
            Some(false) if !is_sorted => Spread::InPlace,
            _ if has_keys => Spread::ByKey,
            _ => Spread::InPlace,
        };
        let description = Description::new(spec, parquet, Order::of(declared))?;
        Ok(Self {
            cluster,
            description,
            spread,
        })
    }

    /// For EXPLAIN.
    pub fn describe(&self) -> &'static str {
        match self.spread {
            Spread::ByKey => "shuffle by key",
            Spread::InPlace => "no shuffle",
            Spread::OneTask => "one task",
        }
    }

    pub async fn write(
        &self,
        spec: &Arc<WriteSpec>,
        input: &Arc<dyn ExecutionPlan>,
        context: &Arc<TaskContext>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Vec<WrittenFile>> {
        let (input, sort) = with_sort_columns(without_dealing(input)?, &spec.sort)?;
        let input = self.spread_out(input, spec, context.session_config().target_partitions())?;
        // A scheduler may change a join, and with it the number of its partitions.
        let is_count_known = self.spread != Spread::InPlace
            || !input.exists(|node| Ok(node.children().len() > 1))?;
        let partitions = is_count_known.then(|| input.output_partitioning().partition_count());

        let write = Write::begin(Arc::clone(spec), None, context, metrics)
            .await?
            .unreported();
        let staged = async {
            let (mut description, ticket) = (self.description.clone(), write.delegate().await?);
            description.sort = sort;
            let tasks = WriteTaskExec::new(
                input,
                Arc::new(Assignment {
                    write: description,
                    ticket,
                }),
            )?;
            let reports = self
                .cluster
                .run(Arc::new(tasks), Arc::clone(context))
                .await?;
            files_of(&reports.try_collect::<Vec<_>>().await?, partitions)
        };
        match staged.await {
            Ok(files) => write.commit_delegated(files).await,
            Err(error) => write.abort().await.and(Err(error)),
        }
    }

    fn spread_out(
        &self,
        input: Arc<dyn ExecutionPlan>,
        spec: &WriteSpec,
        partitions: usize,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema = input.schema();
        let key = |index: &usize| {
            let column = Arc::new(Column::new(schema.field(*index).name(), *index));
            match schema.field(*index).data_type() {
                // The times of a day share a directory.
                DataType::Date64 => cast(column, &schema, DataType::Date32),
                _ => Ok(column as _),
            }
        };
        Ok(match self.spread {
            Spread::ByKey => {
                let keys = spec.key_columns.iter().map(key).collect::<Result<_>>()?;
                Arc::new(RepartitionExec::try_new(
                    input,
                    Partitioning::Hash(keys, partitions),
                )?)
            }
            _ if self.spread == Spread::OneTask
                && input.output_partitioning().partition_count() > 1 =>
            {
                Arc::new(CoalescePartitionsExec::new(input))
            }
            _ => input,
        })
    }
}

/// A cluster has no use for a round-robin repartition, and would drop it unseen.
fn without_dealing(plan: &Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let strip = |node: Arc<dyn ExecutionPlan>| match node.output_partitioning() {
        Partitioning::RoundRobinBatch(_) if node.is::<RepartitionExec>() => {
            Ok(Transformed::yes(Arc::clone(node.children()[0])))
        }
        _ => Ok(Transformed::no(node)),
    };
    Arc::clone(plan).transform_up(strip).data()
}

/// Computes the sort keys in the plan, so that no expression has to travel outside it.
fn with_sort_columns(
    input: Arc<dyn ExecutionPlan>,
    sort: &[PhysicalSortExpr],
) -> Result<(Arc<dyn ExecutionPlan>, Order)> {
    let column = |name: &str, index| Arc::new(Column::new(name, index)) as Arc<dyn PhysicalExpr>;
    let (schema, mut sort) = (input.schema(), sort.to_vec());
    let names = schema.fields().iter().map(|field| field.name()).enumerate();
    let mut columns: Vec<_> = names
        .map(|(index, name)| (column(name, index), name.clone()))
        .collect();
    for key in sort.iter_mut().filter(|key| !key.expr.is::<Column>()) {
        let name = key.expr.to_string();
        columns.push((
            std::mem::replace(&mut key.expr, column(&name, columns.len())),
            name,
        ));
    }
    match columns.len() > schema.fields().len() {
        true => Ok((
            Arc::new(ProjectionExec::try_new(columns, input)?),
            Order::of(&sort),
        )),
        false => Ok((input, Order::of(&sort))),
    }
}

fn files_of(reports: &[RecordBatch], partitions: Option<usize>) -> Result<Vec<Sealed>> {
    let (mut files, mut marks) = (Vec::new(), 0);
    for report in reports {
        let (staged, listing) = report.columns().split_last().expect("a report has columns");
        marks += staged.null_count();
        for (row, staged) in staged.as_string::<i32>().iter().enumerate() {
            if let Some(staged) = staged {
                files.push((
                    serde_json::from_str(staged).map_err(std::io::Error::from)?,
                    file_in_row(listing, row)?,
                ));
            }
        }
    }
    match partitions.filter(|partitions| *partitions != marks) {
        Some(partitions) => internal_err!(
            "{marks} of {partitions} partitions were reported, so nothing was published"
        ),
        None => Ok(files),
    }
}
