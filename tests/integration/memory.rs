//! Bounded memory, and the limits past which a write is refused.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Float32Type};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_gpu_sink::{DatasetOptions, DatasetWriter};
use futures::{StreamExt, stream};
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::devices::{get, is_own_emulator, set};
use crate::generate::{Generator, lists};
use crate::support::*;

const MIB: usize = 1 << 20;
/// For tests of memory alone, which the emulator then runs quickly.
const BARE: &str = "'format.compression' 'uncompressed', 'format.statistics_enabled' 'none', 'format.dictionary_enabled' 'false'";

#[tokio::test(flavor = "multi_thread")]
async fn four_times_the_budget_with_most_of_it_in_one_key() {
    let rows = 16_384;
    let keys = (0..rows as i32).map(|row| if row % 10 == 0 { 1 + row / 10 % 30 } else { 0 });
    let batches = in_batches(
        &with_keys(keys, [ids(rows), Generator::new(30).embeddings(rows, 1024)]),
        512,
    );
    for engine in ENGINES {
        let session = Session::with_memory_limit(engine, 32 * MIB);
        let written = session
            .stream_of(&batches)
            .copy(&format!("{BARE}, 'gpu.memory_limit' '16MB'"))
            .await;
        assert!(
            written.metric("peak_device_memory") <= 16 * MIB
                && written.metric("peak_host_memory") <= 32 * MIB,
            "{}",
            written.metrics
        );
        assert_eq!(session.ctx.runtime_env().memory_pool.reserved(), 0);
        assert_eq!(session.files().len(), 31);
        session.assert_holds(&batches);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn reused_buffers_never_mix_rows_up() {
    let strings = StringViewArray::from_iter_values(
        (0..4000).map(|row| format!("{row:08} ").repeat(1000 + row % 7)),
    );
    let batches = in_batches(&keyed(7, [Arc::new(strings) as ArrayRef]), 300);
    for engine in ENGINES {
        let session = Session::with_memory_limit(engine, 16 * MIB);
        assert!(
            session
                .stream_of(&batches)
                .copy(&format!("{BARE}, 'gpu.memory_limit' '16MB'"))
                .await
                .metric("windows")
                >= 3
        );
        session.assert_holds(&batches);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_store_makes_the_input_wait() {
    let batch = keyed(1, [Generator::new(31).embeddings(256, 1024)]);
    for engine in ENGINES {
        let session = Session::with_memory_limit(engine, 48 * MIB);
        let throttle = ThrottleConfig {
            wait_put_per_call: Duration::from_millis(200),
            ..Default::default()
        };
        session.ctx.register_object_store(
            ObjectStoreUrl::parse("slow://bucket").unwrap().as_ref(),
            Arc::new(ThrottledStore::new(InMemory::new(), throttle)),
        );
        let mut options = DatasetOptions::of_session(&session.ctx);
        options.parquet.global.compression = Some("uncompressed".into());
        options.parquet.global.statistics_enabled = Some("none".into());
        options.gpu.memory_limit = Some(16 * MIB);
        let mut writer =
            DatasetWriter::create(&session.ctx, "slow://bucket/out/", batch.schema(), options)
                .await
                .unwrap();
        let metrics = writer.metrics();
        for taken in 1..=100 {
            writer.write(batch.clone()).await.unwrap();
            assert!(
                taken * MIB <= metric(&metrics, "bytes_written") + 48 * MIB,
                "{engine}: {taken} MiB taken, {metrics}"
            );
        }
        assert_eq!(writer.finish().await.unwrap()[0].rows, 25_600);
        session.assert_engine_ran(&metrics, 25_600);
        assert!(
            metric(&metrics, "peak_host_memory") <= 48 * MIB,
            "{metrics}"
        );
    }
}

#[tokio::test]
async fn spill_passes_datafusions_cap_and_goes_where_it_is_told() {
    let batches = in_batches(
        &keyed(40, [ids(3000), Generator::new(32).embeddings(3000, 1024)]),
        250,
    );
    let limited = || RuntimeEnvBuilder::new().with_memory_limit(8 * MIB, 1.0);
    let session = Session::with(
        "cpu",
        SessionConfig::new(),
        limited().with_max_temp_directory_size(1000),
    );
    assert!(
        session
            .stream_of(&batches)
            .copy(BARE)
            .await
            .metric("spilled_bytes")
            > MIB
    );
    session.assert_holds(&batches);

    let no_disk = limited().with_disk_manager_builder(
        DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled),
    );
    let session = Session::with("cpu", SessionConfig::new(), no_disk);
    assert!(
        session
            .stream_of(&batches)
            .error(&copy_sql("t", BARE))
            .await
            .contains("gpu.spill_dir")
    );
    assert_eq!(session.entries(), [""; 0]);
    std::fs::create_dir(session.path("spill")).unwrap();
    session
        .stream_of(&batches)
        .copy(&format!("{BARE}, 'gpu.spill_dir' '$DIR/spill'"))
        .await;
    session.assert_holds(&batches);
    assert!(walk(&session.path("spill")).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn statements_at_once_share_the_cap_and_give_it_back() {
    if is_own_emulator() {
        let batches = in_batches(&keyed(5, [Generator::new(33).embeddings(6000, 1024)]), 250);
        let (sessions, options) = (
            [(); 3].map(|()| Session::new("gpu")),
            format!("{BARE}, 'gpu.memory_limit' '24MB'"),
        );
        futures::future::join_all(
            sessions
                .iter()
                .map(|session| session.stream_of(&batches).copy(&options)),
        )
        .await;
        sessions
            .iter()
            .for_each(|session| session.assert_holds(&batches));
        assert!(
            (1..=24 * MIB as i64).contains(&get("peak_allocated")),
            "{}",
            get("peak_allocated")
        );
        assert_eq!(get("allocated"), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_shrink_when_another_process_takes_the_memory() {
    if is_own_emulator() {
        let (session, batches) = (
            Session::new("gpu"),
            in_batches(
                &keyed(5, [Generator::new(34).embeddings(20_000, 1024)]),
                250,
            ),
        );
        set("memory", 1 << 30);
        let squeezed = stream::iter(batches.clone())
            .enumerate()
            .map(|(number, batch)| {
                if number == 8 {
                    set("memory", 48 << 20);
                }
                Ok(batch)
            });
        assert!(
            session
                .stream(batches[0].schema(), squeezed)
                .copy(BARE)
                .await
                .metric("windows")
                > 1
        );
        session.assert_holds(&batches);
    }
}

#[tokio::test]
async fn input_past_a_limit_is_refused() {
    assert!(
        Session::with_memory_limit("cpu", MIB)
            .error("COPY (SELECT 1) TO '$DIR/out/' STORED AS PARQUET")
            .await
            .contains("8 MiB or more")
    );

    let session = Session::new("cpu");
    let deep = (0..65).fold(ids(1), |items, _| lists(items, [1]));
    assert!(
        session
            .table(&[keyed(1, [deep])])
            .error(&copy_sql("t", ""))
            .await
            .contains("nested more than 64 deep")
    );
    // The pages of these zeros are never touched.
    let huge = BinaryArray::new(
        OffsetBuffer::from_lengths([600 * MIB]),
        vec![0u8; 600 * MIB].into(),
        None,
    );
    assert!(
        session
            .table(&[keyed(1, [Arc::new(huge) as ArrayRef])])
            .error(&copy_sql("t", ""))
            .await
            .contains("the limit is 512 MiB")
    );

    let wide = keyed(1, [Generator::new(35).embeddings(1, 5 * MIB)]);
    let error = session
        .table(&[wide])
        .error(&copy_sql(
            "t",
            "'gpu.engine' 'gpu', 'gpu.memory_limit' '16MB'",
        ))
        .await;
    assert!(error.contains("raise gpu.memory_limit"), "{error}");
    assert_eq!(session.entries(), [""; 0]);
}

/// Writes `times` copies of a batch of one key, and checks that each comes back.
async fn assert_repeats_come_back(engine: &'static str, column: ArrayRef, times: usize) {
    let (session, batch) = (Session::new(engine), keyed(1, [column.clone()]));
    let written = session
        .stream_of(&vec![batch; times])
        .copy("'gpu.max_file_size' '100g'")
        .await;
    let [file] = &session.files()[..] else {
        panic!("{:?}", session.files())
    };
    let reader =
        ParquetRecordBatchReaderBuilder::try_new(std::fs::File::open(file).unwrap()).unwrap();
    assert!(
        reader
            .metadata()
            .row_groups()
            .iter()
            .all(|group| group.compressed_size() <= 128 << 20)
    );
    let read = reader
        .with_batch_size(column.len())
        .build()
        .unwrap()
        .inspect(|batch| assert!(batch.as_ref().unwrap().column(0) == &column));
    assert_eq!(
        (read.count(), written.count as usize),
        (times, times * column.len())
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "large: run it in a release build, and with a card for the GPU engine"]
async fn sizes_past_32_bits() {
    let mut random = Generator::new(36);
    let vectors = random.embeddings(1000, 1024);
    let bytes = lists(random.values(&DataType::Int8, 1000 * 1024), [1024; 1000]);
    let floats = vectors
        .as_list::<i32>()
        .values()
        .as_primitive::<Float32Type>()
        .values()
        .inner()
        .clone();
    let blobs: ArrayRef = Arc::new(BinaryArray::from_iter_values(
        (0..10).map(|n| &floats[n * 1000..][..MIB]),
    ));
    let has_card = crate::emulator::emulator().is_none();
    let engines = ENGINES
        .into_iter()
        .filter(|engine| has_card || *engine == "cpu");
    let cases = engines.flat_map(|engine| {
        [(&vectors, 1000), (&bytes, 2200), (&blobs, 250)]
            .map(|(column, times)| (engine, column.clone(), times))
    });
    let tasks: Vec<_> = cases
        .map(|(engine, column, times)| {
            tokio::spawn(assert_repeats_come_back(engine, column, times))
        })
        .collect();
    futures::future::try_join_all(tasks).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "large: run it in a release build"]
async fn a_sort_far_beyond_memory_is_refused() {
    let session = Session::with_memory_limit("cpu", 8 * MIB);
    let blobs = BinaryArray::from_iter_values(vec![vec![7u8; 64 << 10]; 16]);
    let batch = keyed(1, [ids(16), Arc::new(blobs) as ArrayRef]);
    let sorted = copy_sql("(SELECT * FROM t ORDER BY c0)", "");
    let error = session.stream_of(&vec![batch; 2000]).error(&sorted).await;
    assert!(error.contains("at most 400 times"), "{error}");
    assert_eq!(session.entries(), [""; 0]);
}
