//! A table with a reader of its own is read through that reader.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::prelude::Expr;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::file::properties::WriterProperties;

use crate::scan_support::{save, scan, session};
use crate::support::{copy_sql, keyed};

/// Gives `bytes` in place of what is stored at `path`, as a reader that decrypts would.
#[derive(Clone, Debug)]
struct Substitute {
    path: String,
    bytes: Vec<u8>,
    schema: SchemaRef,
}

impl ParquetFileReaderFactory for Substitute {
    fn create_reader(
        &self,
        _: usize,
        _: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        Ok(Box::new(std::io::Cursor::new(self.bytes.clone())))
    }
}

#[async_trait]
impl TableProvider for Substitute {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let source = ParquetSource::new(self.schema())
            .with_parquet_file_reader_factory(Arc::new(self.clone()));
        let config =
            FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
                .with_file(PartitionedFile::new(&self.path, self.bytes.len() as u64))
                .with_projection_indices(projection.cloned())?;
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

fn save_numbers(path: &Path, first: i64) -> (RecordBatch, Vec<u8>) {
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(first..first + 2000));
    let batch = keyed(3, [numbers]);
    let plain = WriterProperties::builder().set_dictionary_enabled(false);
    save(path, &batch, plain);
    (batch, std::fs::read(path).unwrap())
}

#[tokio::test]
async fn a_local_file_is_not_read_in_place_of_what_the_reader_gives() {
    let input = tempfile::tempdir().unwrap();
    let path = input.path().join("a.parquet");
    let (batch, bytes) = save_numbers(&path, 0);
    assert_eq!(save_numbers(&path, 5000).1.len(), bytes.len());
    for path in [path, input.path().join("missing.parquet")] {
        let table = Substitute {
            path: path.to_str().unwrap().into(),
            bytes: bytes.clone(),
            schema: batch.schema(),
        };
        let session = session("gpu");
        session.ctx.register_table("t", Arc::new(table)).unwrap();
        let scanned = scan(&session, input.path(), &[&copy_sql("t", "")]).await;
        scanned.unwrap().assert_all_on_device();
        session.assert_holds(std::slice::from_ref(&batch));
    }
}
