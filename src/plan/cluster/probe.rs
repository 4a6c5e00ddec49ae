//! Finds out whether a write has so few keys that a shuffle would leave most executors idle.

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::collect;

use crate::plan::culprit::scanned_locations;

const HANDFUL: usize = 16;

/// Reads the key columns until they have shown more than a handful of keys. A query that is more
/// than a scan is not run twice, and counts as having many.
pub async fn has_few_keys(
    write: &LogicalPlan,
    keys: &[String],
    session: &dyn Session,
) -> Result<bool> {
    use LogicalPlan::*;
    let (input, keys): (_, Vec<_>) = match write {
        Analyze(analyze) => return Box::pin(has_few_keys(&analyze.input, keys, session)).await,
        Copy(copy) => (
            &copy.input,
            keys.iter()
                .flat_map(|key| copy.input.schema().index_of_column_by_name(None, key))
                .collect(),
        ),
        Dml(insert) => (
            &insert.input,
            keys.iter()
                .flat_map(|key| insert.target.schema().index_of(key))
                .collect(),
        ),
        _ => return Ok(false),
    };
    let does_more = |node: &LogicalPlan| {
        Ok(!matches!(
            node,
            TableScan(_) | Projection(_) | Filter(_) | SubqueryAlias(_)
        ))
    };
    if keys.is_empty() || input.exists(does_more)? || scanned_locations(input).is_empty() {
        return Ok(false);
    }
    let columns = input.schema().columns();
    let probe = LogicalPlanBuilder::from(input.as_ref().clone())
        .project(keys.iter().map(|key| Expr::Column(columns[*key].clone())))?
        .distinct()?
        .limit(0, Some(HANDFUL + 1))?;
    let found = collect(
        session.create_physical_plan(&probe.build()?).await?,
        session.task_ctx(),
    )
    .await?;
    Ok(found.iter().map(|batch| batch.num_rows()).sum::<usize>() <= HANDFUL)
}
