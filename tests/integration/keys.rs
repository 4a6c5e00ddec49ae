//! Partition keys and their directories.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType::{self, *};

use crate::readers::{assert_all_read, table};
use crate::support::*;

#[tokio::test]
async fn every_key_type_gets_the_directory_that_datafusion_gives_it() {
    let numbers: ArrayRef = Arc::new(Int32Array::from(vec![0, 1, 100, 1]));
    let floats: ArrayRef = Arc::new(Float64Array::from(vec![
        1.0,
        -0.0,
        0.0,
        2.5,
        1e4,
        f64::NAN,
        -f64::NAN,
        f64::INFINITY,
    ]));
    let texts: ArrayRef = Arc::new(StringArray::from(vec![
        "a b", "p/q", "x=y", "100%", "é#?*", "", ".", "a b",
    ]));
    let dates: ArrayRef = Arc::new(Date32Array::from(vec![0, -1, 20_000, -800_000, 3_000_000]));
    let dictionary = |values| Dictionary(Box::new(Int8), Box::new(values));
    let cases: [(ArrayRef, &[DataType]); 4] = [
        (
            numbers,
            &[
                Boolean,
                Int8,
                Int16,
                Int32,
                Int64,
                UInt8,
                UInt16,
                UInt32,
                UInt64,
                dictionary(Int64),
            ],
        ),
        (floats, &[Float16, Float32, Float64]),
        (
            texts,
            &[
                Utf8,
                LargeUtf8,
                Utf8View,
                dictionary(Utf8),
                dictionary(LargeUtf8),
            ],
        ),
        (dates, &[Date32, Date64, dictionary(Date32)]),
    ];
    for (values, types) in cases {
        for data_type in types {
            let stock = Session::new("datafusion");
            let plain = if let Dictionary(_, values) = data_type {
                values
            } else {
                data_type
            };
            stock
                .table(&[table(cast(&values, plain).unwrap(), vec![])])
                .copy("")
                .await;
            for engine in ENGINES {
                let session = Session::new(engine);
                session
                    .table(&[table(cast(&values, data_type).unwrap(), vec![])])
                    .copy("")
                    .await;
                assert_eq!(session.rows(), stock.rows(), "{data_type}");
                assert_eq!(session.files().len(), stock.files().len());
            }
        }
    }
}

#[tokio::test]
async fn keys_that_look_alike_stay_apart() {
    let keys = [
        None,
        Some(""),
        Some("NULL"),
        Some("p/q"),
        Some("p%2Fq"),
        Some(".."),
        Some("x y"),
        Some("größe"),
    ];
    let expected = [
        "k=",
        "k=..",
        "k=NULL",
        "k=__HIVE_DEFAULT_PARTITION__",
        "k=gr%C3%B6%C3%9Fe",
        "k=p%252Fq",
        "k=p%2Fq",
        "k=x y",
    ];
    for engine in ENGINES {
        let session = Session::new(engine);
        session
            .table(&[table(Arc::new(StringArray::from(keys.to_vec())), vec![])])
            .copy("")
            .await;
        assert_eq!(session.rows().keys().collect::<Vec<_>>(), expected);
        assert_eq!(
            session.entries().len(),
            1 + 2 * keys.len(),
            "nothing lies outside the target"
        );
        // DuckDB takes the text NULL for NULL, and Polars the empty text.
        assert_all_read(&session, "k", &["duckdb:k", "polars:k"]).await;
        for (id, key) in keys.iter().enumerate() {
            let predicate = key.map_or("k IS NULL".into(), |key| format!("k = '{key}'"));
            let found = session
                .try_query(&format!("SELECT id FROM back WHERE {predicate}"))
                .await
                .unwrap();
            assert_eq!(
                found
                    .iter()
                    .map(|batch| batch.column(0))
                    .collect::<Vec<_>>(),
                [&ids(8).slice(id, 1)],
                "{predicate}"
            );
        }
    }
}

