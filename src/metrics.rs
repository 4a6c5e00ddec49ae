//! What a write reports: to EXPLAIN ANALYZE when it ends, and to a listener while it runs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, MetricType, Time,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Times are summed over the threads of a stage, which overlaps the others.
#[derive(Debug)]
pub struct Metrics {
    set: ExecutionPlanMetricsSet,
    pub rows_read: Count,
    pub rows_written: Count,
    pub bytes_written: Count,
    pub files: Count,
    pub row_groups: Count,
    pub windows: Count,
    pub gpu_pages: Count,
    pub cpu_pages: Count,
    pub spilled_bytes: Count,
    pub peak_device_memory: Gauge,
    pub peak_host_memory: Gauge,
    pub keys_time: Time,
    pub stage_time: Time,
    pub order_time: Time,
    pub encode_time: Time,
    pub compress_time: Time,
    pub download_time: Time,
    pub assemble_time: Time,
    pub write_time: Time,
    pub commit_time: Time,
}

impl Metrics {
    pub fn new(set: &ExecutionPlanMetricsSet) -> Self {
        let metric = || MetricBuilder::new(set).with_type(MetricType::Summary);
        Self {
            set: set.clone(),
            rows_read: Count::new(),
            rows_written: metric().global_counter("rows_written"),
            bytes_written: metric().global_counter("bytes_written"),
            files: metric().global_counter("files"),
            row_groups: metric().global_counter("row_groups"),
            windows: metric().global_counter("windows"),
            gpu_pages: metric().global_counter("gpu_pages"),
            cpu_pages: metric().global_counter("cpu_pages"),
            spilled_bytes: metric().spilled_bytes(0),
            peak_device_memory: metric().global_gauge("peak_device_memory"),
            peak_host_memory: metric().global_gauge("peak_host_memory"),
            keys_time: metric().subset_time("keys_time", 0),
            stage_time: metric().subset_time("stage_time", 0),
            order_time: metric().subset_time("order_time", 0),
            encode_time: metric().subset_time("encode_time", 0),
            compress_time: metric().subset_time("compress_time", 0),
            download_time: metric().subset_time("download_time", 0),
            assemble_time: metric().subset_time("assemble_time", 0),
            write_time: metric().subset_time("write_time", 0),
            commit_time: metric().subset_time("commit_time", 0),
        }
    }

    /// A counter for one of several devices, by its place in `gpu.devices`.
    pub fn rows_of_worker(&self, worker: usize) -> Count {
        MetricBuilder::new(&self.set)
            .with_type(MetricType::Summary)
            .global_counter(format!("worker_{worker}_rows"))
    }
}

/// How far a write has come.
#[derive(Clone, Debug)]
pub struct Progress {
    /// Tells apart the writes of one process.
    pub write: u64,
    /// Rows taken from the input.
    pub rows: u64,
    /// Bytes handed to the store.
    pub bytes: u64,
    /// Files begun.
    pub files: u64,
    /// Since the write began.
    pub elapsed: Duration,
    /// Set in the last report, however the write ended.
    pub done: bool,
}

/// Hears of every write in a session about ten times a second, and when it ends.
///
/// ```
/// use std::sync::Arc;
/// use datafusion::prelude::SessionConfig;
/// use datafusion_gpu_sink::ProgressListener;
///
/// let listener = ProgressListener::new(|progress| eprintln!("{} rows", progress.rows));
/// let config = SessionConfig::new().with_extension(Arc::new(listener));
/// ```
pub struct ProgressListener(Box<dyn Fn(&Progress) + Send + Sync>);

impl ProgressListener {
    /// `listen` is called on the runtime's threads, so it should return quickly.
    pub fn new(listen: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self(Box::new(listen))
    }
}

impl fmt::Debug for ProgressListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProgressListener")
    }
}

/// Tells the session's listener how the write goes, and that it is over when dropped.
pub struct Reporter {
    report: Arc<dyn Fn(bool) + Send + Sync>,
    _ticker: SpawnedTask<()>,
}

impl Reporter {
    pub fn start(listener: Arc<ProgressListener>, metrics: &Arc<Metrics>) -> Self {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let (write, began, metrics, is_done) = (
            WRITES.fetch_add(1, Relaxed),
            Instant::now(),
            Arc::clone(metrics),
            parking_lot::Mutex::new(false),
        );
        let report = Arc::new(move |done: bool| {
            let mut is_done = is_done.lock();
            if !*is_done {
                *is_done = done;
                let [rows, bytes, files] =
                    [&metrics.rows_read, &metrics.bytes_written, &metrics.files]
                        .map(|count| count.value() as u64);
                listener.0(&Progress {
                    write,
                    rows,
                    bytes,
                    files,
                    elapsed: began.elapsed(),
                    done,
                });
            }
        });
        let tick = Arc::clone(&report);
        let _ticker = SpawnedTask::spawn(async move {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                tick(false);
            }
        });
        Self { report, _ticker }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        (self.report)(true);
    }
}
