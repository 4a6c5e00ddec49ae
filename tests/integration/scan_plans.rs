//! Which queries take the GPU scan, and what DataFusion still does for them.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int32Array, RecordBatch, TimestampSecondArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parquet::file::properties::WriterProperties;
use tempfile::TempDir;

use crate::generate::Generator;
use crate::scan_support::{TABLE, compare, save, scan, session};
use crate::support::{Session, copy_sql};

const ROWS: i32 = 3000;

fn rows(first: i32) -> RecordBatch {
    let (mut random, ids) = (Generator::new(first as u64), first..first + ROWS);
    RecordBatch::try_from_iter_with_nullable([
        (
            "id",
            Arc::new(Int32Array::from_iter_values(ids.clone())) as ArrayRef,
            true,
        ),
        (
            "at",
            Arc::new(TimestampSecondArray::from_iter_values(
                ids.map(|id| i64::from(id) * 50),
            )),
            true,
        ),
        ("text", random.values(&DataType::Utf8, ROWS as usize), true),
        ("vector", random.embeddings(ROWS as usize, 8), true),
    ])
    .unwrap()
}

/// Three files of three row groups, by the hive column `day`.
fn input() -> TempDir {
    let input = tempfile::tempdir().unwrap();
    for day in 0..3 {
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(1000));
        save(
            &input.path().join(format!("day={day}/a.parquet")),
            &rows(day * ROWS),
            properties,
        );
    }
    input
}

fn assert_shows(plan: &str, parts: &[&str]) {
    for part in parts {
        assert!(plan.contains(part), "no {part:?} in\n{plan}");
    }
}

#[tokio::test]
async fn expressions_see_only_the_columns_that_they_need() {
    let input = input();
    for (query, shown) in [
        (
            "SELECT id % 7 AS k, * FROM t",
            "gpu_columns=[at, text, vector], cpu_columns=[id (in an expression or a key), day (not in the files)]",
        ),
        (
            "SELECT CAST(date_trunc('day', at) AS DATE) AS k, vector, id FROM t",
            "gpu_columns=[vector, id]",
        ),
        (
            "SELECT day AS k, vector, vector AS again FROM t",
            "gpu_columns=[vector, vector]",
        ),
        (
            "SELECT day AS k, vector, length(text) AS n FROM t WHERE text > 'a'",
            "cpu_columns=[n (computed)]",
        ),
        (
            "SELECT 6000 / id % 3 AS k, text FROM (SELECT * FROM t WHERE id > 0) WHERE at IS NOT NULL",
            "gpu_columns=[text]",
        ),
        (
            "SELECT day AS k, text, vector FROM t ORDER BY id % 10, id DESC",
            "gpu_columns=[text, vector]",
        ),
        (
            "SELECT day AS k, file_row_index() AS n, vector FROM t",
            "gpu_columns=[vector]",
        ),
    ] {
        let scanned = compare(input.path(), &[TABLE, &copy_sql(&format!("({query})"), "")]).await;
        scanned.assert_all_on_device();
        assert_shows(&scanned.plan, &[shown]);
    }
}

#[tokio::test]
async fn pruned_files_and_row_groups_are_not_decoded() {
    let input = input();
    for pushdown in [false, true] {
        let set = format!("SET datafusion.execution.parquet.pushdown_filters = {pushdown}");
        for (filter, row_groups) in [
            ("id >= 0", 9),
            ("day = '1'", 3),
            ("id BETWEEN 4500 AND 5100", 2),
            ("id % 4000 = 1", 3),
        ] {
            let copy = copy_sql(
                &format!("(SELECT id % 2 AS k, text FROM t WHERE {filter})"),
                "",
            );
            let scanned = compare(input.path(), &[&set, TABLE, &copy]).await;
            assert_eq!(scanned.decoded_pages, row_groups, "{}", scanned.plan);
        }
    }
}

#[tokio::test]
async fn other_plans_are_scanned_on_the_host_and_say_why() {
    let input = input();
    for (query, options, reason) in [
        (
            "SELECT day AS k, vector FROM t LIMIT 5",
            "",
            "stock (the query has a LIMIT)",
        ),
        (
            "SELECT day AS k, max(id) AS id FROM t GROUP BY day",
            "",
            "stock (AggregateExec stands between the scan and the write)",
        ),
        (
            "SELECT day AS k, vector FROM t",
            "'gpu.scan' 'off'",
            "stock (gpu.scan is off)",
        ),
        (
            "SELECT day AS k, id + 1 AS n FROM t",
            "",
            "stock (every column needs the host; 'n': computed)",
        ),
        (
            "SELECT day AS k, vector FROM t",
            "'gpu.engine' 'auto', 'gpu.min_input_size' '4MiB'",
            "host (the files have under 4.0 MB)",
        ),
        (
            "SELECT day AS k, vector FROM t",
            "'gpu.devices' '0,0'",
            "host (rows go to several devices by their keys)",
        ),
    ] {
        let scanned = compare(
            input.path(),
            &[TABLE, &copy_sql(&format!("({query})"), options)],
        )
        .await;
        assert_shows(&scanned.plan, &[&format!("scan={reason}")]);
    }
}

