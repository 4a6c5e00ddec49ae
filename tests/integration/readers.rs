//! PyArrow, DuckDB, Polars and DataFusion read back what was written, bit for bit.

use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::arrow::ipc::writer::FileWriter;

use crate::generate::{Generator, lists};
use crate::support::*;

pub fn python(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let output = Command::new("python3").args(arguments).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success(),
        "{printed}{}\n(scripts/test installs the readers)",
        String::from_utf8_lossy(&output.stderr)
    );
    printed
}

fn save(path: &Path, batches: &[RecordBatch]) -> String {
    let mut writer =
        FileWriter::try_new(File::create(path).unwrap(), batches[0].schema_ref()).unwrap();
    batches
        .iter()
        .for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
    path.display().to_string()
}

/// Compares `out` with the table `t`, whose rows have an `id`.
pub async fn assert_all_read(session: &Session, keys: &str, skipped: &[&str]) {
    let expected = save(
        &session.path("expected.arrow"),
        &session.try_query("SELECT * FROM t").await.unwrap(),
    );
    session
        .query("CREATE OR REPLACE EXTERNAL TABLE back STORED AS PARQUET LOCATION '$DIR/out/'")
        .await;
    let cast_key = |key| format!("CAST({key} AS VARCHAR) AS {key}");
    let key_columns: Vec<_> = keys.split(',').map(cast_key).collect();
    let read = session
        .try_query(&format!(
            "SELECT * EXCLUDE ({keys}), {} FROM back",
            key_columns.join(", ")
        ))
        .await
        .unwrap();
    let read = save(&session.path("read.arrow"), &read);
    let out = session.path("out");
    let arguments = [
        "tests/readers/read_back.py",
        out.to_str().unwrap(),
        keys,
        &expected,
        "--datafusion",
        &read,
    ];
    python(
        arguments
            .into_iter()
            .chain(skipped.iter().flat_map(|skip| ["--skip", skip])),
    );
}

pub fn table(keys: ArrayRef, columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    let id = ids(keys.len());
    RecordBatch::try_from_iter([("k", keys), ("id", id)].into_iter().chain(columns)).unwrap()
}

fn numbered_keys(rows: usize) -> ArrayRef {
    Arc::new(Int32Array::from_iter(
        (0..rows as i32).map(|row| Some(row % 5).filter(|key| *key != 3)),
    ))
}

#[tokio::test]
async fn embeddings() {
    let (mut random, rows) = (Generator::new(7), 700);
    let floats = random.embeddings(rows, 96);
    let item = |data_type| Arc::new(Field::new_list_field(data_type, true));
    let batch = table(
        numbered_keys(rows),
        vec![
            ("text", random.values(&DataType::Utf8, rows)),
            (
                "fixed",
                cast(
                    &floats,
                    &DataType::FixedSizeList(item(DataType::Float32), 96),
                )
                .unwrap(),
            ),
            (
                "half",
                cast(&floats, &DataType::LargeList(item(DataType::Float16))).unwrap(),
            ),
            (
                "bytes",
                lists(random.values(&DataType::Int8, rows * 96), vec![96; rows]),
            ),
            (
                "ragged",
                random.array(
                    &Field::new("ragged", DataType::List(item(DataType::Float64)), true),
                    rows,
                ),
            ),
            ("floats", floats),
        ],
    );
    for engine in ENGINES {
        for options in ["", "'gpu.float_encoding' 'byte_stream_split'"] {
            let session = Session::new(engine);
            session.table(&in_batches(&batch, 300)).copy(options).await;
            // DuckDB reads BYTE_STREAM_SPLIT only for float32 and float64.
            assert_all_read(
                &session,
                "k",
                if options.is_empty() { &[] } else { &["duckdb"] },
            )
            .await;
        }
    }
}

#[tokio::test]
async fn a_wide_nested_table_in_every_codec() {
    use DataType::*;
    let (mut random, rows) = (Generator::new(8), 1500);
    let field = |name, data_type| Field::new(name, data_type, true);
    let point = Struct(Fields::from(vec![
        field("x", Float32),
        field("tags", DataType::new_list(Utf8, true)),
    ]));
    let map = Field::new_map(
        "m",
        "entries",
        Field::new("key", Utf8, false),
        field("value", Int64),
        false,
        true,
    );
    let types = [
        Boolean,
        Int8,
        Int16,
        Int32,
        Int64,
        UInt32,
        UInt64,
        Float32,
        Float64,
        Decimal128(9, 2),
        Decimal128(15, 2),
        Decimal128(38, 6),
        Utf8,
        Utf8View,
        LargeBinary,
        FixedSizeBinary(3),
        point.clone(),
        DataType::new_list(point, true),
        DataType::new_list(DataType::new_list(Int32, true), true),
    ];
    let names: Vec<_> = (0..types.len()).map(|n| format!("c{n}")).collect();
    let mut columns: Vec<_> = names
        .iter()
        .zip(types)
        .map(|(name, data_type)| (&name[..], random.array(&field("c", data_type), rows)))
        .collect();
    let mut pairs = MapBuilder::new(None, StringBuilder::new(), Int64Builder::new());
    for row in 0..rows as i64 {
        for n in 0..row % 3 {
            pairs.keys().append_value(format!("key {n}"));
            pairs.values().append_option((row % 5 != 0).then_some(row));
        }
        pairs.append(row % 7 != 0).unwrap();
    }
    columns.push(("m", cast(&pairs.finish(), map.data_type()).unwrap()));
    let batch = table(numbered_keys(rows), columns);

    for (engine, options) in [
        ("cpu", ""),
        ("gpu", ""),
        (
            "gpu",
            "'format.compression' 'snappy', 'format.data_pagesize_limit' '1000'",
        ),
        (
            "gpu",
            "'format.compression' 'lz4_raw', 'format.writer_version' '2.0', 'format.bloom_filter_on_write' 'true'",
        ),
        (
            "gpu",
            "'format.compression' 'gzip(4)', 'format.dictionary_enabled' 'false'",
        ),
    ] {
        let session = Session::new(engine);
        session.table(&in_batches(&batch, 400)).copy(options).await;
        // Polars reads no fixed-size values in DELTA_BYTE_ARRAY, the default for them in version 2.
        assert_all_read(
            &session,
            "k",
            if options.contains("2.0") {
                &["polars"]
            } else {
                &[]
            },
        )
        .await;
    }
}
