//! How many files and row groups a write makes, and how large.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::datatypes::DataType;
use datafusion_gpu_sink::{DatasetOptions, DatasetWriter};
use parquet::basic::Encoding;

use crate::audit::audit;
use crate::generate::{Generator, lists};
use crate::support::*;

const MIB: i64 = 1 << 20;

impl Session {
    /// A writer to `out`, partitioned by `k`.
    pub async fn writer(&self, like: &RecordBatch, settings: &[(&str, &str)]) -> DatasetWriter {
        let mut options = DatasetOptions::of_session(&self.ctx);
        options.partition_by = vec!["k".into()];
        settings
            .iter()
            .for_each(|(name, value)| options.gpu.set(name, value).unwrap());
        DatasetWriter::create(&self.ctx, &self.expand("$DIR/out/"), like.schema(), options)
            .await
            .unwrap()
    }

    fn group_sizes(&self) -> Vec<Vec<i64>> {
        self.footers()
            .iter()
            .map(|footer| {
                footer
                    .row_groups()
                    .iter()
                    .map(|group| group.compressed_size())
                    .collect()
            })
            .collect()
    }
}

/// Small windows, of a few hundred kilobytes a key.
fn tight(engine: &'static str) -> Session {
    Session::with_memory_limit(engine, 8 << 20)
}

#[tokio::test]
async fn more_keys_than_open_files() {
    let batches = in_batches(&keyed(50, [Generator::new(20).embeddings(5000, 512)]), 500);
    for engine in ENGINES {
        let session = tight(engine);
        let written = session
            .stream_of(&batches)
            .copy("'gpu.max_open_files' '2', 'gpu.memory_limit' '16MB'")
            .await;
        assert!(written.metric("windows") > 1);
        assert_eq!(session.files().len(), 50);
        session.assert_holds(&batches);
    }
}

#[tokio::test]
async fn many_appends_give_one_file_a_key() {
    let batch = keyed(20, [Generator::new(21).embeddings(1000, 1024)]);
    for engine in ENGINES {
        let session = Session::new(engine);
        let mut writer = session.writer(&batch, &[("max_file_size", "2 MiB")]).await;
        for part in in_batches(&batch.slice(0, 900), 180) {
            writer.write(part).await.unwrap();
        }
        writer
            .write_stream(futures::stream::iter(
                in_batches(&batch.slice(900, 100), 3).into_iter().map(Ok),
            ))
            .await
            .unwrap();
        assert!(session.files().is_empty());
        let metrics = writer.metrics();
        let files = writer.finish().await.unwrap();

        session.assert_engine_ran(&metrics, 1000);
        session.assert_holds(std::slice::from_ref(&batch));
        assert_eq!(files.len(), 20);
        for (file, path) in files.iter().zip(session.files()) {
            assert_eq!(
                (&file.path[..], file.rows, file.bytes),
                (path.to_str().unwrap(), 50, path.metadata().unwrap().len())
            );
            assert!(file.path.contains(&format!("/k={}/", file.key[0])));
        }
    }
}

#[tokio::test]
async fn a_writer_that_is_dropped_aborted_or_broken_leaves_nothing() {
    let batch = keyed(3, [Generator::new(22).embeddings(2500, 1024)]);
    for engine in ENGINES {
        for ending in ["drop", "abort", "finish after an error"] {
            let session = tight(engine);
            let mut writer = session.writer(&batch, &[("memory_limit", "16MB")]).await;
            writer.write(batch.clone()).await.unwrap();
            assert!(metric(&writer.metrics(), "windows") > 0);
            match ending {
                "drop" => drop(writer),
                "abort" => writer.abort().await.unwrap(),
                _ => {
                    let error = writer
                        .write(keyed(3, [ids(5)]))
                        .await
                        .unwrap_err()
                        .to_string();
                    assert!(error.contains("where this batch has 'c0' Int64"), "{error}");
                    assert!(
                        writer
                            .finish()
                            .await
                            .unwrap_err()
                            .to_string()
                            .contains("publishes nothing")
                    );
                }
            }
            assert_eq!(session.entries(), [""; 0], "{ending}");
            assert_eq!(session.ctx.runtime_env().memory_pool.reserved(), 0);
        }
    }
}

