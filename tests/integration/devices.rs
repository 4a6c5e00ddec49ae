//! Missing, old, full and failing GPUs. Each test has a process of its own, and an input that
//! cannot be read twice.

use std::ffi::CString;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::SessionConfig;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};

use crate::emulator::{EMULATE, emulator};
use crate::generate::Generator;
use crate::scan_support::{self, save};
use crate::support::*;

struct OneShot(
    SchemaRef,
    Mutex<Option<BoxStream<'static, datafusion::common::Result<RecordBatch>>>>,
);

impl std::fmt::Debug for OneShot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OneShot")
    }
}

impl PartitionStream for OneShot {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(
            self.0.clone(),
            self.1
                .lock()
                .unwrap()
                .take()
                .expect("the input is read once"),
        ))
    }
}

impl Session {
    /// Makes `t` a stream that can be read once.
    pub fn stream(
        &self,
        schema: SchemaRef,
        batches: impl Stream<Item = datafusion::common::Result<RecordBatch>> + Send + 'static,
    ) -> &Self {
        let partition = Arc::new(OneShot(schema.clone(), Mutex::new(Some(batches.boxed()))));
        self.ctx.deregister_table("t").unwrap();
        self.ctx
            .register_table(
                "t",
                Arc::new(StreamingTable::try_new(schema, vec![partition]).unwrap()),
            )
            .unwrap();
        self
    }

    pub fn stream_of(&self, batches: &[RecordBatch]) -> &Self {
        self.stream(batches[0].schema(), stream::iter(batches.to_vec()).map(Ok))
    }
}

pub fn is_own_emulator() -> bool {
    is_own_process(&[(EMULATE, "1")])
}

pub fn set(name: &str, value: i64) {
    // SAFETY: this is the function's signature in driver.cpp.
    unsafe {
        emulator()
            .unwrap()
            .get::<extern "C" fn(*const std::ffi::c_char, i64)>(b"emulator_set")
            .unwrap()(CString::new(name).unwrap().as_ptr(), value)
    }
}

pub fn get(name: &str) -> i64 {
    // SAFETY: this is the function's signature in driver.cpp.
    unsafe {
        emulator()
            .unwrap()
            .get::<extern "C" fn(*const std::ffi::c_char) -> i64>(b"emulator_get")
            .unwrap()(CString::new(name).unwrap().as_ptr())
    }
}

struct Warnings(Mutex<Vec<String>>);

static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn input() -> Vec<RecordBatch> {
    in_batches(
        &keyed(5, [ids(3000), Generator::new(11).embeddings(3000, 64)]),
        1000,
    )
}

/// `auto` writes with the CPU and says `cause` once, and `gpu` fails with it.
async fn assert_falls_back(cause: &str) {
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let session = Session::without_emulator("auto", SessionConfig::new(), RuntimeEnvBuilder::new());
    let error = session
        .stream_of(&input())
        .error(&copy_sql("t", "'gpu.engine' 'gpu'"))
        .await;
    assert!(error.contains(cause), "{error}");
    assert_eq!(session.entries(), [""; 0]);

    for _ in 0..2 {
        let written = session
            .stream_of(&input())
            .copy("'gpu.min_input_size' '1', 'gpu.write_mode' 'overwrite'")
            .await;
        assert!(written.metric("cpu_pages") > 0 && written.metric("gpu_pages") == 0);
        session.assert_holds(&input());
    }
    let warnings = WARNINGS.0.lock().unwrap();
    std::assert_matches!(&warnings[..], [warning] if warning.contains(cause) && warning.contains("CPU"));
}

#[tokio::test]
async fn no_driver_or_no_visible_device() {
    if is_own_process(&[("CUDA_VISIBLE_DEVICES", "")]) {
        let cause = datafusion_gpu_sink::find_devices().unwrap_err().to_string();
        assert!(
            cause.contains("no NVIDIA driver") || cause.contains("no GPU with ordinal 0"),
            "{cause}"
        );
        assert_falls_back(&cause).await;
    }
}

