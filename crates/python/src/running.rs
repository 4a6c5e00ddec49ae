//! Runs the library's futures for a Python thread: without the GIL, and until Ctrl-C.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_gpu_sink::{CloudStores, GpuSinkExt, Progress, ProgressListener};
use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tokio::runtime::Runtime;

use crate::errors::to_python;

const TICK: Duration = Duration::from_millis(50);

pub fn runtime() -> PyResult<&'static Runtime> {
    static RUNTIME: OnceLock<(u32, Runtime)> = OnceLock::new();
    let start = || {
        (
            std::process::id(),
            Runtime::new().expect("the process can start threads"),
        )
    };
    match RUNTIME.get_or_init(start) {
        (process, runtime) if *process == std::process::id() => Ok(runtime),
        _ => Err(PyRuntimeError::new_err(
            "datafusion_gpu_sink was used before this process was forked, and its threads are gone; \
             start processes with the 'spawn' or 'forkserver' method",
        )),
    }
}

/// What the Python half says about the surroundings of some work.
#[derive(FromPyObject)]
pub struct Surroundings {
    storage_options: Vec<(String, String)>,
    host_memory_limit: Option<String>,
    progress: Option<Py<PyAny>>,
}

/// A session, and who hears of its writes.
pub struct Host {
    pub ctx: SessionContext,
    latest: Arc<Mutex<Option<Progress>>>,
    callback: Option<Py<PyAny>>,
}

impl Host {
    pub fn new(surroundings: Surroundings, config: SessionConfig) -> PyResult<Self> {
        let stores = Arc::new(CloudStores::new(surroundings.storage_options));
        let mut environment = RuntimeEnvBuilder::new().with_object_store_registry(stores);
        if let Some(text) = surroundings.host_memory_limit {
            let limit = parse_size::Config::new()
                .with_binary()
                .parse_size(text.trim());
            let refusal = |_| {
                PyValueError::new_err(format!(
                    "host_memory_limit cannot be '{text}': it takes a size such as '8 GiB'"
                ))
            };
            environment = environment.with_memory_limit(limit.map_err(refusal)? as usize, 1.0);
        }
        let latest = Arc::new(Mutex::new(None));
        let heard = Arc::clone(&latest);
        let listener =
            ProgressListener::new(move |progress| *heard.lock() = Some(progress.clone()));
        let state = SessionStateBuilder::new()
            .with_config(config.with_extension(Arc::new(listener)))
            .with_runtime_env(environment.build_arc().map_err(to_python)?)
            .with_default_features()
            .with_gpu_sink();
        Ok(Self {
            ctx: state.build().into(),
            latest,
            callback: surroundings.progress,
        })
    }

    /// A signal's exception, or the progress callback's, drops the work, which cleans up after it.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = Result<T>> + Send,
    ) -> PyResult<T> {
        let runtime = runtime()?;
        let watched = async {
            let mut work = pin!(work);
            loop {
                match tokio::time::timeout(TICK, &mut work).await {
                    Ok(outcome) => return outcome.map_err(to_python),
                    Err(_) => {
                        Python::attach(|py| py.check_signals().and_then(|()| self.report(py)))?
                    }
                }
            }
        };
        let outcome = py.detach(|| runtime.block_on(watched));
        // The work's result stands, whatever becomes of its last report.
        self.report(py)
            .unwrap_or_else(|error| error.write_unraisable(py, None));
        outcome
    }

    fn report(&self, py: Python<'_>) -> PyResult<()> {
        let latest = self.latest.lock().take();
        if let Some((progress, callback)) = latest.zip(self.callback.as_ref()) {
            let Progress {
                rows,
                bytes,
                files,
                elapsed,
                done,
                ..
            } = progress;
            callback.call1(py, (rows, bytes, files, elapsed.as_secs_f64(), done))?;
        }
        Ok(())
    }
}
