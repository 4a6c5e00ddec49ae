//! Inputs that other writers have encoded wrongly, and the choices that make embeddings small.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Field, Int32Type, IntervalDayTime};
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::file::reader::{FileReader, SerializedFileReader};
use rand::RngExt;

use crate::audit::audit;
use crate::generate::{Generator, lists};
use crate::support::*;

/// Writes the batch with each engine, and checks rows and statistics.
pub async fn round_trip(batch: &RecordBatch, options: &str) -> Vec<Session> {
    let mut sessions = Vec::new();
    for engine in ENGINES {
        let (session, batches) = (Session::new(engine), std::slice::from_ref(batch));
        session
            .query("SET datafusion.execution.target_partitions = 1")
            .await;
        assert_eq!(
            session.table(batches).copy(options).await.count,
            batch.num_rows() as u64
        );
        session.assert_holds(batches);
        session.files().iter().for_each(|file| audit(file, 64));
        sessions.push(session);
    }
    sessions
}

fn int_lists(rows: Vec<Option<Vec<Option<i32>>>>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
}

fn stored_size(session: &Session) -> u64 {
    session
        .files()
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

fn uses(session: &Session, leaf: usize, encoding: Encoding) -> bool {
    session.footers()[0]
        .row_group(0)
        .column(leaf)
        .encodings()
        .any(|used| used == encoding)
}

#[tokio::test]
async fn sliced_arrays() {
    let numbers = || (0..12).map(|n| Some(n).filter(|n| *n != 1));
    let batch = keyed(
        2,
        [
            Arc::new(Int32Array::from_iter(numbers())) as ArrayRef,
            Arc::new(StringArray::from_iter(
                numbers().map(|n| n.map(|n| n.to_string())),
            )),
            int_lists(numbers().map(|n| n.map(|n| vec![Some(n), None])).collect()),
            Arc::new(BooleanArray::from_iter(
                numbers().map(|n| n.map(|n| n % 3 == 0)),
            )),
        ],
    );
    for start in [1, 2, 7, 9] {
        round_trip(&batch.slice(start, 12 - start), "").await;
    }
}

#[tokio::test]
async fn lists_across_row_groups() {
    let batch = keyed(
        1,
        [int_lists(
            (0..10)
                .map(|n| Some(vec![Some(n); n as usize + 1]))
                .collect(),
        )],
    );
    for session in round_trip(&batch, "'format.max_row_group_size' '3'").await {
        assert_eq!(
            session.footers()[0]
                .row_groups()
                .iter()
                .map(|group| group.num_rows())
                .collect::<Vec<_>>(),
            [3, 3, 3, 1]
        );
    }
}

#[tokio::test]
async fn items_under_a_null_list_are_in_neither_data_nor_statistics() {
    let items = Arc::new(Int32Array::from(vec![1, 2, 900, -900, 3]));
    let item = Arc::new(Field::new_list_field(DataType::Int32, true));
    let column = ListArray::new(
        item,
        OffsetBuffer::from_lengths([2, 2, 1]),
        items,
        Some(vec![true, false, true].into()),
    );
    for session in round_trip(&keyed(1, [Arc::new(column) as ArrayRef]), "").await {
        assert_eq!(
            crate::statistics::bounds(&session, 0, 0),
            Some((1i32.to_le_bytes().to_vec(), 3i32.to_le_bytes().to_vec()))
        );
    }
}

#[tokio::test]
async fn keys_with_nothing_to_encode() {
    let rows = [Some(vec![]), None, Some(vec![None])];
    for session in round_trip(
        &keyed(
            3,
            [int_lists(rows.iter().cycle().take(9).cloned().collect())],
        ),
        "",
    )
    .await
    {
        let next = keyed(1, [int_lists(vec![Some(vec![Some(4)])])]);
        session
            .table(std::slice::from_ref(&next))
            .copy("'gpu.write_mode' 'overwrite'")
            .await;
        session.assert_holds(&[next]);
    }
}

#[tokio::test]
async fn nulls_at_page_ends() {
    let strings =
        StringArray::from_iter((0..500 * 40).map(|n| (n % 7 != 6).then(|| format!("word {n}"))));
    for session in round_trip(
        &keyed(1, [lists(Arc::new(strings), [40; 500])]),
        "'format.data_pagesize_limit' '1024'",
    )
    .await
    {
        let footer = session.footers().remove(0);
        let nulls = footer.column_index().unwrap()[0][0].null_counts().unwrap();
        assert!(nulls.len() > 100);
        assert_eq!(nulls.iter().sum::<i64>(), 500 * 40 / 7);
    }
}

#[tokio::test]
async fn pages_of_nulls_alone() {
    let column = |is_null: fn(i32) -> bool| {
        Arc::new(Int32Array::from_iter(
            (0..300).map(|n| (!is_null(n)).then_some(n % 3)),
        )) as ArrayRef
    };
    let columns = vec![
        ("c0", column(|_| true)),
        ("c1", column(|n| (100..200).contains(&n))),
    ];
    let batch = crate::readers::table(Arc::new(Int32Array::from(vec![0; 300])), columns);
    for dictionary in [true, false] {
        let options = format!(
            "'format.data_page_row_count_limit' '100', 'format.write_batch_size' '100', \
             'format.dictionary_enabled::c0' '{dictionary}', 'format.dictionary_enabled::c1' '{dictionary}'"
        );
        for session in round_trip(&batch, &options).await {
            let footer = session.footers().remove(0);
            let nulls: Vec<_> = footer.column_index().unwrap()[0][1..]
                .iter()
                .map(|index| index.null_counts().unwrap().clone())
                .collect();
            assert_eq!(nulls, [[100, 100, 100], [0, 100, 0]]);
            assert_eq!(uses(&session, 2, Encoding::RLE_DICTIONARY), dictionary);
            crate::readers::assert_all_read(&session, "k", &[]).await;
        }
    }
}

#[tokio::test]
async fn a_huge_value_is_compressed() {
    let text = "a line that comes back again and again; ".repeat((20 << 20) / 40);
    for session in round_trip(
        &keyed(
            1,
            [Arc::new(StringArray::from(vec!["a", &text, "b"])) as ArrayRef],
        ),
        "",
    )
    .await
    {
        assert!(stored_size(&session) < 1 << 20);
    }
}

#[tokio::test]
async fn v2_pages_leave_their_levels_uncompressed() {
    for rows in 1..=40 {
        let column = int_lists(
            (0..rows)
                .map(|n| (n % 4 != 3).then(|| vec![Some(n), None, Some(7)]))
                .collect(),
        );
        for session in round_trip(
            &keyed(1, [column]),
            "'format.writer_version' '2.0', 'format.dictionary_enabled' 'false'",
        )
        .await
        {
            let file = SerializedFileReader::try_from(session.files()[0].as_path()).unwrap();
            let page = file
                .get_row_group(0)
                .unwrap()
                .get_column_page_reader(0)
                .unwrap()
                .next()
                .unwrap()
                .unwrap();
            let Page::DataPageV2 {
                buf,
                num_rows,
                def_levels_byte_len,
                rep_levels_byte_len,
                ..
            } = page
            else {
                panic!("{page:?}")
            };
            assert_eq!(num_rows, rows as u32);
            let levels = &buf[..(def_levels_byte_len + rep_levels_byte_len) as usize];
            assert!(
                std::fs::read(&session.files()[0])
                    .unwrap()
                    .windows(levels.len())
                    .any(|stored| stored == levels)
            );
        }
    }
}

#[tokio::test]
async fn thousands_of_tiny_keys_give_the_same_bytes_every_time() {
    let batch = keyed(2000, [ids(5000), Generator::new(1).embeddings(5000, 3)]);
    // Races show only on a card, where runs are also quick.
    let runs = if crate::emulator::emulator().is_some() {
        2
    } else {
        100
    };
    for engine in ENGINES {
        let mut first = None;
        for _ in 0..runs {
            let session = Session::new(engine);
            session
                .query("SET datafusion.execution.target_partitions = 1")
                .await;
            session.table(&in_batches(&batch, 700)).copy("").await;
            let bytes: Vec<_> = session
                .files()
                .iter()
                .map(|file| std::fs::read(file).unwrap())
                .collect();
            assert_eq!(bytes.len(), 2000);
            assert!(*first.get_or_insert_with(|| bytes.clone()) == bytes);
        }
    }
}

#[tokio::test]
async fn float_embeddings_get_no_dictionary_and_shrink_when_split() {
    let batch = keyed(2, [Generator::new(2).embeddings(600, 256)]);
    let (plain, split) = (
        round_trip(&batch, "").await,
        round_trip(&batch, "'gpu.float_encoding' 'byte_stream_split'").await,
    );
    for (plain, split) in plain.iter().zip(&split) {
        assert!(
            !uses(plain, 0, Encoding::RLE_DICTIONARY)
                && uses(split, 0, Encoding::BYTE_STREAM_SPLIT)
        );
        assert!(stored_size(split) < stored_size(plain) && stored_size(plain) < 600 * 256 * 4);
    }
    for session in round_trip(&batch, "'format.dictionary_enabled::c0' 'true'").await {
        assert!(
            uses(&session, 0, Encoding::RLE_DICTIONARY),
            "an option for a list applies to its leaf"
        );
    }
}

#[tokio::test]
async fn eight_bit_embeddings_take_under_a_byte_a_value() {
    let mut random = Generator::new(3);
    let bytes = Int16Array::from_iter_values(
        (0..200 * 512).map(|_| random.0.random_range(0..64) + random.0.random_range(0..64)),
    );
    for (data_type, shift) in [(DataType::Int8, -64), (DataType::UInt8, 100)] {
        let values = cast(
            &bytes.unary::<_, datafusion::arrow::datatypes::Int16Type>(|byte| byte + shift),
            &data_type,
        )
        .unwrap();
        for session in round_trip(&keyed(2, [lists(values, [512; 200])]), "").await {
            assert!(
                uses(&session, 0, Encoding::RLE_DICTIONARY) && stored_size(&session) < 200 * 512
            );
        }
    }
}

#[tokio::test]
async fn repeated_rows_of_an_embedding_are_found() {
    let distinct = Generator::new(4).embeddings(100, 1024);
    let column = take(
        &distinct,
        &UInt32Array::from_iter_values((0..400).map(|row| row / 4)),
        None,
    )
    .unwrap();
    for session in round_trip(&keyed(1, [column]), "'format.dictionary_enabled' 'false'").await {
        assert!(
            stored_size(&session) < 130 * 4096,
            "{}",
            stored_size(&session)
        );
    }
}

#[tokio::test]
async fn other_layouts_of_the_same_values() {
    let plain = int_lists(vec![Some(vec![Some(1), None]), None, Some(vec![])]);
    let view = cast(
        &plain,
        &DataType::ListView(Field::new_list_field(DataType::Int32, true).into()),
    )
    .unwrap();
    let runs = RunArray::<Int32Type>::try_new(
        &Int32Array::from(vec![2, 3]),
        &StringArray::from(vec![Some("a"), None]),
    )
    .unwrap();
    let null_entry = DictionaryArray::new(
        Int8Array::from(vec![Some(0), Some(1), None]),
        Arc::new(StringViewArray::from(vec![None, Some("b")])),
    );
    for engine in ENGINES {
        let session = Session::new(engine);
        session
            .table(&[keyed(
                1,
                [
                    view.clone(),
                    Arc::new(runs.clone()),
                    Arc::new(null_entry.clone()),
                ],
            )])
            .copy("'format.skip_arrow_metadata' 'true'")
            .await;
        let strings =
            |values: [Option<&str>; 3]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
        session.assert_holds(&[keyed(
            1,
            [
                plain.clone(),
                strings([Some("a"), Some("a"), None]),
                strings([None, Some("b"), None]),
            ],
        )]);
    }
}

#[tokio::test]
async fn a_column_that_no_kernel_reads_joins_the_same_files() {
    let intervals =
        IntervalDayTimeArray::from_iter_values((0..900).map(|n| IntervalDayTime::new(n, -n)));
    let batch = keyed(
        4,
        [
            ids(900),
            Arc::new(intervals),
            Generator::new(5).embeddings(900, 8),
        ],
    );
    let session = Session::new("auto");
    session.query("SET gpu.min_input_size = 0").await;
    let written = session.table(std::slice::from_ref(&batch)).copy("").await;
    assert_eq!(
        (written.metric("gpu_pages"), written.metric("cpu_pages")),
        (8, 4)
    );
    session.assert_holds(&[batch]);

    let plan = session
        .query(&format!("EXPLAIN {}", copy_sql("t", "")))
        .await;
    assert!(
        plan.contains("engine=gpu") && plan.contains("cpu_columns=[c1 (no kernel reads Interval"),
        "{plan}"
    );
    assert!(
        session
            .error(&copy_sql("t", "'gpu.engine' 'gpu'"))
            .await
            .contains("column 'c1': no kernel reads")
    );
}

#[tokio::test]
async fn content_defined_chunking_moves_the_write_to_the_cpu() {
    let options = "'format.content_defined_chunking.enabled' 'true', \
                   'format.content_defined_chunking.min_chunk_size' '1024', 'format.content_defined_chunking.max_chunk_size' '4096'";
    let session = Session::new("auto");
    session.query("SET gpu.min_input_size = 0").await;
    let batch = keyed(1, [ids(8000)]);
    let written = session
        .table(std::slice::from_ref(&batch))
        .copy(options)
        .await;
    assert!(written.metric("cpu_pages") >= 8000 * 8 / 4096 && written.metric("gpu_pages") == 0);
    session.assert_holds(&[batch]);
}

#[tokio::test]
async fn a_sorted_column_gets_a_dictionary_only_for_long_runs() {
    const ROWS: i64 = 150_000;
    for (repeats, has_dictionary) in [(4, false), (400, true)] {
        let shuffled = (0..ROWS).map(|row| row * 7919 % ROWS / repeats);
        let column: ArrayRef = Arc::new(Int64Array::from_iter_values(shuffled));
        let batches = [keyed(1, [column])];
        for engine in ENGINES {
            let session = Session::new(engine);
            let sorted = copy_sql("(SELECT * FROM t ORDER BY c0)", "");
            session.table(&batches).write(&sorted).await;
            assert_eq!(uses(&session, 0, Encoding::RLE_DICTIONARY), has_dictionary);
            // Indices would take nearly two bytes a row.
            assert!(stored_size(&session) < ROWS as u64, "{engine}");
        }
    }
}
