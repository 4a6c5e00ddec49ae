//! The order of rows within a key.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field};
use parquet::file::metadata::SortingColumn;

use crate::generate::Generator;
use crate::support::*;

/// Checks that writing the query gives each key its rows in DataFusion's own order.
async fn assert_order(session: &Session, query: &str, options: &str) -> Written {
    let written = session
        .write(&copy_sql(
            &format!("({query})"),
            &format!("'gpu.write_mode' 'overwrite' {options}"),
        ))
        .await;
    session.assert_holds(&session.try_query(query).await.unwrap());
    written
}

async fn explain(session: &Session, query: &str) -> String {
    session
        .query("SET datafusion.explain.physical_plan_only = true")
        .await;
    session
        .query(&format!("EXPLAIN {}", copy_sql(&format!("({query})"), "")))
        .await
}

fn in_partitions(batch: &RecordBatch) -> Vec<Vec<RecordBatch>> {
    in_batches(batch, batch.num_rows().div_ceil(3))
        .iter()
        .map(|third| in_batches(third, 2100))
        .collect()
}

#[tokio::test]
async fn every_type_sorts_as_datafusion_does() {
    use DataType::*;
    let types = [
        Boolean,
        Int8,
        Int64,
        UInt32,
        Float32,
        Float64,
        Date32,
        Decimal128(38, 6),
        Utf8,
        Utf8View,
        Binary,
    ];
    let mut random = Generator::new(9);
    let with_nulls = |data_type: &DataType| {
        let values = random.values(data_type, 4500);
        datafusion::arrow::compute::nullif(
            &values,
            &(0..4500).map(|row| Some(row % 11 == 0)).collect(),
        )
        .unwrap()
    };
    let batch = keyed(
        3,
        [ids(4500)].into_iter().chain(types.iter().map(with_nulls)),
    );
    let directions = ["ASC", "DESC", "ASC NULLS FIRST", "DESC NULLS LAST"];
    for engine in ENGINES {
        let session = Session::new(engine);
        session.partitions(in_partitions(&batch));
        for column in 1..=types.len() {
            let order = format!(
                "c{column} {}, c1 {}, c0",
                directions[column % 4],
                directions[(column + 1) % 4]
            )
            .replace("c1 DESC, c1 ASC NULLS FIRST", "c1 DESC");
            assert_order(
                &session,
                &format!("SELECT k, c0 FROM t ORDER BY {order}"),
                "",
            )
            .await;
        }
    }
}

#[tokio::test]
async fn sort_keys_may_be_expressions_keys_or_very_long() {
    let texts = StringArray::from_iter_values(
        (0..600).map(|row| format!("{}{}", "x".repeat(400), row * 7919 % 600)),
    );
    let batch = keyed(3, [ids(600), Arc::new(texts) as ArrayRef]);
    for engine in ENGINES {
        let session = Session::new(engine);
        session.partitions(in_partitions(&batch));
        for query in [
            "SELECT k, c0 FROM t ORDER BY c0 % 7 DESC, -c0",
            "SELECT * FROM t ORDER BY k DESC, c1",
            "SELECT k, c0 + 1 AS n FROM t ORDER BY c1 DESC",
        ] {
            assert_order(&session, query, "").await;
            let plan = explain(&session, query).await;
            assert!(
                plan.contains("sort=[") && !plan.contains("SortExec") && !plan.contains("Merge"),
                "{plan}"
            );
        }
    }
}

#[tokio::test]
async fn a_sort_with_a_limit_stays_and_explain_says_why() {
    for engine in ENGINES {
        let session = Session::new(engine);
        session.partitions(in_partitions(&keyed(3, [ids(9000)])));
        for query in [
            "SELECT * FROM t ORDER BY c0 DESC LIMIT 5000",
            "SELECT k, c0 * 2 AS n FROM t ORDER BY -c0 LIMIT 5000 OFFSET 7",
        ] {
            assert_order(&session, query, "").await;
            let plan = explain(&session, query).await;
            assert!(
                plan.contains("the sort has a LIMIT") && plan.contains("SortExec"),
                "{plan}"
            );
        }
    }
}