#[tokio::test]
async fn a_key_has_one_directory_whatever_else_its_batch_holds() {
    const LONG: &str = "more than twelve bytes";
    let batches = [
        [Some("a"), Some("b")],
        [Some("b"), Some(LONG)],
        [None, Some("a")],
        [Some("c"), Some("a")],
    ];
    let batch = |keys: [Option<&str>; 2]| {
        let keys = StringViewArray::from_iter(keys.repeat(1500));
        let columns = [
            ("k", Arc::new(keys) as ArrayRef, true),
            ("id", ids(3000), true),
        ];
        RecordBatch::try_from_iter_with_nullable(columns)
            .unwrap()
            .slice(2, 2998)
    };
    let session = Session::new("cpu");
    session.table(&batches.map(batch)).copy("").await;
    let found = session.rows();
    let shares = found
        .iter()
        .map(|(key, rows)| (key.as_str(), rows.num_rows() / 1499));
    let expected = [
        ("k=__HIVE_DEFAULT_PARTITION__", 1),
        ("k=a", 3),
        ("k=b", 2),
        ("k=c", 1),
        ("k=more than twelve bytes", 1),
    ];
    assert_eq!(Vec::from_iter(shares), expected);
}

#[tokio::test]
async fn directories_follow_the_clause_and_not_the_columns() {
    for engine in ENGINES {
        let session = Session::new(engine);
        let copy = "COPY (SELECT 1 AS k1, 'v' AS v, true AS k2) TO '$DIR/out/' STORED AS PARQUET PARTITIONED BY (k2, k1)";
        let columns = |session: &Session| {
            session.rows()["k2=true/k1=1"]
                .schema()
                .fields()
                .iter()
                .map(|field| field.name().clone())
                .collect::<Vec<_>>()
        };
        session.write(copy).await;
        assert_eq!(columns(&session), ["v"]);
        session.write(&format!("{copy} OPTIONS ('execution.keep_partition_by_columns' 'true', 'gpu.write_mode' 'overwrite')")).await;
        assert_eq!(columns(&session), ["k1", "v", "k2"]);
    }
}

#[tokio::test]
async fn a_bad_key_fails_the_write_and_leaves_nothing() {
    let long = "ü".repeat(50);
    let cases: [(ArrayRef, &[&str]); 4] = [
        (
            Arc::new(StringArray::from(vec!["a", &long])),
            &["'k'", &long, "255"],
        ),
        (
            Arc::new(StringArray::from(vec!["a", "__HIVE_DEFAULT_PARTITION__"])),
            &["'k'", "read back as NULL"],
        ),
        (
            Arc::new(Date32Array::from(vec![0, i32::MAX])),
            &["'k'", "2147483647"],
        ),
        (ids(101), &["(k) has more than 100", "gpu.max_keys"]),
    ];
    for engine in ENGINES {
        for (keys, phrases) in &cases {
            let session = Session::new(engine);
            let error = session
                .table(&[table(keys.clone(), vec![])])
                .error(&copy_sql("t", "'gpu.max_keys' '100'"))
                .await;
            assert!(
                phrases.iter().all(|phrase| error.contains(phrase)),
                "{error}"
            );
            assert_eq!(session.entries(), [""; 0]);
        }
    }
}

#[tokio::test]
async fn every_file_has_one_schema_whatever_its_nulls_and_engine() {
    let batch = keyed(
        2,
        [Arc::new(Int32Array::from(vec![Some(1), None, Some(2), None])) as ArrayRef],
    );
    let session = Session::new("auto");
    session.table(&[batch]);
    for engine in ["gpu", "cpu", "datafusion"] {
        session.copy(&format!("'gpu.engine' '{engine}'")).await;
    }
    let footers = session.footers();
    assert_eq!(footers.len(), 6);
    assert!(
        footers
            .iter()
            .all(|footer| footer.file_metadata().schema() == footers[0].file_metadata().schema())
    );
}
