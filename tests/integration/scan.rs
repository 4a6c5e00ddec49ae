//! Pages decoded on the device, or as vectors on the host, give the rows that DataFusion's scan does.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, ListArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Int32Type};
use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::prelude::SessionConfig;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::Int32Type as ParquetInt32;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use rand::RngExt;

use crate::generate::{Generator, seeds};
use crate::support::{Session, copy_sql, ids, is_own_process, keyed, metric};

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

fn decodable_types() -> Vec<DataType> {
    let mut types = Generator::flat_types();
    types.retain(|it| !matches!(it, DataType::Dictionary(..) | DataType::Null));
    types
}

fn in_lists(random: &mut Generator, depth: usize) -> DataType {
    if depth == 0 {
        return random.pick(&decodable_types());
    }
    let items = Arc::new(Field::new(
        "item",
        in_lists(random, depth - 1),
        random.0.random_bool(0.7),
    ));
    match random.0.random_range(0..4) {
        0 => DataType::LargeList(items),
        1 => DataType::FixedSizeList(items, random.pick(&[1, 3, 8])),
        _ => DataType::List(items),
    }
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
    use Compression::*;
    let codecs = [
        UNCOMPRESSED,
        SNAPPY,
        LZ4,
        LZ4_RAW,
        ZSTD(Default::default()),
        GZIP(Default::default()),
        BROTLI(Default::default()),
    ];
    WriterProperties::builder()
        .set_compression(random.pick(&codecs))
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

async fn check_random_lists(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        let mut random = Generator::new(seed);
        let types = (0..4).map(|depth| in_lists(&mut random, depth)).collect();
        let rows = random.pick(&[1, 31, 32, 33, 1000, 4097, 9000]);
        let (batch, properties) = (
            random_batch(&mut random, types, rows),
            random_properties(&mut random),
        );
        check_batch(&mut random, &batch, properties).await[1].assert_all_on_device();
    }
}

#[tokio::test]
async fn lists_of_any_depth() {
    check_random_lists(seeds(0..25)).await;
}