#[tokio::test]
async fn an_order_with_no_sort_is_kept() {
    for engine in ENGINES {
        let (session, query) = (
            Session::new(engine),
            "SELECT CAST(value % 4 AS INT) AS k, value FROM range(50000)",
        );
        session.write(&copy_sql(&format!("({query})"), "")).await;
        session.assert_holds(
            &session
                .try_query(&format!("{query} ORDER BY value"))
                .await
                .unwrap(),
        );
    }
}

#[tokio::test]
async fn a_table_with_an_order_is_written_in_it() {
    for engine in ENGINES {
        let session = Session::new(engine);
        session.partitions(in_partitions(&keyed(2, [ids(5000)])));
        let create = "CREATE EXTERNAL TABLE sorted (c0 BIGINT, k INT) STORED AS PARQUET PARTITIONED BY (k) WITH ORDER (c0 DESC) LOCATION '$DIR/out/'";
        session.query(create).await;
        session
            .write("INSERT INTO sorted SELECT c0, k FROM t")
            .await;
        session.assert_holds(
            &session
                .try_query("SELECT * FROM t ORDER BY c0 DESC")
                .await
                .unwrap(),
        );
        assert!(
            !session
                .query("EXPLAIN INSERT INTO sorted SELECT c0, k FROM t")
                .await
                .contains("SortExec")
        );
        let expected = SortingColumn {
            column_idx: 0,
            descending: true,
            nulls_first: true,
        };
        assert_eq!(
            session.footers()[0].row_group(0).sorting_columns(),
            Some(&vec![expected])
        );
    }
}

#[tokio::test]
async fn sorting_columns_count_leaves_after_the_keys_are_dropped() {
    for engine in ENGINES {
        let session = Session::new(engine);
        session.table(&[keyed(1, [ids(10)])]);
        session
            .write(&copy_sql(
                "(SELECT k, named_struct('a', c0, 'b', c0) AS s, c0 FROM t ORDER BY k, c0)",
                "",
            ))
            .await;
        let expected = SortingColumn {
            column_idx: 2,
            descending: false,
            nulls_first: false,
        };
        assert_eq!(
            session.footers()[0].row_group(0).sorting_columns(),
            Some(&vec![expected])
        );
    }
}

#[tokio::test]
async fn file_names_sort_in_row_order() {
    for engine in ENGINES {
        let session = Session::new(engine);
        session.table(&[keyed(1, [ids(25)])]);
        assert_order(
            &session,
            "SELECT * FROM t ORDER BY c0 DESC",
            ", 'gpu.max_file_rows' '2'",
        )
        .await;
        let rows: Vec<_> = session
            .footers()
            .iter()
            .map(|footer| footer.file_metadata().num_rows())
            .collect();
        assert_eq!(rows, [vec![2; 12], vec![1]].concat());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn more_rows_than_fit_are_sorted_stably_through_runs() {
    let (mut random, rows) = (Generator::new(10), 30_000);
    let nested = random.array(
        &Field::new("c", DataType::new_list(DataType::Utf8View, true), true),
        rows,
    );
    // One key has nine rows in ten, and many sort keys tie.
    let keys = (0..rows as i32).map(|row| if row % 10 == 0 { 1 + row % 70 } else { 0 });
    let batch = with_keys(
        keys,
        [
            ids(rows),
            random.values(&DataType::Int8, rows),
            random.embeddings(rows, 200),
            nested,
        ],
    );
    for engine in ENGINES {
        let session = Session::with_memory_limit(engine, 16 << 20);
        session
            .query("SET datafusion.execution.target_partitions = 1")
            .await;
        let written = session
            .table(&in_batches(&batch, 1000))
            .write(&copy_sql(
                "(SELECT * FROM t ORDER BY c1 DESC)",
                "'gpu.memory_limit' '16MB'",
            ))
            .await;
        assert!(
            written.metric("windows") > 5 && written.metric("spilled_bytes") > 0,
            "{}",
            written.metrics
        );
        assert_eq!(session.files().len(), 8);
        let unlimited = Session::new("cpu");
        session.assert_holds(
            &unlimited
                .table(std::slice::from_ref(&batch))
                .try_query("SELECT * FROM t ORDER BY c1 DESC, c0")
                .await
                .unwrap(),
        );
    }
}
