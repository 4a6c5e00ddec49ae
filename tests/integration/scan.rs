//! Pages decoded on the device, or as vectors on the host, give the rows that DataFusion's scan does.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, ListArray};
use datafusion::arrow::datatypes::{DataType, Field, Int32Type};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::Int32Type as ParquetInt32;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use rand::RngExt;

use crate::generate::{Generator, encodings, seeds};
use crate::scan_support::{
    ANY_SIZE, TABLE, check_batch, compare, random_batch, random_properties, save, scan, session,
    with_encoding,
};
use crate::support::{Session, copy_sql, ids, is_own_process, keyed};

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
