//! Encodings, rows that a tensor cannot hold, and damage.

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float32Type};
use parquet::basic::Encoding;
use parquet::file::properties::WriterVersion;
use rand::prelude::*;

use super::*;
use crate::generate::codecs;

#[tokio::test]
async fn every_encoding_loads_from_inside_a_page() {
    use {DataType::*, Encoding::*};
    let files = Files::new();
    let counting: ArrayRef = Arc::new(Int32Array::from_iter_values((0..750).map(|n| n * 7 % 101)));
    let expected: Vec<_> = (0..750).map(|n| (n * 7 % 101) as f32).collect();
    let types = [
        (Int8, DELTA_BINARY_PACKED),
        (UInt32, DELTA_BINARY_PACKED),
        (Int64, DELTA_BINARY_PACKED),
        (Float16, DELTA_BYTE_ARRAY),
        (Float32, PLAIN),
        (Float64, PLAIN),
    ];
    for (data_type, own) in types {
        let values = cast(&counting, &data_type).unwrap();
        for encoding in [None, Some(PLAIN), Some(BYTE_STREAM_SPLIT), Some(own)] {
            for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
                let properties = small_pages()
                    .set_writer_version(version)
                    .set_offset_index_disabled(version == WriterVersion::PARQUET_1_0)
                    .set_dictionary_enabled(encoding.is_none())
                    // The dictionary fills up, and later pages do without it.
                    .set_dictionary_page_size_limit(200)
                    .set_encoding(encoding.unwrap_or(PLAIN));
                let columns = [
                    ("list", lists(values.clone(), 3)),
                    ("flat", values.slice(0, 250)),
                ];
                files.put("a.parquet", &encode(&columns, properties));
                let of = |name| LoadOptions {
                    share: interval(37, 139, 250),
                    ..of_columns(DType::Float32, &[name])
                };
                files
                    .expect(&["a.parquet"], &of("list"), &[102, 3], &expected[111..417])
                    .await;
                files
                    .expect(&["a.parquet"], &of("flat"), &[102], &expected[37..139])
                    .await;
            }
        }
    }
}

#[tokio::test]
async fn every_codec_and_kind_of_list_loads() {
    let files = Files::new();
    let item = Arc::new(Field::new("element", DataType::Float32, false));
    let kinds = [
        DataType::List(item.clone()),
        DataType::LargeList(item.clone()),
        DataType::FixedSizeList(item, 40),
    ];
    for (codec, kind) in codecs().into_iter().zip(kinds.iter().cycle()) {
        let column = cast(&vectors(0..120, 40), kind).unwrap();
        files.put(
            "a.parquet",
            &encode(&[("v", column)], small_pages().set_compression(codec)),
        );
        files
            .expect(&["a.parquet"], &float32(), &[120, 40], &floats(0..4800))
            .await;
    }
}

#[tokio::test]
async fn scalar_columns_lie_side_by_side() {
    let files = Files::new();
    let a: ArrayRef = Arc::new(Int16Array::from_iter_values(
        (0..230).map(|row| 2 * row + 1),
    ));
    let b: ArrayRef = Arc::new(Float64Array::from_iter_values(
        (0..230).map(|row| 2.0 * row as f64),
    ));
    // Pages of the two columns end at different rows, and the second file has them the other way.
    let uneven = || {
        small_pages()
            .set_dictionary_enabled(false)
            .set_write_batch_size(3)
            .set_data_page_size_limit(50)
    };
    files.put(
        "d/1.parquet",
        &encode(&[("a", a.slice(0, 200)), ("b", b.slice(0, 200))], uneven()),
    );
    files.put(
        "d/2.parquet",
        &encode(
            &[("b", b.slice(200, 30)), ("a", a.slice(200, 30))],
            uneven(),
        ),
    );
    let both = LoadOptions {
        share: interval(5, 221, 230),
        ..of_columns(DType::Float32, &["b", "a"])
    };
    files
        .expect(&["d"], &both, &[216, 2], &floats(10..442))
        .await;

    let odd: Vec<i16> = (0..230).map(|row| 2 * row + 1).collect();
    let one = of_columns(DType::Int16, &["a"]);
    files.expect(&["d"], &one, &[230], &odd).await;
    let by_shape = LoadOptions {
        expected_shape: Some(vec![None, Some(1)]),
        ..one.clone()
    };
    files.expect(&["d"], &by_shape, &[230, 1], &odd).await;
    files
        .expect(
            &["d"],
            &LoadOptions {
                last_dim: Some(1),
                ..one
            },
            &[230, 1],
            &odd,
        )
        .await;
}

/// 150 pairs, but for the rows given.
fn pairs_but(odd: &[(usize, Option<Vec<Option<f32>>>)]) -> ArrayRef {
    let mut rows: Vec<_> = (0..150)
        .map(|row| Some(floats(2 * row..2 * row + 2).into_iter().map(Some).collect()))
        .collect();
    for (row, items) in odd {
        rows[*row] = items.clone();
    }
    Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(rows))
}

