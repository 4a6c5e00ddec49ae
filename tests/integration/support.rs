//! Sessions that write to a directory of their own, and ways to look at what they wrote.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, Int32Array, Int64Array, RecordBatch, RecordBatchReader,
};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_gpu_sink::GpuSinkExt;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use tempfile::TempDir;

pub const ENGINES: [&str; 2] = ["gpu", "cpu"];

pub struct Session {
    pub ctx: SessionContext,
    pub engine: &'static str,
    root: TempDir,
}

#[derive(Debug)]
pub struct Written {
    pub count: u64,
    pub metrics: MetricsSet,
}

impl Written {
    pub fn metric(&self, name: &str) -> usize {
        metric(&self.metrics, name)
    }
}

pub fn metric(metrics: &MetricsSet, name: &str) -> usize {
    metrics
        .iter()
        .filter(|metric| metric.value().name() == name)
        .map(|metric| metric.value().as_usize())
        .sum()
}

impl Session {
    pub fn new(engine: &'static str) -> Self {
        Self::with(
            engine,
            SessionConfig::new().with_target_partitions(3),
            RuntimeEnvBuilder::new(),
        )
    }

    pub fn with_memory_limit(engine: &'static str, limit: usize) -> Self {
        Self::with(
            engine,
            SessionConfig::new().with_target_partitions(3),
            RuntimeEnvBuilder::new().with_memory_limit(limit, 1.0),
        )
    }

    pub fn with(engine: &'static str, config: SessionConfig, runtime: RuntimeEnvBuilder) -> Self {
        crate::emulator::emulator();
        Self::without_emulator(engine, config, runtime)
    }

