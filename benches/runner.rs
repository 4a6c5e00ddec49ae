//! Times SQL statements or a `DatasetWriter` for the harness in `benches/run.py`.
//!
//! The argument is a [`Job`] as JSON. The runner loads the input and prints `{}`. It then answers
//! each line on standard input with one run of the work, as a line of JSON.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use std::{env, io};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::reader::FileReader;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use datafusion_gpu_sink::{DatasetOptions, DatasetWriter, GpuSinkExt, sql};
use futures::future::try_join_all;
use futures::{TryStreamExt, stream};
use mimalloc::MiMalloc;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

// The allocator of datafusion-cli and of our own command line.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

#[derive(Deserialize)]
struct Job {
    /// Registered as the table `input`.
    input: Option<Input>,
    memory_limit: Option<String>,
    /// Statements that run once, untimed.
    setup: Vec<String>,
    work: Work,
}

/// The statements, or the writes to each target, run at the same time.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Work {
    Statements(Vec<String>),
    /// Gives the input to a `DatasetWriter`, a batch a call.
    Appends {
        targets: Vec<String>,
        keys: Vec<String>,
        order_by: Option<String>,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    /// Arrow IPC files, loaded onto the heap before the first run.
    Memory(Vec<PathBuf>),
    /// Arrow IPC files, read a batch at a time during each run.
    Stream(Vec<PathBuf>),
    /// URLs of Parquet files.
    Parquet(Vec<String>),
}

