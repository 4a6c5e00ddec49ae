//! Runs the query on one file, with DataFusion's scan, but without reading the heavy columns.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{FieldRef, Int64Type};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource};
use datafusion::datasource::source::DataSource;
use datafusion::execution::TaskContext;
use datafusion::functions::core::file_row_index;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_plan::filter::batch_filter;

use super::split::{Heavy, Split, Stage};
use crate::sink::batch_of;

/// The scan of one file. It gives NULL for the `heavy` columns, and if there are any, each row's
/// number last.
pub fn scan_of(
    split: &Split,
    template: &FileScanConfig,
    file: PartitionedFile,
    heavy: &[Heavy],
    context: &TaskContext,
) -> Result<Arc<dyn DataSource>> {
    let schema = template.projected_schema()?;
    let column = |(index, field): (usize, &FieldRef)| {
        ProjectionExpr::new(Arc::new(Column::new(field.name(), index)), field.name())
    };
    let mut columns: Vec<_> = schema.fields().iter().enumerate().map(column).collect();
    for column in heavy {
        columns[column.scanned].expr = lit(ScalarValue::Null);
    }
    let options = Arc::clone(context.session_config().options());
    let number = ScalarFunctionExpr::try_new(file_row_index(), Vec::new(), &schema, options)?;
    // parquet takes time for the numbers, and more for each row group the more of them there are.
    let number = match heavy {
        [] => lit(ScalarValue::Null),
        _ => Arc::new(number),
    };
    columns.push(ProjectionExpr::new(number, "row number"));

    let mut config = template.clone();
    config.file_groups = vec![FileGroup::new(vec![file])];
    config.file_source = split
        .source
        .try_pushdown_projection(&ProjectionExprs::new(columns))?
        .ok_or_else(|| internal_datafusion_err!("the Parquet scan takes no projection"))?;
    Ok(Arc::new(config))
}

pub fn row_numbers(batch: &RecordBatch) -> &[i64] {
    batch
        .column(batch.num_columns() - 1)
        .as_primitive::<Int64Type>()
        .values()
}

/// Takes a batch of that scan through the operators above it. The row numbers stay last.
pub fn apply(stages: &[Stage], mut batch: RecordBatch) -> Result<RecordBatch> {
    for stage in stages {
        // DataFusion's operators never show an expression a batch without rows.
        if batch.num_rows() == 0 {
            break;
        }
        batch = match stage {
            Stage::Filter(predicate) => batch_filter(&batch, predicate)?,
            Stage::Project(columns) => {
                let values = columns
                    .iter()
                    .map(|expr| expr.evaluate(&batch)?.into_array(batch.num_rows()));
                let mut values = values.collect::<Result<Vec<_>>>()?;
                values.extend(batch.columns().last().cloned());
                batch_of(values)?
            }
        };
    }
    Ok(batch)
}
