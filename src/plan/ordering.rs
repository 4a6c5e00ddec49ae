//! Decides who orders the rows: the sink, DataFusion, or nobody.

use std::sync::Arc;

use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

#[derive(Clone, Debug)]
pub enum InputOrder {
    /// All partitions are read at once. The sink sorts if it was given keys to.
    Any,
    /// DataFusion delivers one stream in order.
    Kept {
        required: Option<LexOrdering>,
        reason: &'static str,
    },
}

pub struct Arranged {
    /// It may have gained columns to sort by, after its own.
    pub input: Arc<dyn ExecutionPlan>,
    pub input_order: InputOrder,
    pub sort: Vec<PhysicalSortExpr>,
    /// The order of the files' rows, as far as their own columns tell it.
    pub declared: Vec<PhysicalSortExpr>,
}

/// `input` is not yet optimised, so its ORDER BY is still one sort under projections.
pub fn arrange(
    input: Arc<dyn ExecutionPlan>,
    table_order: Option<LexOrdering>,
    is_on_cluster: bool,
) -> Result<Arranged> {
    let required = table_order
        .clone()
        .or_else(|| input.output_ordering().cloned());

    let (unsorted, query_order) = remove_sort(&input)?.unwrap_or_else(|| {
        // One stream in order would pass through one task, so a cluster sorts each key again.
        let again = input
            .output_ordering()
            .filter(|_| is_on_cluster && sort_below(&input).is_none());
        (
            Arc::clone(&input),
            again.map_or_default(|order| order.to_vec()),
        )
    });
    // The query's own order settles the ties in the table's.
    let sort: Vec<_> = table_order
        .into_iter()
        .flatten()
        .chain(query_order)
        .collect();

    let types = sort
        .iter()
        .map(|key| key.expr.data_type(&unsorted.schema()).map(SortField::new))
        .collect::<Result<Vec<_>>>()?;
    let reason = if sort.is_empty() {
        match sort_below(&input) {
            Some(sort) if sort.fetch().is_some() => Some("the sort has a LIMIT"),
            Some(_) => Some("another operator follows the sort"),
            None => required
                .is_some()
                .then_some("the input is in order already"),
        }
    } else if unsorted.boundedness().is_unbounded() {
        Some("the input has no end")
    } else if !RowConverter::supports_fields(&types) {
        Some("a sort key's type has no row format")
    } else {
        let is_one_stream = unsorted.output_partitioning().partition_count() == 1;
        (is_one_stream
            && unsorted
                .equivalence_properties()
                .ordering_satisfy(sort.clone())?)
        .then_some("the input is in order already")
    };
    Ok(match reason {
        Some(reason) => Arranged {
            input,
            declared: required.iter().flatten().cloned().collect(),
            input_order: InputOrder::Kept { required, reason },
            sort: Vec::new(),
        },
        None => Arranged {
            input: unsorted,
            input_order: InputOrder::Any,
            declared: sort.clone(),
            sort,
        },
    })
}

type Unsorted = (Arc<dyn ExecutionPlan>, Vec<PhysicalSortExpr>);

/// The plan without its sort, and that sort's keys in terms of what the plan then gives.
fn remove_sort(plan: &Arc<dyn ExecutionPlan>) -> Result<Option<Unsorted>> {
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        // An earlier sort would have to settle this one's ties.
        let can_go = sort.fetch().is_none() && sort_below(sort.input()).is_none();
        return Ok(can_go.then(|| (Arc::clone(sort.input()), sort.expr().to_vec())));
    }
    let Some(projection) = plan.downcast_ref::<ProjectionExec>() else {
        return Ok(None);
    };
    let Some((input, mut keys)) = remove_sort(projection.input())? else {
        return Ok(None);
    };
    let mut columns = projection.expr().to_vec();
    for key in &mut keys {
        let index = columns
            .iter()
            .position(|column| column.expr.eq(&key.expr))
            .unwrap_or_else(|| {
                columns.push(ProjectionExpr {
                    expr: Arc::clone(&key.expr),
                    alias: key.expr.to_string(),
                });
                columns.len() - 1
            });
        key.expr = Arc::new(Column::new(&columns[index].alias, index));
    }
    Ok(Some((
        Arc::new(ProjectionExec::try_new(columns, input)?),
        keys,
    )))
}

/// A sort whose order reaches the top of `plan`.
fn sort_below(plan: &Arc<dyn ExecutionPlan>) -> Option<&SortExec> {
    match (plan.downcast_ref::<SortExec>(), &plan.children()[..]) {
        (Some(sort), _) => Some(sort),
        (None, [child]) if plan.maintains_input_order()[0] => sort_below(child),
        _ => None,
    }
}