    pub fn without_emulator(
        engine: &'static str,
        config: SessionConfig,
        runtime: RuntimeEnvBuilder,
    ) -> Self {
        let builder = SessionStateBuilder::new()
            .with_config(config.with_information_schema(true))
            .with_runtime_env(runtime.build_arc().unwrap());
        let mut state = builder.with_default_features().with_gpu_sink().build();
        state
            .config_mut()
            .options_mut()
            .set("gpu.engine", engine)
            .unwrap();
        state
            .config_mut()
            .options_mut()
            .set("gpu.sync", "false")
            .unwrap();
        Self {
            ctx: SessionContext::new_with_state(state),
            engine,
            root: tempfile::Builder::new()
                .prefix("gpu-sink")
                .tempdir()
                .unwrap(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// `$DIR` stands for the session's directory.
    pub fn expand(&self, sql: &str) -> String {
        sql.replace("$DIR", self.root.path().to_str().unwrap())
    }

    /// Makes `t` a table of one partition.
    pub fn table(&self, batches: &[RecordBatch]) -> &Self {
        self.partitions(vec![batches.to_vec()])
    }

    pub fn partitions(&self, partitions: Vec<Vec<RecordBatch>>) -> &Self {
        let table = MemTable::try_new(partitions[0][0].schema(), partitions).unwrap();
        self.ctx.deregister_table("t").unwrap();
        self.ctx.register_table("t", Arc::new(table)).unwrap();
        self
    }

    pub async fn try_query(&self, sql: &str) -> Result<Vec<RecordBatch>> {
        datafusion_gpu_sink::sql(&self.ctx, &self.expand(sql))
            .await?
            .collect()
            .await
    }

    pub async fn query(&self, sql: &str) -> String {
        pretty_format_batches(&self.try_query(sql).await.unwrap())
            .unwrap()
            .to_string()
    }

    /// Runs a write, and checks that the session's engine made every page of it.
    pub async fn try_write(&self, sql: &str) -> Result<Written> {
        let plan = datafusion_gpu_sink::sql(&self.ctx, &self.expand(sql))
            .await?
            .create_physical_plan()
            .await?;
        let result = collect(Arc::clone(&plan), self.ctx.task_ctx()).await?;
        let count = result[0].column(0).as_primitive::<UInt64Type>().value(0);
        let written = Written {
            count,
            metrics: plan.metrics().unwrap(),
        };
        self.assert_engine_ran(&written.metrics, count);
        Ok(written)
    }

    pub fn assert_engine_ran(&self, metrics: &MetricsSet, rows: u64) {
        if ENGINES.contains(&self.engine) {
            for engine in ENGINES {
                assert_eq!(
                    metric(metrics, &format!("{engine}_pages")) > 0,
                    engine == self.engine && rows > 0,
                    "pages of the {engine}"
                );
            }
        }
    }

    pub async fn write(&self, sql: &str) -> Written {
        self.try_write(sql)
            .await
            .unwrap_or_else(|error| panic!("{}: {sql}: {error}", self.engine))
    }

    /// Writes `t` to `out`, partitioned by `k`.
    pub async fn copy(&self, options: &str) -> Written {
        self.write(&copy_sql("t", options)).await
    }

    pub async fn error(&self, sql: &str) -> String {
        self.try_query(sql).await.expect_err(sql).strip_backtrace()
    }

    /// Every file and directory that exists, relative to the session's directory.
    pub fn entries(&self) -> Vec<String> {
        let relative = |path: PathBuf| {
            path.strip_prefix(self.root.path())
                .unwrap()
                .display()
                .to_string()
        };
        walk(self.root.path()).into_iter().map(relative).collect()
    }

    /// The files under `out`, in order of name.
    pub fn files(&self) -> Vec<PathBuf> {
        walk(&self.path("out"))
            .into_iter()
            .filter(|path| path.is_file())
            .collect()
    }

    pub fn footers(&self) -> Vec<ParquetMetaData> {
        self.files().iter().map(|file| footer(file)).collect()
    }

    /// The rows in each directory under `out`, in order of file name.
    pub fn rows(&self) -> BTreeMap<String, RecordBatch> {
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for file in self.files() {
            let directory = file
                .parent()
                .unwrap()
                .strip_prefix(self.path("out"))
                .unwrap();
            batches
                .entry(directory.display().to_string())
                .or_default()
                .push(read(&file));
        }
        batches
            .into_iter()
            .map(|(key, batches)| {
                (
                    key,
                    concat_batches(batches[0].schema_ref(), &batches).unwrap(),
                )
            })
            .collect()
    }

    /// Checks that `out` holds these batches in order, by the Int32 key in their first column.
    pub fn assert_holds(&self, batches: &[RecordBatch]) {
        let all = concat_batches(batches[0].schema_ref(), batches).unwrap();
        let mut places = BTreeMap::<_, Vec<u32>>::new();
        for (row, key) in all
            .column(0)
            .as_primitive::<datafusion::arrow::datatypes::Int32Type>()
            .values()
            .iter()
            .enumerate()
        {
            places
                .entry(format!("k={key}"))
                .or_default()
                .push(row as u32);
        }
        let found = self.rows();
        assert!(
            found.keys().eq(places.keys()),
            "{}: the directories are {:?}",
            self.engine,
            found.keys()
        );
        for (key, places) in places {
            let places = datafusion::arrow::array::UInt32Array::from(places);
            for (found, expected) in found[&key].columns().iter().zip(&all.columns()[1..]) {
                let expected = datafusion::arrow::compute::take(expected, &places, None).unwrap();
                assert!(
                    found == &expected,
                    "{}, {key}: found {found:?}, expected {expected:?}",
                    self.engine
                );
            }
        }
    }
}

pub fn copy_sql(source: &str, options: &str) -> String {
    let options = if options.is_empty() {
        String::new()
    } else {
        format!("OPTIONS ({options})")
    };
    format!("COPY {source} TO '$DIR/out/' STORED AS PARQUET PARTITIONED BY (k) {options}")
}

pub fn walk(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = std::fs::read_dir(directory)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect();
    entries.sort();
    entries
        .into_iter()
        .flat_map(|entry| [vec![entry.clone()], walk(&entry)].concat())
        .collect()
}

pub fn read(file: &Path) -> RecordBatch {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(file).unwrap())
        .unwrap()
        .with_batch_size(1 << 20)
        .build()
        .unwrap();
    concat_batches(
        &reader.schema(),
        &reader.map(Result::unwrap).collect::<Vec<_>>(),
    )
    .unwrap()
}

pub fn footer(file: &Path) -> ParquetMetaData {
    ParquetMetaDataReader::new()
        .with_page_index_policy(PageIndexPolicy::Optional)
        .parse_and_finish(&File::open(file).unwrap())
        .unwrap()
}

/// A key `k` of row number modulo `keys`, then the columns `c0`, `c1` and so on.
pub fn keyed(keys: i32, columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    let columns: Vec<_> = columns.into_iter().collect();
    with_keys((0..columns[0].len() as i32).map(|row| row % keys), columns)
}

pub fn with_keys(
    keys: impl IntoIterator<Item = i32>,
    columns: impl IntoIterator<Item = ArrayRef>,
) -> RecordBatch {
    let named = columns
        .into_iter()
        .enumerate()
        .map(|(index, column)| (format!("c{index}"), column, true));
    let key = (
        "k".to_string(),
        Arc::new(Int32Array::from_iter_values(keys)) as ArrayRef,
        false,
    );
    RecordBatch::try_from_iter_with_nullable([key].into_iter().chain(named)).unwrap()
}

pub fn ids(count: usize) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..count as i64))
}

pub fn in_batches(batch: &RecordBatch, rows: usize) -> Vec<RecordBatch> {
    (0..batch.num_rows())
        .step_by(rows)
        .map(|start| batch.slice(start, rows.min(batch.num_rows() - start)))
        .collect()
}

/// For a test that changes the whole process: runs it again alone, with these variables set, and
/// returns true in that second run.
pub fn is_own_process(variables: &[(&str, &str)]) -> bool {
    const MARKER: &str = "GPU_SINK_OWN_PROCESS";
    if std::env::var_os(MARKER).is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_string();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args([&test, "--exact", "--include-ignored"])
        .env(MARKER, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}\n{printed}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    false
}
