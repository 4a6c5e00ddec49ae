//! Wraps the session's query planner, which sees COPY, INSERT and `write_parquet` alike.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::parquet::{ParquetFormat, ParquetFormatFactory};
use datafusion::datasource::file_format::{file_type_to_format, format_as_file_type};
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::datasource::physical_plan::FileOutputMode;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::dml::{CopyTo, InsertOp};
use datafusion::logical_expr::{DmlStatement, LogicalPlan, WriteOp};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionContext;
use tokio::runtime::Handle;

use super::cluster::{WriteOn, has_few_keys};
use super::culprit::{scanned_locations, with_file_name};
use super::takeover::{CopyFormat, InsertTarget};
use crate::options::{Engine, GpuOptions};
use crate::sink::{Destination, off_runtime};
use crate::store::{self, Target, WriteMode};

#[derive(Debug)]
pub struct GpuQueryPlanner {
    pub inner: Option<Arc<dyn QueryPlanner + Send + Sync>>,
}

#[async_trait]
impl QueryPlanner for GpuQueryPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (given, mut plan) = (plan, plan.clone());
        let mut options = session
            .config_options()
            .extensions
            .get::<GpuOptions>()
            .cloned()
            .unwrap_or_default();
        let destination = take_over(&mut plan, &options, session)?;
        let is_on_cluster =
            destination.is_some() && session.config().get_extension::<WriteOn>().is_some();
        if let Some(destination) = destination.filter(|_| !matches!(plan, LogicalPlan::Explain(_)))
        {
            // The query may read the target, and its scan lists the files as it is planned.
            in_store(&destination, session.runtime_env(), store::settle).await?;
            let is_open = is_on_cluster && options.shuffle.is_none() && !names_shuffle(given);
            if is_open && has_few_keys(given, &destination.key_names, session).await? {
                (plan, options.shuffle) = (given.clone(), Some(false));
                take_over(&mut plan, &options, session)?;
            }
        }
        // A cluster's planner would send the whole statement away, and the commit is the client's.
        let planned = match self.inner.as_ref().filter(|_| !is_on_cluster) {
            Some(inner) => inner.create_physical_plan(&plan, session).await,
            None => {
                DefaultPhysicalPlanner::default()
                    .create_physical_plan(&plan, session)
                    .await
            }
        };
        match planned {
            Err(error) => Err(with_file_name(error, &scanned_locations(&plan), session).await),
            planned => planned,
        }
    }
}

/// Settles the commits of writes to `location` that died, removes what they had staged, and
/// returns how many there were. Writes that are still running are left alone.
///
/// `location` is a path or URL as in COPY.
pub async fn clear_dead_writes(ctx: &SessionContext, location: &str) -> Result<usize> {
    let url = ListingTableUrl::parse(location)?;
    let single_file = FileOutputMode::Automatic.single_file_output(&url);
    let destination = Destination {
        url,
        single_file,
        key_names: Vec::new(),
        keep_keys: false,
    };
    in_store(&destination, &ctx.runtime_env(), store::clear_dead_writes).await
}

async fn in_store<T: Send + 'static>(
    destination: &Destination,
    runtime: &RuntimeEnv,
    work: fn(&Target, &Handle) -> std::io::Result<T>,
) -> Result<T> {
    let (target, handle) = (destination.target(runtime)?, Handle::current());
    let outcome = off_runtime(move || Ok(work(&target, &handle)?)).await;
    destination.forget_listings(runtime);
    outcome
}

fn names_shuffle(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Analyze(analyze) => names_shuffle(&analyze.input),
        LogicalPlan::Copy(copy) => copy.options.contains_key("gpu.shuffle"),
        _ => false,
    }
}

/// Points a write of Parquet files at the sink, and returns where it goes.
fn take_over(
    plan: &mut LogicalPlan,
    options: &GpuOptions,
    session: &dyn Session,
) -> Result<Option<Destination>> {
    match plan {
        LogicalPlan::Explain(explain) => {
            take_over(Arc::make_mut(&mut explain.plan), options, session)
        }
        LogicalPlan::Analyze(analyze) => {
            take_over(Arc::make_mut(&mut analyze.input), options, session)
        }
        LogicalPlan::Copy(copy) => take_over_copy(copy, options.clone()),
        LogicalPlan::Dml(insert) => Ok(take_over_insert(insert, options.clone(), session)),
        _ => Ok(None),
    }
}

fn take_over_copy(copy: &mut CopyTo, mut options: GpuOptions) -> Result<Option<Destination>> {
    let given: HashMap<_, _> = copy
        .options
        .extract_if(|name, _| name.starts_with("gpu."))
        .collect();
    for (name, value) in &given {
        options.set(name, value)?;
    }
    let stock = file_type_to_format(&copy.file_type)
        .ok()
        .filter(|format| format.downcast_ref::<ParquetFormatFactory>().is_some());
    let Some(stock) = stock.filter(|_| options.engine != Engine::DataFusion) else {
        return match given.keys().find(|name| *name != "gpu.engine") {
            Some(name) => plan_err!(
                "{name} would be ignored: it applies to Parquet, and not under gpu.engine 'datafusion'"
            ),
            None => Ok(None),
        };
    };
    let url = ListingTableUrl::parse(&copy.output_url)?;
    let mode = FileOutputMode::from(
        copy.options
            .get("single_file_output")
            .map(|value| value.trim() == "true"),
    );
    let single_file = copy.partition_by.is_empty() && mode.single_file_output(&url);
    copy.file_type = format_as_file_type(Arc::new(CopyFormat::new(stock, options)));
    Ok(Some(Destination {
        url,
        single_file,
        key_names: copy.partition_by.clone(),
        keep_keys: false,
    }))
}

fn take_over_insert(
    insert: &mut DmlStatement,
    mut options: GpuOptions,
    session: &dyn Session,
) -> Option<Destination> {
    options.write_id = None;
    options.write_mode = match insert.op {
        _ if options.engine == Engine::DataFusion => return None,
        WriteOp::Insert(InsertOp::Append) => WriteMode::Append,
        WriteOp::Insert(InsertOp::Overwrite) => WriteMode::Overwrite,
        _ => return None,
    };
    let provider = source_as_provider(&insert.target).ok()?;
    let table = provider.downcast_ref::<ListingTable>()?;
    let parquet = table
        .options()
        .format
        .downcast_ref::<ParquetFormat>()?
        .options()
        .clone();
    let destination = Destination {
        // DataFusion explains why a table of one file takes no inserts.
        url: table
            .table_paths()
            .first()
            .filter(|url| url.is_collection())?
            .clone(),
        single_file: false,
        key_names: table
            .options()
            .table_partition_cols
            .iter()
            .map(|(name, _)| name.clone())
            .collect(),
        keep_keys: session.config_options().execution.keep_partition_by_columns,
    };
    insert.target = provider_as_source(Arc::new(InsertTarget {
        table: table.clone(),
        destination: destination.clone(),
        parquet,
        options,
    }));
    Some(destination)
}
