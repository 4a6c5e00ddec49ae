//! Stand-ins for a COPY's format and an INSERT's table. DataFusion plans the query as always, and
//! asks them for the node that writes it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{
    GetExt, Result, SchemaExt, Statistics, internal_datafusion_err, plan_err,
};
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSinkConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateExternalTable, Expr};
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::ExecutionPlan;
use object_store::{ObjectMeta, ObjectStore};

use super::GpuWriteExec;
use super::culprit::with_file_name;
use super::sink::destination_of;
use crate::options::GpuOptions;
use crate::sink::Destination;
use crate::store::WriteMode;

/// DataFusion's Parquet format, or its factory, with another writer.
#[derive(Debug)]
pub struct CopyFormat<Stock: ?Sized> {
    stock: Arc<Stock>,
    options: GpuOptions,
}

impl<Stock: ?Sized> CopyFormat<Stock> {
    pub fn new(stock: Arc<Stock>, options: GpuOptions) -> Self {
        Self { stock, options }
    }
}

impl GetExt for CopyFormat<dyn FileFormatFactory> {
    fn get_ext(&self) -> String {
        self.stock.get_ext()
    }
}

impl FileFormatFactory for CopyFormat<dyn FileFormatFactory> {
    fn create(
        &self,
        state: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        Ok(Arc::new(CopyFormat::new(
            self.stock.create(state, options)?,
            self.options.clone(),
        )))
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        Arc::new(CopyFormat::new(self.stock.default(), self.options.clone()))
    }
}

#[async_trait]
impl FileFormat for CopyFormat<dyn FileFormat> {
    async fn create_writer_physical_plan(
        &self,
        input: Arc<dyn ExecutionPlan>,
        state: &dyn Session,
        config: FileSinkConfig,
        _: Option<LexRequirement>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let parquet = self
            .stock
            .downcast_ref::<ParquetFormat>()
            .ok_or_else(|| internal_datafusion_err!("the format is not Parquet"))?;
        let (destination, schema) = (destination_of(&config)?, config.output_schema);
        Ok(Arc::new(GpuWriteExec::plan(
            input,
            destination,
            schema,
            parquet.options(),
            self.options.clone(),
            None,
            state,
        )?))
    }

    fn get_ext(&self) -> String {
        self.stock.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.stock.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.stock.compression_type()
    }

    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        objects: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        self.stock.infer_schema(state, store, objects).await
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<Statistics> {
        self.stock.infer_stats(state, store, schema, object).await
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        config: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.stock.create_physical_plan(state, config).await
    }

    fn file_source(&self, schema: TableSchema) -> Arc<dyn FileSource> {
        self.stock.file_source(schema)
    }
}

#[derive(Debug)]
pub struct InsertTarget {
    pub table: ListingTable,
    pub destination: Destination,
    pub parquet: TableParquetOptions,
    pub options: GpuOptions,
}

#[async_trait]
impl TableProvider for InsertTarget {
    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.schema()
            .logically_equivalent_names_and_types(&input.schema())?;
        if self.options.write_mode == WriteMode::Overwrite && self.table.table_paths().len() > 1 {
            return plan_err!("INSERT OVERWRITE needs a table with one location");
        }
        let order = self
            .table
            .try_create_output_ordering(state.execution_props(), &[])?
            .into_iter()
            .next();
        Ok(Arc::new(GpuWriteExec::plan(
            input,
            self.destination.clone(),
            self.schema(),
            &self.parquet,
            self.options.clone(),
            order,
            state,
        )?))
    }

    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.table.scan(state, projection, filters, limit).await
    }
}

/// Refuses `gpu.*` options, which a table would accept and forget, and names a damaged file.
#[derive(Debug)]
pub struct TableFactory(pub Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for TableFactory {
    async fn create(
        &self,
        state: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        if let Some(name) = command.options.keys().find(|name| name.starts_with("gpu.")) {
            return plan_err!("{name} is not an option of a table; SET it, or give it to COPY");
        }
        match self.0.create(state, command).await {
            Err(error) => {
                let locations =
                    Vec::from_iter(command.locations.iter().flat_map(ListingTableUrl::parse));
                Err(with_file_name(error, &locations, state).await)
            }
            created => created,
        }
    }
}