#[tokio::test]
async fn decoding_stays_inside_its_buffers() {
    if is_own_process(&[("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        check_random_lists(1000..1010).await;
    }
}

#[tokio::test]
async fn every_flat_type() {
    for seed in seeds(0..5) {
        let mut random = Generator::new(seed);
        let (batch, properties) = (
            random_batch(&mut random, decodable_types(), 4200),
            random_properties(&mut random),
        );
        check_batch(&mut random, &batch, properties).await[1].assert_all_on_device();
    }
}

/// Each encoding that is not a default, with the types that take it.
pub fn encodings() -> Vec<(Encoding, Vec<DataType>)> {
    use DataType::*;
    let integers = vec![
        Int8,
        UInt16,
        Int32,
        UInt32,
        Int64,
        UInt64,
        Decimal128(15, 2),
    ];
    let (fixed, strings) = (
        vec![Float16, FixedSizeBinary(3), Decimal128(38, 6)],
        vec![Utf8, BinaryView],
    );
    vec![
        (Encoding::RLE, vec![Boolean]),
        (Encoding::DELTA_BINARY_PACKED, integers.clone()),
        (
            Encoding::BYTE_STREAM_SPLIT,
            [integers, fixed.clone(), vec![Float32, Float64]].concat(),
        ),
        (Encoding::DELTA_LENGTH_BYTE_ARRAY, strings.clone()),
        (Encoding::DELTA_BYTE_ARRAY, [strings, fixed].concat()),
    ]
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

#[tokio::test]
async fn every_encoding_of_every_type_that_takes_it() {
    for seed in seeds(0..2) {
        for (encoding, mut types) in encodings() {
            let mut random = Generator::new(seed);
            types.extend(
                types
                    .clone()
                    .into_iter()
                    .map(|item| DataType::new_list(item, true)),
            );
            let batch = random_batch(&mut random, types, 4200);
            let properties = with_encoding(random_properties(&mut random), encoding);
            check_batch(&mut random, &batch, properties).await[1].assert_all_on_device();
        }
    }
}

#[tokio::test]
async fn other_types_go_through_the_stock_scan_beside_them() {
    for seed in seeds(0..5) {
        let mut random = Generator::new(seed);
        let mut types: Vec<_> = (0..3)
            .map(|_| random.field("", 2).data_type().clone())
            .collect();
        types.retain(|it| *it != DataType::Null);
        types.extend([
            DataType::Float32,
            DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()),
        ]);
        let (batch, properties) = (
            random_batch(&mut random, types, 3000),
            random_properties(&mut random),
        );
        let [_, scanned] = check_batch(&mut random, &batch, properties).await;
        scanned.assert_all_on_device();
        assert!(
            scanned.plan.contains("no kernel decodes its type"),
            "{}",
            scanned.plan
        );
    }
}

fn embeddings(directory: &Path, rows: usize, page_size: usize) {
    let mut random = Generator::new(1);
    let batch = keyed(
        5,
        [
            ids(rows),
            random.embeddings(rows, 256),
            random.values(&DataType::Utf8, rows),
        ],
    );
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_write_batch_size(64);
    save(
        &directory.join("a.parquet"),
        &batch,
        properties.set_data_page_size_limit(page_size),
    );
}

#[tokio::test]
async fn a_row_group_larger_than_the_device_budget_is_decoded_in_units() {
    let input = tempfile::tempdir().unwrap();
    embeddings(input.path(), 20_000, 100_000);
    for query in ["t", "(SELECT * FROM t WHERE c0 % 3 > 0 ORDER BY c0 DESC)"] {
        // Writes with the same limit share it, so this one is no other test's.
        let copy = copy_sql(
            query,
            "'gpu.memory_limit' '17MiB', 'format.compression' 'uncompressed'",
        );
        let scanned = compare(input.path(), &[TABLE, &copy]).await;
        assert!(scanned.decoded_pages > 50, "{}", scanned.plan);
    }
}

#[tokio::test]
async fn large_pages_go_to_the_device_from_where_they_were_pinned() {
    let input = tempfile::tempdir().unwrap();
    embeddings(input.path(), 40_000, 700_000);
    let copy = copy_sql("t", "'format.compression' 'uncompressed'");
    compare(input.path(), &[TABLE, &copy])
        .await
        .assert_all_on_device();
}

#[tokio::test]
async fn pages_too_large_for_the_budget_are_decoded_on_the_host() {
    let input = tempfile::tempdir().unwrap();
    embeddings(input.path(), 4000, 8 << 20);
    let copy = copy_sql(
        "(SELECT * FROM t WHERE c0 % 3 > 0)",
        "'gpu.memory_limit' '16MiB'",
    );
    let scanned = compare(input.path(), &[TABLE, &copy]).await;
    assert_eq!((scanned.decoded_pages, scanned.host_row_groups), (0, 1));
    assert!(
        scanned.plan.contains("too large for gpu.memory_limit"),
        "{}",
        scanned.plan
    );
}

/// Row `n` holds `lengths[n]` numbers, which count on. Pages end every `per_page` of them.
fn save_with_split_rows(path: &Path, lengths: &[usize], per_page: usize) {
    let schema = "message m { required int32 k; repeated int32 c0; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let properties = WriterProperties::builder()
        .set_offset_index_disabled(true)
        .set_statistics_enabled(EnabledStatistics::None);
    let mut file = SerializedFileWriter::new(
        File::create(path).unwrap(),
        schema,
        properties.build().into(),
    )
    .unwrap();
    let list = file.schema_descr().column(1);
    let mut group = file.next_row_group().unwrap();
    let mut keys = group.next_column().unwrap().unwrap();
    keys.typed::<ParquetInt32>()
        .write_batch(&vec![0; lengths.len()], None, None)
        .unwrap();
    keys.close().unwrap();

    let repeats = lengths
        .iter()
        .flat_map(|length| (0..*length).map(|item| u8::from(item > 0)));
    let entries: Vec<_> = (0i32..).zip(repeats).collect();
    let mut chunk = TrackedWrite::new(Vec::new());
    for page in entries.chunks(per_page) {
        // RLE runs of one level each.
        let levels = |levels: Vec<u8>| {
            let runs = levels.iter().flat_map(|level| [2, *level]);
            (2 * levels.len() as u32)
                .to_le_bytes()
                .into_iter()
                .chain(runs)
                .collect::<Vec<_>>()
        };
        let values = page
            .iter()
            .flat_map(|(value, _)| value.to_le_bytes())
            .collect();
        let data = [
            levels(page.iter().map(|entry| entry.1).collect()),
            levels(vec![1; page.len()]),
            values,
        ]
        .concat();
        let size = data.len();
        let page = Page::DataPage {
            buf: data.into(),
            num_values: page.len() as u32,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        SerializedPageWriter::new(&mut chunk)
            .write_page(CompressedPage::new(page, size))
            .unwrap();
    }
    let chunk = Bytes::from(chunk.into_inner().unwrap());
    let metadata = ColumnChunkMetaData::builder(list)
        .set_num_values(entries.len() as i64)
        .set_total_compressed_size(chunk.len() as i64)
        .set_total_uncompressed_size(chunk.len() as i64);
    let closed = ColumnCloseResult {
        bytes_written: chunk.len() as u64,
        rows_written: lengths.len() as u64,
        metadata: metadata.build().unwrap(),
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    };
    group.append_column(&chunk, closed).unwrap();
    group.close().unwrap();
    file.close().unwrap();
}

#[tokio::test]
async fn rows_that_span_pages_stay_whole() {
    let input = tempfile::tempdir().unwrap();
    let lengths: Vec<_> = (0..400).map(|row| 1 + row * 37 % 700).collect();
    save_with_split_rows(&input.path().join("a.parquet"), &lengths, 250);
    let mut numbers = (0..).map(Some);
    let rows = lengths
        .iter()
        .map(|length| Some(numbers.by_ref().take(*length).collect::<Vec<_>>()));
    let expected: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows));

    let copy = copy_sql("t", "'gpu.memory_limit' '18MiB'");
    let small_pool = RuntimeEnvBuilder::new().with_memory_limit(16 << 20, 1.0);
    let one_reader = SessionConfig::new().with_target_partitions(1);
    let (on_gpu, on_cpu) = (session("gpu"), Session::with("cpu", one_reader, small_pool));
    let statements = [ANY_SIZE, TABLE, &copy];
    scan(&on_gpu, input.path(), &statements)
        .await
        .unwrap()
        .assert_all_on_device();
    scan(&on_cpu, input.path(), &statements)
        .await
        .unwrap()
        .assert_all_as_vectors();
    for ours in [on_gpu, on_cpu] {
        let found =
            datafusion::arrow::compute::cast(ours.rows()["k=0"].column(0), expected.data_type());
        assert_eq!(&found.unwrap(), &expected);
    }
}