#[tokio::test]
async fn too_old_a_driver() {
    if is_own_emulator() {
        set("driver_version", 11080);
        assert_falls_back("driver is too old: it supports CUDA 11.8").await;
    }
}

#[tokio::test]
async fn too_old_a_chip() {
    if is_own_emulator() {
        set("compute_major", 6);
        assert_falls_back("compute capability 7.5 is needed").await;
    }
}

#[tokio::test]
async fn no_free_device_memory() {
    if is_own_emulator() {
        set("memory", 1 << 20);
        assert_falls_back("not enough free device memory").await;
    }
}

#[tokio::test]
async fn a_device_lost_in_mid_write() {
    if is_own_emulator() {
        let session = Session::new("auto");
        let batches = in_batches(&keyed(5, [Generator::new(12).embeddings(6000, 1024)]), 200);
        let root = session.path("");
        // The device is lost once files of an earlier window are being staged.
        let losing = stream::iter(batches.clone())
            .enumerate()
            .then(move |(number, batch)| {
                let root = root.clone();
                async move {
                    while number == 25
                        && !walk(&root)
                            .iter()
                            .any(|path| path.to_string_lossy().contains("k=4/"))
                    {
                        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                    }
                    if number == 25 {
                        set("launches_left", 3);
                    }
                    Ok(batch)
                }
            });
        let options = "'gpu.min_input_size' '1', 'gpu.memory_limit' '32MB'";
        let error = session
            .stream(batches[0].schema(), losing)
            .error(&copy_sql("t", options))
            .await;
        assert!(error.contains("CUDA_ERROR_LAUNCH_FAILED"), "{error}");
        assert_eq!(session.entries(), [""; 0]);
        assert_falls_back("the GPU was lost earlier").await;
    }
}

#[tokio::test]
async fn decoded_pages_count_for_all_that_the_driver_gives_them() {
    if is_own_emulator() {
        let session = Session::new("gpu");
        let batch = keyed(3, [Generator::new(13).embeddings(600, 1024)]);
        save(&session.path("a.parquet"), &batch, Default::default());
        let create = "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$DIR/a.parquet'";
        session.query(create).await;
        let written = session.copy("'format.compression' 'uncompressed'").await;
        let counted = written.metric("peak_device_memory");
        assert!(counted > 0);
        assert_eq!(get("peak_allocated") as usize, counted);
    }
}

#[tokio::test]
async fn a_small_input_never_starts_the_driver() {
    if is_own_emulator() {
        let written = Session::new("auto").stream_of(&input()).copy("").await;
        assert!(written.metric("cpu_pages") > 0);

        let session = Session::new("auto");
        save(&session.path("a.parquet"), &input()[0], Default::default());
        let create = "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '$DIR/a.parquet'";
        session.query(create).await;
        assert!(session.copy("").await.metric("cpu_pages") > 0);
        assert_eq!(get("starts"), 0);
    }
}

#[test]
fn the_fatbin_is_of_the_present_sources() {
    let checked = std::process::Command::new("sha256sum")
        .args(["--check", "--quiet", "sources.sha256"])
        .current_dir("kernels")
        .output()
        .unwrap();
    assert!(
        checked.status.success(),
        "run kernels/build.sh: {}",
        String::from_utf8_lossy(&checked.stdout)
    );
    let is_source = |path: &&std::path::PathBuf| {
        path.extension()
            .is_some_and(|end| ["cu", "cuh", "h"].contains(&end.to_str().unwrap()))
    };
    assert_eq!(
        walk("kernels".as_ref()).iter().filter(is_source).count(),
        std::fs::read_to_string("kernels/sources.sha256")
            .unwrap()
            .lines()
            .count()
    );
}

