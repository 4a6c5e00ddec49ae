//! Makes Parquet inputs, writes from them, and compares the result with that of DataFusion's scan.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::prelude::SessionConfig;
use parquet::arrow::ArrowWriter;
use parquet::basic::Encoding;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder, WriterVersion};
use rand::RngExt;

use crate::generate::{Generator, codecs};
use crate::support::{Session, copy_sql, ids, keyed, metric};

/// What the scan of a write did.
pub struct Scanned {
    pub decoded_pages: usize,
    pub vector_pages: usize,
    pub host_row_groups: usize,
    pub peak_host_memory: usize,
    /// The plan after the write, with its metrics.
    pub plan: String,
}

impl Scanned {
    pub fn assert_all_on_device(&self) {
        let is_clean = self.host_row_groups == 0 && !self.plan.contains("cpu_in_files");
        assert!(self.decoded_pages > 0 && is_clean, "{}", self.plan);
    }

    pub fn assert_all_as_vectors(&self) {
        let is_clean = self.decoded_pages == 0 && !self.plan.contains("stock_in_files");
        assert!(self.vector_pages > 0 && is_clean, "{}", self.plan);
    }
}

pub fn save(path: &Path, batch: &RecordBatch, properties: WriterPropertiesBuilder) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties.build())).unwrap();
    writer.write(batch).unwrap();
    writer.close().unwrap();
}

/// With one partition, so that rows have an order.
pub fn session(engine: &'static str) -> Session {
    let config = SessionConfig::new()
        .with_target_partitions(1)
        .with_batch_size(1000);
    Session::with(engine, config, RuntimeEnvBuilder::new())
}

/// Has the CPU engine's scan take files and row groups of any size.
pub const ANY_SIZE: &str = "SET gpu.min_input_size = 0";

/// Runs `statements`, of which the last is a write. `$IN` stands for `input`.
pub async fn scan(session: &Session, input: &Path, statements: &[&str]) -> Result<Scanned> {
    let expand = |sql: &str| session.expand(&sql.replace("$IN", input.to_str().unwrap()));
    let (write, before) = statements.split_last().unwrap();
    for sql in before {
        session.try_query(&expand(sql)).await?;
    }
    let frame = datafusion_gpu_sink::sql(&session.ctx, &expand(write)).await?;
    let plan = frame.create_physical_plan().await?;
    collect(Arc::clone(&plan), session.ctx.task_ctx()).await?;
    let metrics = plan.children()[0].metrics().unwrap_or_default();
    let shown = DisplayableExecutionPlan::with_metrics(&*plan);

    Ok(Scanned {
        decoded_pages: metric(&metrics, "decoded_pages"),
        vector_pages: metric(&metrics, "vector_pages"),
        host_row_groups: metric(&metrics, "host_row_groups"),
        peak_host_memory: metric(&plan.metrics().unwrap(), "peak_host_memory"),
        plan: shown.indent(true).to_string(),
    })
}

pub const TABLE: &str = "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$IN/'";

/// Checks that each engine writes what the CPU engine does from the stock scan.
pub async fn compare_engines(input: &Path, statements: &[&str]) -> [Scanned; 2] {
    let stock = session("cpu");
    let with_stock_scan = [&["SET gpu.scan = off"], statements].concat();
    let plan = scan(&stock, input, &with_stock_scan).await.unwrap().plan;
    assert!(!plan.contains("GpuScanExec"), "{plan}");
    let expected = stock.rows();
    let check = async |engine| {
        let ours = session(engine);
        if engine == "cpu" {
            ours.query(ANY_SIZE).await;
        }
        let scanned = scan(&ours, input, statements).await.unwrap();
        let found = ours.rows();
        assert!(!expected.is_empty() && found.keys().eq(expected.keys()));
        for (found, expected) in found.values().zip(expected.values()) {
            assert_eq!(found.schema(), expected.schema());
            for (found, expected) in found.columns().iter().zip(expected.columns()) {
                assert!(
                    found == expected,
                    "{engine}: found {found:?}, expected {expected:?}"
                );
            }
        }
        scanned
    };
    [check("cpu").await, check("gpu").await]
}

/// Returns what the GPU engine's scan did.
pub async fn compare(input: &Path, statements: &[&str]) -> Scanned {
    let [_, on_gpu] = compare_engines(input, statements).await;
    on_gpu
}

pub fn random_batch(random: &mut Generator, types: Vec<DataType>, rows: usize) -> RecordBatch {
    let column = |(index, data_type)| {
        let field = Field::new(format!("c{index}"), data_type, random.0.random_bool(0.7));
        (
            field.name().clone(),
            random.array(&field, rows),
            field.is_nullable(),
        )
    };
    let front = keyed(3, [ids(rows)]);
    let front = ["k", "id"]
        .into_iter()
        .zip(front.columns())
        .map(|(name, values)| (name.into(), values.clone(), false));
    RecordBatch::try_from_iter_with_nullable(front.chain(types.into_iter().enumerate().map(column)))
        .unwrap()
}

pub fn random_properties(random: &mut Generator) -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_compression(random.pick(&codecs()))
        .set_writer_version(random.pick(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_dictionary_enabled(random.0.random_bool(0.6))
        .set_dictionary_page_size_limit(random.pick(&[100, 3000, 1 << 20]))
        .set_write_batch_size(random.pick(&[7, 100, 1024]))
        .set_data_page_row_count_limit(random.pick(&[33, 500, 20_000]))
        .set_data_page_size_limit(random.pick(&[2000, 1 << 20]))
        .set_max_row_group_row_count(Some(random.pick(&[1500, 1 << 20])))
}

pub async fn check_batch(
    random: &mut Generator,
    batch: &RecordBatch,
    properties: WriterPropertiesBuilder,
) -> [Scanned; 2] {
    let input = tempfile::tempdir().unwrap();
    save(&input.path().join("a.parquet"), batch, properties);
    let filter = random.pick(&[
        "",
        "",
        "WHERE id % 7 < 3",
        "WHERE id % 2000 < 50 OR id % 5000 > 4900",
    ]);
    let order = random.pick(&["", "", "ORDER BY id DESC"]);
    let views = format!(
        "SET datafusion.execution.parquet.schema_force_view_types = {}",
        random.0.random_bool(0.5)
    );
    let copy = copy_sql(
        &format!("(SELECT * FROM t {filter} {order})"),
        "'format.compression' 'uncompressed'",
    );
    println!("{:?}\n{copy}", batch.schema().fields());
    compare_engines(input.path(), &[&views, TABLE, &copy]).await
}

pub fn with_encoding(
    properties: WriterPropertiesBuilder,
    encoding: Encoding,
) -> WriterPropertiesBuilder {
    let plain = |properties: WriterPropertiesBuilder, name: &str| {
        properties.set_column_encoding(name.into(), Encoding::PLAIN)
    };
    ["k", "id"].into_iter().fold(
        properties
            .set_dictionary_enabled(false)
            .set_encoding(encoding),
        plain,
    )
}
