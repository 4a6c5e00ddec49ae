//! `DatasetWriter`, begun by the first rows, which bring the schema.

use datafusion::arrow::compute::SortOptions;
use datafusion::common::{Result, ScalarValue};
use datafusion::prelude::SessionConfig;
use datafusion_gpu_sink::{DatasetOptions, DatasetWriter, WrittenFile};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::to_python;
use crate::running::{Host, Surroundings, runtime};
use crate::source::{Rows, Source, batches};

enum State {
    Waiting(Box<DatasetOptions>),
    Writing(Box<DatasetWriter>),
    Closed,
}

#[pyclass]
pub struct Writer {
    host: Host,
    location: String,
    follows_frame: bool,
    // Only to make the class `Sync`: Python's borrow check lets one caller in at a time.
    state: parking_lot::Mutex<State>,
}

type File<'py> = (String, Vec<Bound<'py, PyAny>>, u64, u64);

#[pymethods]
impl Writer {
    /// `order_by` says of each column whether it descends.
    #[new]
    fn new(
        location: String,
        partition_by: Vec<String>,
        order_by: Vec<(String, bool)>,
        settings: Vec<(String, String)>,
        surroundings: Surroundings,
    ) -> PyResult<Self> {
        let mut options = DatasetOptions::default();
        options.partition_by = partition_by;
        // As in SQL, NULL is greater than any value.
        let order = |(name, descending)| (name, SortOptions::new(descending, descending));
        options.order_by = order_by.into_iter().map(order).collect();
        for (name, value) in &settings {
            options.set(name, value).map_err(to_python)?;
        }
        Ok(Self {
            host: Host::new(surroundings, SessionConfig::new())?,
            location,
            follows_frame: !settings.iter().any(|(name, _)| name.ends_with("devices")),
            state: State::Waiting(Box::new(options)).into(),
        })
    }

    /// An error leaves nothing of the write, and closes the writer.
    fn write(&mut self, py: Python<'_>, source: &Source) -> PyResult<()> {
        let (state, rows) = (self.take_state()?, source.take()?);
        let writer = self.host.run(py, async {
            let mut writer = self.begin(state, &rows, true).await?;
            match rows {
                Rows::Stream(reader) => writer.write_stream(batches(reader)).await?,
                Rows::Frame(frame) => writer.write_frame(frame).await?,
            }
            Ok(writer)
        })?;
        *self.state.get_mut() = State::Writing(writer);
        Ok(())
    }

    /// Appends `last`, if there is any, and commits.
    fn finish<'py>(&mut self, py: Python<'py>, last: Option<&Source>) -> PyResult<Vec<File<'py>>> {
        let (state, last) = (self.take_state()?, last.map(Source::take).transpose()?);
        let files = self.host.run(py, async {
            let Some(rows) = last else {
                return match state {
                    State::Writing(writer) => writer.finish().await,
                    _ => Ok(Vec::new()),
                };
            };
            let mut writer = self.begin(state, &rows, false).await?;
            match rows {
                Rows::Stream(reader) => {
                    writer.write_stream(batches(reader)).await?;
                    writer.finish().await
                }
                Rows::Frame(frame) => writer.finish_with(frame).await,
            }
        })?;
        let describe = |WrittenFile {
                            path,
                            key,
                            rows,
                            bytes,
                            ..
                        }| {
            let key = key.iter().map(|value| key_value(py, value));
            Ok((path, key.collect::<PyResult<_>>()?, rows, bytes))
        };
        files.into_iter().map(describe).collect()
    }

    fn abort(&mut self, py: Python<'_>) -> PyResult<()> {
        match self.take_state() {
            Ok(State::Writing(writer)) => self.host.run(py, writer.abort()),
            _ => Ok(()),
        }
    }
}

impl Writer {
    fn take_state(&mut self) -> PyResult<State> {
        runtime()?;
        match std::mem::replace(self.state.get_mut(), State::Closed) {
            State::Closed => Err(PyValueError::new_err(
                "the writer is closed: it has finished, failed or been aborted",
            )),
            state => Ok(state),
        }
    }

    fn begin(
        &self,
        state: State,
        rows: &Rows,
        may_be_reused: bool,
    ) -> impl Future<Output = Result<Box<DatasetWriter>>> + Send + use<'_> {
        let device = match rows {
            Rows::Frame(frame) => frame.device().filter(|_| self.follows_frame),
            Rows::Stream(_) => None,
        };
        let schema = rows.schema();
        async move {
            let mut options = match state {
                State::Writing(writer) => return Ok(writer),
                State::Waiting(options) => *options,
                State::Closed => unreachable!("`take_state` refuses it"),
            };
            options.batches_are_reused = may_be_reused;
            options.gpu.devices = device.map_or(options.gpu.devices, |ordinal| vec![ordinal]);
            DatasetWriter::create(&self.host.ctx, &self.location, schema, options)
                .await
                .map(Box::new)
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let state = std::mem::replace(self.state.get_mut(), State::Closed);
        match runtime() {
            // Cleaning up gives buffers back to Python from other threads, which need the GIL.
            Ok(_) => drop(Python::try_attach(|py| py.detach(|| drop(state)))),
            // The write is the parent's.
            Err(_) => std::mem::forget(state),
        }
    }
}

fn key_value<'py>(py: Python<'py>, value: &ScalarValue) -> PyResult<Bound<'py, PyAny>> {
    let (text, data_type) = (value.to_string(), value.data_type());
    match value {
        _ if value.is_null() => Ok(py.None().into_bound(py)),
        ScalarValue::Boolean(flag) => flag.into_bound_py_any(py),
        _ if data_type.is_integer() => text.parse::<i128>()?.into_bound_py_any(py),
        _ if data_type.is_floating() => text.parse::<f64>()?.into_bound_py_any(py),
        _ if data_type.is_temporal() => py
            .import("datetime")?
            .getattr("date")?
            .call_method1("fromisoformat", (text,)),
        _ => text.into_bound_py_any(py),
    }
}
