//! SQL on a session with the plugin installed.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchIterator};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ffi_stream::FFI_ArrowArrayStream;
use datafusion::arrow::util::pretty::pretty_format_batches_with_schema;
use datafusion::common::TableReference;
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::to_python;
use crate::running::{Host, Surroundings};
use crate::source::{Rows, Source, batches};

#[pyclass(frozen)]
pub struct Session(Host);

#[pymethods]
impl Session {
    #[new]
    fn new(settings: Vec<(String, String)>, surroundings: Surroundings) -> PyResult<Self> {
        let mut host = Host::new(
            surroundings,
            SessionConfig::new().with_information_schema(true),
        )?;
        host.ctx = host.ctx.enable_url_table();
        for (name, value) in settings {
            let state = host.ctx.state_ref();
            state
                .write()
                .config_mut()
                .options_mut()
                .set(&name, &value)
                .map_err(to_python)?;
        }
        Ok(Self(host))
    }

    /// A stream is read now, since a query may scan its table twice.
    fn register(&self, py: Python<'_>, name: &str, source: &Source) -> PyResult<()> {
        let rows = source.take()?;
        self.0.run(py, async {
            let schema = rows.schema();
            let batches = match rows {
                Rows::Stream(reader) => batches(reader).try_collect().await?,
                Rows::Frame(frame) => vec![frame.to_batch()?],
            };
            let (name, table) = (
                TableReference::bare(name),
                MemTable::try_new(schema, vec![batches])?,
            );
            self.0.ctx.deregister_table(name.clone())?;
            self.0.ctx.register_table(name, Arc::new(table)).map(drop)
        })
    }

    fn sql(&self, py: Python<'_>, statement: &str) -> PyResult<Table> {
        self.0.run(py, async {
            let stream = datafusion_gpu_sink::sql(&self.0.ctx, statement)
                .await?
                .execute_stream()
                .await?;
            Ok(Table {
                schema: stream.schema(),
                batches: stream.try_collect().await?,
            })
        })
    }
}

/// The result of a statement. PyArrow, Polars, DuckDB and `write_dataset` take it as it is.
#[pyclass(frozen, module = "datafusion_gpu_sink")]
pub struct Table {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

#[pymethods]
impl Table {
    /// The protocol lets a producer pass over the schema that is asked for.
    #[pyo3(signature = (requested_schema=None))]
    #[allow(unused_variables)]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let reader = RecordBatchIterator::new(
            self.batches.clone().into_iter().map(Ok),
            Arc::clone(&self.schema),
        );
        PyCapsule::new_with_value(
            py,
            FFI_ArrowArrayStream::new(Box::new(reader)),
            c"arrow_array_stream",
        )
    }

    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    fn __repr__(&self) -> PyResult<String> {
        const SHOWN: usize = 20;
        let first = self.batches.iter().scan(SHOWN, |left, batch| {
            let count = batch.num_rows().min(*left);
            *left -= count;
            Some(batch.slice(0, count))
        });
        let table =
            pretty_format_batches_with_schema(Arc::clone(&self.schema), &Vec::from_iter(first));
        Ok(format!(
            "{}\n{} rows",
            table.map_err(|error| to_python(error.into()))?,
            self.__len__()
        ))
    }
}
