//! Resolves the names in `PARTITIONED BY` as SQL identifiers.
//!
//! DataFusion looks a key up exactly as it was typed, quotes included, and does so before any
//! extension sees the statement. So the keys are taken out before planning and put back after it.

use std::mem;
use std::sync::Arc;

use datafusion::common::{DFSchema, DataFusionError, Result, plan_datafusion_err};
use datafusion::config::SqlParserOptions;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::parser::Parser;

use super::culprit::with_file_name;

/// [`SessionContext::sql`], with the names in `PARTITIONED BY` read as any other SQL identifier.
///
/// ```
/// use datafusion::execution::SessionStateBuilder;
/// use datafusion::prelude::SessionContext;
/// use datafusion_gpu_sink::{GpuSinkExt, sql};
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// # let scratch = tempfile::tempdir()?;
/// # let out = scratch.path().join("out");
/// let state = SessionStateBuilder::new().with_default_features().with_gpu_sink().build();
/// let ctx = SessionContext::from(state);
/// let copy = format!(
///     r#"COPY (SELECT 1 AS id, 7 AS "Shard") TO '{}/' STORED AS PARQUET PARTITIONED BY ("Shard")"#,
///     out.display()
/// );
/// sql(&ctx, &copy).await?.collect().await?;
/// assert!(out.join("Shard=7").is_dir());
/// # Ok(())
/// # }
/// ```
pub async fn sql(ctx: &SessionContext, text: &str) -> Result<DataFrame> {
    let state = ctx.state();
    let options = &state.config_options().sql_parser;
    let mut statement = state.sql_to_statement(text, &options.dialect)?;
    let keys = PartitionedBy::take(&mut statement);
    let mut plan = match state.statement_to_plan(statement.clone()).await {
        Ok(plan) => plan,
        Err(error) => return Err(name_damaged_file(ctx, &statement, error).await),
    };
    keys.resolve(&mut plan, options)?;
    ctx.execute_logical_plan(plan).await
}

/// Adds a file's name to the error of a statement that reads `FROM 'a path'`, if a footer there is
/// the cause. [`sql`] does this itself.
pub async fn name_damaged_file(
    ctx: &SessionContext,
    statement: &Statement,
    error: DataFusionError,
) -> DataFusionError {
    let state = ctx.state();
    let tables = state
        .resolve_table_references(statement)
        .unwrap_or_default();
    let paths = tables
        .iter()
        .map(|table| table.table())
        .filter(|name| name.contains('/'));
    with_file_name(
        error,
        &Vec::from_iter(paths.flat_map(ListingTableUrl::parse)),
        &state,
    )
    .await
}

/// The keys of a `COPY` as they were typed: the two steps of [`sql`], for a front end that plans
/// statements itself.
#[derive(Clone, Debug, Default)]
pub struct PartitionedBy(Vec<String>);

impl PartitionedBy {
    /// Removes the keys from a `COPY`, also under `EXPLAIN`. Other statements stay as they are.
    pub fn take(statement: &mut Statement) -> Self {
        match statement {
            Statement::CopyTo(copy) => Self(mem::take(&mut copy.partitioned_by)),
            Statement::Explain(explain) => Self::take(&mut explain.statement),
            _ => Self::default(),
        }
    }

    /// Whether the statement was left as it was.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts the keys into the plan of the statement that they were taken from.
    ///
    /// The keys of a `CREATE EXTERNAL TABLE` reach its plan unchecked, and are resolved in place.
    pub fn resolve(&self, plan: &mut LogicalPlan, options: &SqlParserOptions) -> Result<()> {
        match plan {
            LogicalPlan::Explain(explain) => {
                self.resolve(Arc::make_mut(&mut explain.plan), options)?
            }
            LogicalPlan::Analyze(analyze) => {
                self.resolve(Arc::make_mut(&mut analyze.input), options)?
            }
            LogicalPlan::Copy(copy) => {
                let schema = copy.input.schema();
                for typed in &self.0 {
                    let name = column_name(typed, schema, options)?;
                    schema.field_with_unqualified_name(&name)?;
                    copy.partition_by.push(name);
                }
            }
            LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) => {
                let schema = Arc::clone(&table.schema);
                for key in &mut table.table_partition_cols {
                    *key = column_name(key, &schema, options)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// The spelling that DataFusion would find comes first, so no statement changes its meaning.
fn column_name(typed: &str, schema: &DFSchema, options: &SqlParserOptions) -> Result<String> {
    if schema.has_column_with_unqualified_name(typed) {
        return Ok(typed.to_owned());
    }
    let dialect = dialect_from_str(options.dialect)
        .ok_or_else(|| plan_datafusion_err!("Unsupported SQL dialect: {}", options.dialect))?;
    let identifier = Parser::new(dialect.as_ref())
        .try_with_sql(typed)?
        .parse_identifier()?;
    // A table that declares no columns takes its keys from directory names, whose case counts.
    let fold_case = options.enable_ident_normalization && !schema.fields().is_empty();
    Ok(IdentNormalizer::new(fold_case).normalize(identifier))
}