#[tokio::test]
async fn a_bad_row_is_named_and_spares_other_ranks() {
    let files = Files::new();
    // A longer row makes up for each short one, so the footer's count is right.
    let long = (121, Some(vec![Some(0.0); 3]));
    let cases = [
        (
            vec![(120, Some(vec![Some(0.0)])), long.clone()],
            "there are 1 in row 120",
        ),
        (
            vec![(120, Some(vec![])), long.clone()],
            "there are 0 in row 120",
        ),
        (vec![(120, None), long], "has a NULL in row 120"),
        (
            vec![(120, Some(vec![Some(0.0), None]))],
            "has a NULL in row 120",
        ),
    ];
    for (odd, complaint) in cases {
        files.put_column("a.parquet", pairs_but(&odd));
        files
            .expect_failure(
                &["a.parquet"],
                &float32(),
                &["a.parquet", "column 'v'", complaint],
            )
            .await;
        for (start, end) in [(90, 120), (122, 150)] {
            let options = LoadOptions {
                share: interval(start, end, 150),
                ..float32()
            };
            files
                .expect(
                    &["a.parquet"],
                    &options,
                    &[end - start, 2],
                    &floats(2 * start..2 * end),
                )
                .await;
        }
    }

    let scalars: ArrayRef = Arc::new(Float32Array::from_iter(
        (0..150).map(|row| (row != 120).then_some(row as f32)),
    ));
    files.put_column("a.parquet", scalars.clone());
    files
        .expect_failure(
            &["a.parquet"],
            &float32(),
            &["a.parquet", "'v' has a NULL in row 120"],
        )
        .await;
    let after = LoadOptions {
        share: interval(121, 150, 150),
        ..float32()
    };
    files
        .expect(&["a.parquet"], &after, &[29], &floats(121..150))
        .await;

    files.put(
        "a.parquet",
        &encode(&[("v", scalars)], WriterProperties::builder()),
    );
    assert_mentions(
        &files.refusal(&["a.parquet"], &float32()).await,
        &["a.parquet", "'v' has NULLs"],
    );
    files.put_column("a.parquet", pairs_but(&[(3, Some(vec![Some(0.0)]))]));
    assert_mentions(
        &files.refusal(&["a.parquet"], &float32()).await,
        &["a.parquet", "'v' is ragged"],
    );
}

#[tokio::test]
async fn a_large_row_group_and_a_huge_page_load() {
    const ROWS: usize = 4300;
    let files = Files::new();
    let values = Int64Array::from_iter_values(0..(ROWS * 1000) as i64);
    let column = [("v", lists(Arc::new(values.clone()), 1000))];
    let plain = || {
        small_pages()
            .set_max_row_group_row_count(None)
            .set_dictionary_enabled(false)
    };
    let one_page = plain()
        .set_data_page_size_limit(1 << 30)
        .set_data_page_row_count_limit(ROWS);
    files.put("pages.parquet", &encode(&column, plain()));
    files.put("page.parquet", &encode(&column, one_page));

    let tensor = files
        .load(&["pages.parquet"], &LoadOptions::new(DType::Int64), None)
        .await
        .unwrap();
    assert!(tensor.as_slice::<i64>().unwrap() == &values.values()[..]);
    let options = LoadOptions {
        share: interval(4000, 4140, ROWS),
        ..float32()
    };
    let tensor = files
        .load(&["page.parquet"], &options, Some(0))
        .await
        .unwrap();
    assert!(tensor.to_vec::<f32>().unwrap() == floats(4_000_000..4_140_000));
    assert_eq!(
        (tensor.stats().gpu_rows, tensor.stats().host_rows),
        (0, 140)
    );
}

#[tokio::test]
async fn a_damaged_file_is_named() {
    let files = Files::new();
    let whole = encode(
        &[("v", vectors(0..60, 5))],
        small_pages().set_dictionary_page_size_limit(600),
    );
    for length in [0, 3, 11, whole.len() / 2, whole.len() - 1] {
        files.put("cut.parquet", &whole[..length]);
        assert_mentions(
            &files.refusal(&["cut.parquet"], &float32()).await,
            &["cut.parquet"],
        );
    }
    let (mut random, mut failures) = (StdRng::seed_from_u64(6), 0);
    for round in 0..300 {
        let mut bytes = whole.clone();
        bytes[random.random_range(0..whole.len())] = random.random();
        files.put("hurt.parquet", &bytes);
        let options = LoadOptions {
            share: Share::Even {
                rank: round % 2,
                world_size: 1 + round % 2,
            },
            threads: Some(1),
            ..float32()
        };
        let host = files.load(&["hurt.parquet"], &options, None).await;
        let device = files.load(&["hurt.parquet"], &options, Some(0)).await;
        // Damage to a value cannot be seen, but must be read the same in both places.
        if let (Ok(host), Ok(device)) = (&host, &device) {
            let bits = |tensor: &Tensor| tensor.to_vec().unwrap().into_iter().map(f32::to_bits);
            assert!(bits(host).eq(bits(device)), "round {round}");
        }
        for error in [host.err(), device.err()].into_iter().flatten() {
            assert_mentions(&error.to_string(), &["hurt.parquet"]);
            failures += 1;
        }
    }
    assert!(failures > 50, "{failures}");
}