/// Fails each allocation, or each launch, of a small write in turn. A lost device stays lost, so
/// every launch gets the next of the emulator's devices.
async fn sweep(countdown: &str, mode: &str) -> (usize, usize) {
    let session = Session::new("gpu");
    let (old, new) = (keyed(3, [ids(9)]), keyed(2, [ids(8)]));
    let (mut failures, mut successes) = (0, 0);
    for call in 0.. {
        static NEXT_DEVICE: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let _ = std::fs::remove_dir_all(session.path("out"));
        if mode != "error_if_exists" {
            Session::new("cpu")
                .table(std::slice::from_ref(&old))
                .write(&session.expand(&copy_sql("t", "")))
                .await;
        }
        let (before, device) = (
            session.entries(),
            NEXT_DEVICE.fetch_add(1, std::sync::atomic::Ordering::Relaxed),
        );
        set("failure", 0);
        set(countdown, call);
        let options = format!("'gpu.write_mode' '{mode}', 'gpu.devices' '{device}'");
        let outcome = session
            .stream_of(std::slice::from_ref(&new))
            .try_write(&copy_sql("t", &options))
            .await;
        let was_reached = get(countdown) < 0;
        set(countdown, -1);
        assert_eq!(get("allocated"), 0);
        if outcome.is_err() {
            assert!(
                was_reached && session.entries() == before,
                "{mode}, call {call}: {outcome:?}"
            );
            failures += 1;
            continue;
        }
        let kept = match mode {
            "append" => 9,
            "overwrite_partitions" => 3,
            _ => 0,
        };
        assert_eq!(
            session
                .rows()
                .values()
                .map(RecordBatch::num_rows)
                .sum::<usize>(),
            kept + 8,
            "{mode}, call {call}"
        );
        if !was_reached {
            break;
        }
        successes += 1;
    }
    (failures, successes)
}

#[tokio::test]
async fn every_failed_allocation_or_launch_leaves_the_old_dataset_or_the_new() {
    if is_own_process(&[(EMULATE, "1"), ("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        set("devices", 10_000);
        for mode in [
            "append",
            "overwrite",
            "overwrite_partitions",
            "error_if_exists",
        ] {
            let (failures, successes) = sweep("launches_left", mode).await;
            assert!(
                failures > 20 && successes == 0,
                "{failures} failures, {successes} successes"
            );
            // Most allocations are tried again.
            assert!(sweep("allocations_left", mode).await.1 > 20);
        }
    }
}

#[tokio::test]
async fn a_scan_survives_each_failed_allocation_and_cleans_up_after_each_failed_launch() {
    if !is_own_process(&[(EMULATE, "1"), ("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        return;
    }
    set("devices", 10_000);
    let input = tempfile::tempdir().unwrap();
    let batch = keyed(2, [Generator::new(0).embeddings(8, 3)]);
    save(&input.path().join("a.parquet"), &batch, Default::default());
    let (mut devices, mut on_host) = (0.., 0);
    for countdown in ["allocations_left", "launches_left"] {
        // The scan's calls are a write's first.
        for (call, device) in (0..25).zip(&mut devices) {
            let (session, copy) = (
                scan_support::session("gpu"),
                copy_sql("t", &format!("'gpu.devices' '{device}'")),
            );
            set("failure", 0);
            set(countdown, call);
            let outcome =
                scan_support::scan(&session, input.path(), &[scan_support::TABLE, &copy]).await;
            assert!(get(countdown) < 0);
            assert_eq!(
                (outcome.is_ok(), get("allocated")),
                (countdown == "allocations_left", 0),
                "{countdown} {call}"
            );
            match outcome {
                Ok(scanned) => {
                    on_host += scanned.host_row_groups;
                    session.assert_holds(std::slice::from_ref(&batch));
                }
                Err(_) => assert_eq!(session.entries(), [""; 0]),
            }
        }
    }
    assert!(on_host > 5);
}