#[tokio::test]
async fn files_are_nearly_full_and_never_too_large() {
    let (mut random, rows) = (Generator::new(23), 4000);
    let labels = StringArray::from_iter_values((0..rows).map(|row| format!("label {}", row % 7)));
    let embeddings = random.embeddings(rows, 128);
    let tables = [
        keyed(2, [embeddings.clone()]),
        keyed(2, [Arc::new(labels), embeddings, ids(rows)]),
        keyed(1, [ids(150_000)]),
    ];
    for engine in ENGINES {
        for (batch, limit) in tables
            .iter()
            .flat_map(|batch| [(batch, 40_000), (batch, 300_000)])
        {
            let (session, batches) = (tight(engine), in_batches(batch, 3000));
            session
                .stream_of(&batches)
                .copy(&format!(
                    "'gpu.max_file_size' '{limit}', 'format.compression' 'snappy'"
                ))
                .await;
            session.assert_holds(&batches);
            let files = session.files();
            assert!(files.len() > session.rows().len());
            for (index, file) in files.iter().enumerate() {
                let (size, is_last) = (
                    file.metadata().unwrap().len(),
                    files
                        .get(index + 1)
                        .is_none_or(|next| next.parent() != file.parent()),
                );
                assert!(
                    size <= limit && (is_last || size >= limit * 4 / 5),
                    "{engine}: {size} of {limit}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_row_over_the_size_limit_has_a_file_to_itself() {
    let items = Generator::new(24)
        .embeddings(1, 5020)
        .as_list::<i32>()
        .values()
        .clone();
    let batch = keyed(1, [lists(items, [10, 5000, 10])]);
    for engine in ENGINES {
        let session = Session::new(engine);
        session
            .table(std::slice::from_ref(&batch))
            .copy("'gpu.max_file_size' '8k'")
            .await;
        assert_eq!(
            session
                .footers()
                .iter()
                .map(|footer| footer.file_metadata().num_rows())
                .collect::<Vec<_>>(),
            [1, 1, 1]
        );
        session
            .write("COPY t TO '$DIR/one.parquet' OPTIONS ('gpu.max_file_size' '8k')")
            .await;
        assert_eq!(
            read(&session.path("one.parquet")).columns(),
            batch.columns()
        );
    }
}

#[tokio::test]
async fn small_windows_still_give_large_row_groups() {
    let (mut random, rows) = (Generator::new(25), 14_000);
    let labels = StringArray::from_iter(
        (0..rows).map(|row| (row % 9 != 0).then(|| format!("label {}", row % 50))),
    );
    let with_nan = Float32Array::from_iter_values((0..rows).map(|row| {
        if row == 9000 {
            f32::NAN
        } else {
            (row % 3) as f32
        }
    }));
    let bytes = lists(random.values(&DataType::Int8, rows * 64), vec![64; rows]);
    let batch = keyed(
        8,
        [
            bytes,
            Arc::new(labels),
            random.embeddings(rows, 384),
            Arc::new(with_nan),
            ids(rows),
        ],
    );
    for engine in ENGINES {
        let (session, batches) = (tight(engine), in_batches(&batch, 1000));
        let written = session
            .stream_of(&batches)
            .copy("'gpu.memory_limit' '16MB', 'format.bloom_filter_enabled::c4' 'true'")
            .await;
        assert!(
            written.metric("windows") >= 3 && written.metric("spilled_bytes") > 0,
            "{}",
            written.metrics
        );
        session.assert_holds(&batches);
        session.files().iter().for_each(|file| audit(file, 64));
        for sizes in session.group_sizes() {
            assert!(
                sizes.len() > 1 && sizes[..sizes.len() - 1].iter().all(|size| *size >= MIB),
                "{engine}: {sizes:?}"
            );
        }
        assert!(
            session.footers()[0]
                .row_group(0)
                .column(1)
                .encodings()
                .any(|used| used == Encoding::RLE_DICTIONARY)
        );
    }
}

#[tokio::test]
async fn chunks_that_shrink_when_joined_still_give_large_row_groups() {
    // Each window's chunk has a dictionary of the same long words, and one would do for all.
    let words = Generator::new(27).values(&DataType::FixedSizeBinary(80), 600);
    let words = datafusion::arrow::compute::cast(&words, &DataType::Binary).unwrap();
    let picks = UInt32Array::from_iter_values(
        (0..600_000u32).map(|row| row.wrapping_mul(2_654_435_761) % 600),
    );
    let batch = keyed(
        1,
        [datafusion::arrow::compute::take(&words, &picks, None).unwrap()],
    );
    let (session, batches) = (
        tight("cpu"),
        [in_batches(&batch, 8000), in_batches(&batch, 8000)].concat(),
    );
    session
        .stream_of(&batches)
        .copy("'format.compression' 'uncompressed', 'format.max_row_group_size' '5000000'")
        .await;
    let sizes = session.group_sizes().remove(0);
    assert!(sizes.len() == 2 && sizes[0] >= MIB, "{sizes:?}");
    session.assert_holds(&batches);
}

#[tokio::test]
async fn row_groups_grow_with_a_long_write_up_to_their_cap() {
    let batch = keyed(1, [ids(250), Generator::new(26).embeddings(250, 1024)]);
    let options = "'format.compression' 'uncompressed', 'format.statistics_enabled' 'none', 'format.dictionary_enabled' 'false', \
                   'format.max_row_group_bytes' '3500000', 'gpu.memory_limit' '16MB'";
    let session = Session::new("gpu");
    session.stream_of(&vec![batch; 70]).copy(options).await;
    let (sizes, mut written) = (session.group_sizes().remove(0), 0);
    for size in &sizes[..sizes.len() - 1] {
        assert!(
            (written / 16).clamp(MIB, 3_000_000) <= *size && *size <= 3_500_000,
            "{sizes:?}"
        );
        written += size;
    }
    assert!(written > 50 * MIB);
}

#[tokio::test]
async fn return_files_lists_what_was_written() {
    for engine in ENGINES {
        let session = Session::new(engine);
        let copy = copy_sql(
            "(VALUES ('a', 1), (NULL, 2), ('a', 3))",
            "'gpu.return_files' 'true'",
        )
        .replace("(k)", "(column1)");
        let result = session.try_query(&copy).await.unwrap().remove(0);
        let files = session.files();
        let expected = RecordBatch::try_from_iter([
            (
                "path",
                Arc::new(StringArray::from_iter_values(
                    files.iter().map(|file| file.to_str().unwrap()),
                )) as ArrayRef,
            ),
            (
                "column1",
                Arc::new(StringArray::from(vec![None, Some("a")])),
            ),
            ("rows", Arc::new(UInt64Array::from(vec![1, 2]))),
            (
                "bytes",
                Arc::new(UInt64Array::from_iter_values(
                    files.iter().map(|file| file.metadata().unwrap().len()),
                )),
            ),
        ]);
        assert_eq!(result, expected.unwrap());
    }
}