#[tokio::main]
async fn main() -> ExitCode {
    // `cargo bench` and `cargo test --benches` start every benchmark with flags or with nothing.
    let Some(job) = env::args()
        .nth(1)
        .filter(|argument| argument.starts_with('{'))
    else {
        eprintln!("The runner takes its jobs from the harness: python3 benches/run.py --help");
        return ExitCode::SUCCESS;
    };
    match serve(&job).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(job: &str) -> Result<(), Box<dyn Error>> {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn")).init();
    let job: Job = serde_json::from_str(job)?;
    let mut runtime = RuntimeEnvBuilder::new();
    if let Some(limit) = &job.memory_limit {
        let bytes = parse_size::Config::new()
            .with_binary()
            .parse_size(limit)
            .map_err(|error| format!("memory limit {limit}: {error}"))?;
        runtime = runtime.with_memory_limit(bytes.try_into()?, 1.0);
    }
    let state = SessionStateBuilder::new()
        .with_runtime_env(runtime.build_arc()?)
        .with_default_features()
        .with_gpu_sink()
        .build();
    let ctx = SessionContext::from(state);
    for statement in &job.setup {
        sql(&ctx, statement).await?.collect().await?;
    }
    if let Some(input) = job.input {
        ctx.register_table("input", open_table(&ctx, input).await?)?;
    }

    println!("{{}}");
    for request in io::stdin().lines() {
        request?;
        let start = Instant::now();
        let metrics = run(&ctx, &job.work).await?;
        let seconds = start.elapsed().as_secs_f64();
        let metrics = by_name(metrics.into_iter().next().unwrap_or_default());
        println!("{}", json!({ "seconds": seconds, "metrics": metrics }));
    }
    Ok(())
}

async fn run(ctx: &SessionContext, work: &Work) -> Result<Vec<MetricsSet>> {
    match work {
        Work::Statements(statements) => {
            try_join_all(statements.iter().map(|statement| execute(ctx, statement))).await
        }
        Work::Appends {
            targets,
            keys,
            order_by,
        } => {
            let mut options = DatasetOptions::of_session(ctx);
            options.partition_by.clone_from(keys);
            options.order_by = Vec::from_iter(order_by.clone().zip(Some(Default::default())));
            try_join_all(targets.iter().map(|to| append(ctx, to, options.clone()))).await
        }
    }
}

async fn execute(ctx: &SessionContext, statement: &str) -> Result<MetricsSet> {
    let plan = sql(ctx, statement).await?.create_physical_plan().await?;
    collect(Arc::clone(&plan), ctx.task_ctx()).await?;
    Ok(our_metrics(plan.as_ref()))
}

async fn append(ctx: &SessionContext, target: &str, options: DatasetOptions) -> Result<MetricsSet> {
    let mut batches = ctx.table("input").await?.execute_stream().await?;
    let mut writer = DatasetWriter::create(ctx, target, batches.schema(), options).await?;
    while let Some(batch) = batches.try_next().await? {
        writer.write(batch).await?;
    }
    let metrics = writer.metrics();
    writer.finish().await?;
    Ok(metrics)
}

async fn open_table(ctx: &SessionContext, input: Input) -> Result<Arc<dyn TableProvider>> {
    let partitions = ctx.copied_config().target_partitions();
    Ok(match input {
        Input::Memory(files) => {
            let schema = schema_of(&files)?;
            let loaded: Vec<Vec<RecordBatch>> = files
                .par_iter()
                .map(|path| Ok(open_ipc(path)?.collect::<Result<_, _>>()?))
                .collect::<Result<_>>()?;
            Arc::new(MemTable::try_new(
                schema,
                share_out(&loaded.concat(), partitions),
            )?)
        }
        Input::Stream(files) => {
            let schema = schema_of(&files)?;
            let streams = share_out(&files, partitions)
                .into_iter()
                .map(|files| {
                    Arc::new(IpcStream {
                        schema: Arc::clone(&schema),
                        files,
                    }) as _
                })
                .collect();
            Arc::new(StreamingTable::try_new(schema, streams)?)
        }
        Input::Parquet(urls) => ctx
            .read_parquet(urls, ParquetReadOptions::default())
            .await?
            .into_view(),
    })
}

/// Deals `items` in turn to at most `parts` partitions.
fn share_out<T: Clone>(items: &[T], parts: usize) -> Vec<Vec<T>> {
    (0..parts.min(items.len()))
        .map(|part| items[part..].iter().step_by(parts).cloned().collect())
        .collect()
}

fn open_ipc(path: &Path) -> Result<FileReader<File>> {
    Ok(FileReader::try_new(File::open(path)?, None)?)
}

fn schema_of(files: &[PathBuf]) -> Result<SchemaRef> {
    let first = files
        .first()
        .ok_or_else(|| DataFusionError::Plan("the input has no files".into()))?;
    Ok(open_ipc(first)?.schema())
}

#[derive(Debug)]
struct IpcStream {
    schema: SchemaRef,
    files: Vec<PathBuf>,
}

impl PartitionStream for IpcStream {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Reads when polled: batches read ahead would count as the writer's memory.
    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let files = self.files.clone().into_iter();
        let readers = files.map(|path| {
            open_ipc(&path).map(|reader| stream::iter(reader).err_into::<DataFusionError>())
        });
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            stream::iter(readers).try_flatten(),
        ))
    }
}

/// Those of the write and of its scan. Stock DataFusion has none.
fn our_metrics(plan: &dyn ExecutionPlan) -> MetricsSet {
    let own = plan.metrics().filter(|_| plan.name().starts_with("Gpu"));
    let mut all = own.unwrap_or_default();
    for child in plan.children() {
        for metric in our_metrics(child.as_ref()).iter() {
            all.push(Arc::clone(metric));
        }
    }
    all
}

/// Times are in seconds.
fn by_name(metrics: MetricsSet) -> BTreeMap<String, Value> {
    let metrics = metrics.aggregate_by_name().timestamps_removed();
    let named = |metric: &MetricValue| {
        let value = match metric {
            MetricValue::Time { time, .. } | MetricValue::ElapsedCompute(time) => {
                json!(time.value() as f64 / 1e9)
            }
            other => json!(other.as_usize()),
        };
        (metric.name().to_owned(), value)
    };
    metrics.iter().map(|metric| named(metric.value())).collect()
}
