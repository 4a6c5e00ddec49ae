//! Which files and rows are loaded, and in what order.

use datafusion::common::ScalarValue;

use super::*;

#[tokio::test]
async fn lists_keep_their_order_and_directories_sort_naturally() {
    let files = Files::new();
    let root = "run [1] 100%?#";
    for (row, name) in ["_k=1/a", "k=2/part-9", "k=2/part-10", "k=10/a", "top"]
        .iter()
        .enumerate()
    {
        files.put_column(&format!("{root}/{name}.parquet"), vectors(row..row + 1, 1));
    }
    for name in [
        "_SUCCESS",
        "notes.txt",
        "k=2/.a.parquet",
        ".staging/k=2/a.parquet",
        "_temporary/a.parquet",
    ] {
        files.put(&format!("{root}/{name}"), b"no Parquet");
    }
    let cases: [(&[&str], &[f32]); 7] = [
        (&[""], &[0.0, 1.0, 2.0, 3.0, 4.0]),
        (
            &["top.parquet", "k=10/../k=2", "top.parquet"],
            &[4.0, 1.0, 2.0, 4.0],
        ),
        (&["*.parquet"], &[4.0]),
        (&["k=*"], &[1.0, 2.0, 3.0]),
        (&["k=?/*"], &[1.0, 2.0]),
        (&["*/a.parquet"], &[0.0, 3.0]),
        (&["**/*.parquet"], &[0.0, 1.0, 2.0, 3.0, 4.0]),
    ];
    for (names, rows) in cases {
        let names: Vec<_> = names.iter().map(|name| format!("{root}/{name}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        files
            .expect(&names, &float32(), &[rows.len(), 1], rows)
            .await;
    }
    assert_mentions(
        &files.refusal(&["absent/*.parquet"], &float32()).await,
        &["no files", "absent/*.parquet"],
    );
    assert_mentions(&files.refusal(&[], &float32()).await, &["empty"]);
}

#[tokio::test]
async fn our_own_files_load_in_the_order_of_their_writes() {
    let files = Files::new();
    for (row, time) in ["019f", "01a0", "01aa", "0200"].iter().enumerate() {
        files.put_column(
            &format!("d/part-{time}{:024}-0.parquet", 0),
            vectors(row..row + 1, 1),
        );
    }
    files
        .expect(&["d"], &float32(), &[4, 1], &floats(0..4))
        .await;
}

#[tokio::test]
async fn ranks_share_the_rows() {
    let files = Files::new();
    for (name, rows) in [
        ("d/1.parquet", 0..130),
        ("d/2.parquet", 130..130),
        ("d/3.parquet", 130..203),
    ] {
        files.put_column(name, vectors(rows, 4));
    }
    let with = |share| LoadOptions {
        share,
        expected_shape: Some(vec![Some(203), Some(4)]),
        ..float32()
    };
    for (rank, rows) in [0..51, 51..102, 102..153, 153..203].into_iter().enumerate() {
        let options = with(Share::Even {
            rank,
            world_size: 4,
        });
        files
            .expect(
                &["d"],
                &options,
                &[rows.len(), 4],
                &floats(4 * rows.start..4 * rows.end),
            )
            .await;
    }
    files
        .expect::<f32>(
            &["d"],
            &with(Share::Even {
                rank: 300,
                world_size: 301,
            }),
            &[0, 4],
            &[],
        )
        .await;
    for (share, complaint) in [
        (
            Share::Even {
                rank: 4,
                world_size: 4,
            },
            "no rank 4",
        ),
        (
            Share::Even {
                rank: 0,
                world_size: 0,
            },
            "no rank 0",
        ),
        (interval(1, 2, 204), "add up to 204, but the files have 203"),
        (
            Share::RoundRobin {
                rank: 0,
                world_size: 2,
                block_rows: 1,
            },
            "binary files",
        ),
    ] {
        assert_mentions(&files.refusal(&["d"], &with(share)).await, &[complaint]);
    }
}

#[tokio::test]
async fn footers_refuse_what_is_no_tensor() {
    let files = Files::new();
    let text: ArrayRef = Arc::new(StringArray::from(vec!["a"; 2]));
    let columns = [
        ("v", vectors(0..2, 3)),
        ("id", crate::support::ids(2)),
        ("text", text),
        ("deep", lists(vectors(0..2, 1), 1)),
    ];
    files.put("a.parquet", &encode(&columns, small_pages()));
    files.put_column("wider.parquet", vectors(0..2, 4));
    files.put_column("other.parquet", lists(crate::support::ids(6), 3));
    let cases: [(&[&str], &[&str], &[&str]); 8] = [
        (&["a.parquet"], &[], &["choose", "'v', 'id'"]),
        (&["a.parquet"], &["V"], &["no column 'V'", "'v', 'id'"]),
        (&["a.parquet"], &["text"], &["'text' is Utf8"]),
        (&["a.parquet"], &["deep"], &["'deep' is List"]),
        (&["a.parquet"], &["id", "v"], &["'v'", "alone"]),
        (
            &["a.parquet", "wider.parquet"],
            &["v"],
            &["a.parquet", "'v' has 4 values a row, but 3"],
        ),
        (
            &["a.parquet", "other.parquet"],
            &["v"],
            &["a.parquet", "'v' is a list of int64"],
        ),
        (
            &["a.parquet", "other.parquet"],
            &["id"],
            &["no column 'id'"],
        ),
    ];
    for (names, columns, complaint) in cases {
        let message = files
            .refusal(names, &of_columns(DType::Float32, columns))
            .await;
        assert_mentions(&message, &[complaint, &names[names.len() - 1..]].concat());
    }
    for (shape, spelled) in [(vec![Some(3), None], "(3, any)"), (vec![Some(2)], "(2,)")] {
        let options = LoadOptions {
            expected_shape: Some(shape),
            ..float32()
        };
        assert_mentions(
            &files.refusal(&["wider.parquet"], &options).await,
            &["wider.parquet", "'v'", "(2, 4)", spelled],
        );
    }
    let narrow = LoadOptions {
        last_dim: Some(3),
        ..float32()
    };
    assert_mentions(
        &files.refusal(&["wider.parquet"], &narrow).await,
        &["(2, 4)", "(any, 3)"],
    );
}

#[tokio::test]
async fn chosen_keys_load_alone_with_their_ranges() {
    let files = Files::new();
    let copy = "COPY (SELECT value % 2 AS k, CASE value % 3 WHEN 0 THEN 'a/b*%' WHEN 1 THEN 'c' END AS s, \
                [value, value] AS v FROM range(12) ORDER BY value) \
                TO '$DIR/out/' STORED AS PARQUET PARTITIONED BY (k, s)";
    files.0.write(copy).await;
    files.put("out/k=1/s=c/unread.parquet", b"no Parquet");
    let key = |k: i64, s: Option<&str>| {
        vec![
            ("k".to_string(), k.into()),
            ("s".to_string(), ScalarValue::from(s)),
        ]
    };
    let of = |keys, share| LoadOptions {
        keys: Some(keys),
        share,
        ..LoadOptions::new(DType::Int64)
    };
    let keys = vec![key(1, None), key(7, Some("c")), key(0, Some("a/b*%"))];

    let all = of(keys.clone(), Share::All);
    files
        .expect::<i64>(&["out"], &all, &[4, 2], &[5, 5, 11, 11, 0, 0, 6, 6])
        .await;
    assert_eq!(
        files.load(&["out"], &all, None).await.unwrap().key_rows(),
        [0..2, 2..2, 2..4]
    );
    let part = files
        .plan(&["out"], &of(keys, interval(1, 4, 4)))
        .await
        .unwrap();
    assert_eq!(part.key_rows(), [0..1, 1..1, 1..3]);
    let outer = of(vec![key(0, None)[..1].to_vec()], Share::All);
    assert_eq!(files.plan(&["out"], &outer).await.unwrap().shape(), [6, 2]);
    assert_mentions(
        &files
            .refusal(&["out"], &of(vec![key(7, Some("c"))], Share::All))
            .await,
        &["out/k=7/s=c"],
    );
    assert_mentions(
        &files
            .refusal(&["out"], &of(vec![key(1, None); 2], Share::All))
            .await,
        &["twice"],
    );
}

#[tokio::test]
async fn binary_files_load_by_interval_or_round_robin() {
    let files = Files::new();
    // The second file is more than one stretch.
    let (width, total) = (3, 360_007);
    let all = floats(0..total * width);
    files.put("bin/part-2", bytemuck::cast_slice(&all[..7 * width]));
    files.put("bin/part-10", bytemuck::cast_slice(&all[7 * width..]));
    let with = |share| LoadOptions {
        share,
        last_dim: Some(width),
        ..float32()
    };
    files
        .expect(
            &["bin"],
            &with(interval(5, 9, total)),
            &[4, width],
            &all[15..27],
        )
        .await;
    for (rank, world_size, block_rows) in
        [(0, 1, 1000), (2, 3, 5), (1, 2, 200_000), (1, 2, usize::MAX)]
    {
        let rows = all
            .chunks(width)
            .enumerate()
            .filter(|(row, _)| row / block_rows % world_size == rank);
        let own: Vec<f32> = rows.flat_map(|(_, row)| row).copied().collect();
        let options = with(Share::RoundRobin {
            rank,
            world_size,
            block_rows,
        });
        files
            .expect(&["bin"], &options, &[own.len() / width, width], &own)
            .await;
    }

    let uneven = LoadOptions {
        last_dim: Some(4),
        ..float32()
    };
    assert_mentions(
        &files.refusal(&["bin"], &uneven).await,
        &["part-2", "84 bytes", "4 float32"],
    );
    let forced = LoadOptions {
        format: FileFormat::Binary,
        ..float32()
    };
    assert_mentions(&files.refusal(&["bin"], &forced).await, &["last_dim"]);
    for name in ["a.pt", "a.PTH", "d/a.npy"] {
        files.put(name, &[0; 12]);
        for options in [
            float32(),
            with(Share::All),
            LoadOptions {
                last_dim: Some(3),
                ..forced.clone()
            },
        ] {
            let path = name.split('/').next().unwrap();
            assert_mentions(
                &files.refusal(&[path], &options).await,
                &[name, "not raw rows"],
            );
        }
    }
}
