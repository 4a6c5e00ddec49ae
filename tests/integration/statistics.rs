//! Bounds that readers can trust.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use parquet::file::page_index::column_index::ColumnIndexMetaData;

use crate::audit::index_entry;
use crate::encoding::round_trip;
use crate::generate::{Generator, lists};
use crate::support::*;

/// Of the first row group in a file.
pub fn bounds(session: &Session, file: usize, leaf: usize) -> Option<(Vec<u8>, Vec<u8>)> {
    let footer = session.footers().remove(file);
    let statistics = footer.row_group(0).column(leaf).statistics()?;
    Some((
        statistics.min_bytes_opt()?.to_vec(),
        statistics.max_bytes_opt()?.to_vec(),
    ))
}

/// Returns the rows that pass, after checking that pruning does not change them.
async fn filtered(session: &Session, predicate: &str) -> usize {
    let mut results = Vec::new();
    for prune in [true, false] {
        for option in ["pruning", "enable_page_index", "bloom_filter_on_read"] {
            session
                .query(&format!(
                    "SET datafusion.execution.parquet.{option} = {prune}"
                ))
                .await;
        }
        session
            .query(&format!(
                "SET datafusion.execution.collect_statistics = {prune}"
            ))
            .await;
        session
            .query("CREATE OR REPLACE EXTERNAL TABLE back STORED AS PARQUET LOCATION '$DIR/out/'")
            .await;
        results.push(
            session
                .query(&format!(
                    "SELECT c0 FROM back WHERE {predicate} ORDER BY c0"
                ))
                .await,
        );
    }
    assert_eq!(results[0], results[1], "{}: {predicate}", session.engine);
    results[0].lines().count().saturating_sub(4)
}

const SMALL_PAGES: &str = "'format.data_page_row_count_limit' '3', 'format.write_batch_size' '3'";

#[tokio::test]
async fn a_nan_is_never_pruned_away() {
    let floats = Float64Array::from(vec![
        3.0,
        f64::NAN,
        5.0,
        f64::NAN,
        f64::NAN,
        f64::NAN,
        1.0,
        2.0,
        3.0,
    ]);
    for data_type in [DataType::Float16, DataType::Float32, DataType::Float64] {
        for session in round_trip(
            &keyed(1, [ids(9), cast(&floats, &data_type).unwrap()]),
            SMALL_PAGES,
        )
        .await
        {
            assert_eq!(bounds(&session, 0, 1), None);
            assert_eq!(
                session.footers()[0].column_index().unwrap()[0][1],
                ColumnIndexMetaData::NONE
            );
            assert_eq!(filtered(&session, "c1 > 9").await, 4);
        }
    }
}

#[tokio::test]
async fn bounds_at_zero_take_in_both_zeros() {
    let zeros = Float32Array::from(vec![0.0, -0.0, 0.0, -0.0]);
    for session in round_trip(&keyed(2, [Arc::new(zeros) as ArrayRef]), "").await {
        for file in 0..2 {
            assert_eq!(
                bounds(&session, file, 0),
                Some(((-0f32).to_le_bytes().to_vec(), 0f32.to_le_bytes().to_vec()))
            );
        }
    }
}

#[tokio::test]
async fn decimal_and_unsigned_bounds_are_right_in_another_reader() {
    let decimals = [9, 18, 38].map(|precision| {
        Arc::new(
            Decimal128Array::from(vec![30050, -725, 100])
                .with_precision_and_scale(precision, 2)
                .unwrap(),
        ) as ArrayRef
    });
    let unsigned = [
        Arc::new(UInt32Array::from(vec![7, u32::MAX, 1])) as ArrayRef,
        Arc::new(UInt64Array::from(vec![7, u64::MAX, 1])),
    ];
    for session in round_trip(&keyed(1, decimals.into_iter().chain(unsigned)), "").await {
        let script = "import sys, duckdb\n\
                      print(duckdb.execute('SELECT stats_min_value, stats_max_value FROM parquet_metadata(?)', sys.argv[1:]).fetchall())";
        let expected = format!(
            "[{}('1', '{}'), ('1', '{}')]",
            "('-7.25', '300.50'), ".repeat(3),
            u32::MAX,
            u64::MAX
        );
        assert_eq!(
            crate::readers::python(["-c", script, session.files()[0].to_str().unwrap()]).trim(),
            expected
        );
    }
}

#[tokio::test]
async fn truncated_bounds_still_enclose() {
    let texts = ["a", "m"].map(|start| format!("{}語{}", start.repeat(63), "z".repeat(134)));
    let binary = [vec![0xff; 200], [vec![1; 60], vec![0xff; 140]].concat()];
    let columns = [
        Arc::new(StringArray::from(texts.to_vec())) as ArrayRef,
        Arc::new(BinaryArray::from_iter_values(&binary)),
    ];
    for session in round_trip(&keyed(1, columns), "").await {
        assert_eq!(
            bounds(&session, 0, 0),
            Some(("a".repeat(63).into(), ("m".repeat(62) + "n").into()))
        );
        assert_eq!(
            bounds(&session, 0, 1),
            Some((binary[1][..64].to_vec(), binary[0].clone()))
        );
        let footer = session.footers().remove(0);
        let exact = |leaf| {
            footer
                .row_group(0)
                .column(leaf)
                .statistics()
                .map(|found| (found.min_is_exact(), found.max_is_exact()))
        };
        assert_eq!(
            [exact(0), exact(1)],
            [Some((false, false)), Some((false, true))]
        );
    }
}

#[tokio::test]
async fn a_page_of_lists_with_as_many_nulls_as_rows_is_not_called_empty() {
    let items = Int32Array::from(vec![Some(4), None, None, Some(9)]);
    for session in round_trip(&keyed(1, [lists(Arc::new(items), [2, 2])]), "").await {
        let footer = session.footers().remove(0);
        let entry = footer
            .column_index()
            .and_then(|index| index_entry(&index[0][0], 0));
        assert!(entry.is_none_or(|(nulls, bounds)| nulls == 2 && bounds.is_some()));
    }
}

#[tokio::test]
async fn filters_give_the_same_rows_with_and_without_pruning() {
    let mut random = Generator::new(6);
    let types = [
        DataType::Int16,
        DataType::UInt32,
        DataType::Float32,
        DataType::Decimal128(20, 0),
        DataType::Utf8,
    ];
    let sorted = |data_type: &DataType| {
        let column = random.values(data_type, 1200);
        let column = datafusion::arrow::compute::sort(&column, None).unwrap();
        datafusion::arrow::compute::nullif(
            &column,
            &(0..1200)
                .map(|row| Some((500..700).contains(&row)))
                .collect(),
        )
        .unwrap()
    };
    let batch = keyed(2, [ids(1200)].into_iter().chain(types.iter().map(sorted)));
    let options = "'format.data_page_row_count_limit' '50', 'format.write_batch_size' '50', \
                   'format.max_row_group_size' '200', 'format.bloom_filter_on_write' 'true'";
    for session in round_trip(&batch, options).await {
        for column in 1..=types.len() {
            assert_eq!(filtered(&session, &format!("c{column} IS NULL")).await, 200);
            let value = datafusion::arrow::util::display::array_value_to_string(
                batch.column(column + 1),
                900,
            )
            .unwrap();
            for operator in ["=", "<", ">="] {
                let literal = format!("arrow_cast('{value}', '{}')", types[column - 1]);
                assert!(filtered(&session, &format!("c{column} {operator} {literal}")).await > 0);
            }
        }
    }
}