#[tokio::test]
async fn a_file_of_another_schema_is_adapted_by_the_stock_scan() {
    let input = tempfile::tempdir().unwrap();
    let (whole, other) = (rows(0), rows(ROWS));
    let narrow = cast(other.column(0), &DataType::Int16).unwrap();
    let other =
        RecordBatch::try_from_iter([("vector", other.column(3).clone()), ("id", narrow)]).unwrap();
    save(
        &input.path().join("a.parquet"),
        &whole,
        WriterProperties::builder(),
    );
    save(
        &input.path().join("b.parquet"),
        &other,
        WriterProperties::builder(),
    );
    let table = "CREATE EXTERNAL TABLE t (id INT, text VARCHAR, vector FLOAT[]) STORED AS PARQUET LOCATION '$IN/'";
    let scanned = compare(
        input.path(),
        &[table, &copy_sql("(SELECT 1 AS k, * FROM t)", "")],
    )
    .await;
    assert_eq!((scanned.decoded_pages, scanned.host_row_groups), (4, 0));
    assert_shows(
        &scanned.plan,
        &[
            "b.parquet ('id': it is Int16 there, and is read as Int32)",
            "b.parquet ('text': it is missing there)",
        ],
    );
}

#[tokio::test]
async fn an_insert_still_refuses_nulls_and_wrong_sizes() {
    let input = tempfile::tempdir().unwrap();
    let stock = session("cpu");
    let make = "COPY (VALUES (1, 5, [1, 2]), (2, NULL, [3])) TO '$IN/a.parquet'";
    scan(&stock, input.path(), &[make]).await.unwrap();
    let target = "CREATE EXTERNAL TABLE u (v BIGINT NOT NULL, k BIGINT) STORED AS PARQUET PARTITIONED BY (k) LOCATION '$DIR/out/'";
    let pairs = "CREATE EXTERNAL TABLE t (column1 BIGINT, column3 BIGINT[2]) STORED AS PARQUET LOCATION '$IN/'";
    for (statements, message) in [
        (
            &[
                TABLE,
                target,
                "INSERT INTO u SELECT column2, column1 FROM t",
            ][..],
            "is declared NOT NULL",
        ),
        (
            &[
                pairs,
                &copy_sql("(SELECT column1 AS k, column3 FROM t)", ""),
            ],
            "FixedSizeList",
        ),
    ] {
        let ours = session("gpu");
        let error = scan(&ours, input.path(), statements).await.err().unwrap();
        assert_shows(&error.to_string(), &[message]);
        assert!(ours.files().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_readers_share_files_that_are_split_by_range_in_an_object_store() {
    let (input, store) = (input(), Arc::new(InMemory::new()));
    for day in 0..2 {
        let bytes = std::fs::read(input.path().join(format!("day={day}/a.parquet"))).unwrap();
        store
            .put(&format!("in/{day}.parquet").into(), bytes.into())
            .await
            .unwrap();
    }
    let config = SessionConfig::new()
        .with_target_partitions(5)
        .with_batch_size(1000)
        .with_repartition_file_min_size(1);
    let copy = copy_sql(
        "(SELECT id % 3 AS k, * FROM t ORDER BY id)",
        "'gpu.min_input_size' '1000'",
    );
    let mut written = Vec::new();
    for engine in ["cpu", "auto"] {
        let session = Session::with(engine, config.clone(), RuntimeEnvBuilder::new());
        session
            .ctx
            .register_object_store(&"memory://bucket".parse().unwrap(), store.clone());
        let scanned = scan(&session, "memory://bucket/in".as_ref(), &[TABLE, &copy])
            .await
            .unwrap();
        if engine == "auto" {
            scanned.assert_all_on_device();
        } else {
            scanned.assert_all_as_vectors();
        }
        assert_shows(&scanned.plan, &["5 groups"]);
        written.push(session.rows());
    }
    assert_eq!(written[0], written[1]);
}

#[tokio::test]
async fn small_files_keep_the_write_off_the_gpu_however_they_expand() {
    let input = input();
    let query = "(SELECT day AS k, repeat('x', 1000) || id AS long, vector FROM t)";
    let copy = copy_sql(query, "'gpu.min_input_size' '4MiB'");
    let scanned = scan(&session("auto"), input.path(), &[TABLE, &copy])
        .await
        .unwrap();
    assert_shows(&scanned.plan, &["the files have under", "gpu_pages=0"]);
}

#[tokio::test]
async fn a_filter_that_leaves_little_keeps_the_write_off_the_gpu() {
    let input = input();
    let copy = copy_sql(
        "(SELECT day AS k, vector FROM t WHERE id = 4321)",
        "'gpu.min_input_size' '200KiB'",
    );
    let ours = session("auto");
    let scanned = scan(&ours, input.path(), &[TABLE, &copy]).await.unwrap();
    assert_eq!(
        ours.rows()["k=1"].column(0),
        &rows(ROWS).column(3).slice(4321 - ROWS as usize, 1)
    );
    assert_eq!((scanned.decoded_pages, scanned.host_row_groups), (0, 1));
    assert_shows(&scanned.plan, &["gpu_pages=0"]);
}
