//! A write's description, in the form that travels to its tasks.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::config::{ConfigField, ExtensionOptions, TableParquetOptions, Visit};
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use serde::{Deserialize, Serialize};

use crate::options::GpuOptions;
use crate::sink::{Destination, WriteSpec};

type Settings = Vec<(String, String)>;

/// Sort keys that are columns of the input: the place of each, whether it descends, and whether
/// NULLs come first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order(Vec<(usize, bool, bool)>);

impl Order {
    /// It ends before the first key that is no plain column.
    pub fn of(keys: &[PhysicalSortExpr]) -> Self {
        let describe = |key: &PhysicalSortExpr| {
            Some((
                key.expr.downcast_ref::<Column>()?.index(),
                key.options.descending,
                key.options.nulls_first,
            ))
        };
        Self(keys.iter().map_while(describe).collect())
    }

    fn keys(&self, input: &Schema) -> Vec<PhysicalSortExpr> {
        let key = |(index, descending, nulls_first): &(usize, bool, bool)| {
            let column = Column::new(input.field(*index).name(), *index);
            PhysicalSortExpr::new(
                Arc::new(column),
                SortOptions::new(*descending, *nulls_first),
            )
        };
        self.0.iter().map(key).collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    url: String,
    single_file: bool,
    pub key_names: Vec<String>,
    keep_keys: bool,
    /// An Arrow stream without batches.
    schema: Vec<u8>,
    gpu: Settings,
    parquet: Settings,
    metadata: HashMap<String, Option<String>>,
    pub sort: Order,
    declared: Order,
}

#[derive(Default)]
struct Listed(Settings);

impl Visit for Listed {
    fn some<V: Display>(&mut self, key: &str, value: V, _: &'static str) {
        self.0
            .push((key.trim_start_matches('.').into(), value.to_string()));
    }

    fn none(&mut self, _: &str, _: &'static str) {}
}

impl Description {
    /// Keys for decryption stay behind.
    pub fn new(spec: &WriteSpec, parquet: &TableParquetOptions, declared: Order) -> Result<Self> {
        let (mut listed, parquet) = (
            Listed::default(),
            TableParquetOptions {
                crypto: Default::default(),
                ..parquet.clone()
            },
        );
        parquet.global.visit(&mut listed, "", "");
        parquet.column_specific_options.visit(&mut listed, "", "");
        let gpu = spec.options.entries().into_iter();
        let description = Self {
            url: spec.destination.url.as_str().into(),
            single_file: spec.destination.single_file,
            key_names: spec.destination.key_names.clone(),
            keep_keys: spec.destination.keep_keys,
            schema: StreamWriter::try_new(Vec::new(), &spec.schema)?.into_inner()?,
            gpu: gpu
                .filter_map(|entry| Some((entry.key, entry.value?)))
                .collect(),
            parquet: listed.0,
            metadata: parquet.key_value_metadata.clone(),
            sort: Order::of(&spec.sort),
            declared,
        };
        if description.parquet()? != parquet {
            return not_impl_err!(
                "a Parquet option of this write has no text, and cannot reach the executors"
            );
        }
        Ok(description)
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        Ok(StreamReader::try_new(&self.schema[..], None)?.schema())
    }

    fn parquet(&self) -> Result<TableParquetOptions> {
        let mut parquet = TableParquetOptions {
            key_value_metadata: self.metadata.clone(),
            ..Default::default()
        };
        self.parquet
            .iter()
            .try_for_each(|(name, value)| parquet.set(name, value))?;
        Ok(parquet)
    }

    pub fn spec(&self, input: &Schema) -> Result<WriteSpec> {
        let mut options = GpuOptions::default();
        self.gpu
            .iter()
            .try_for_each(|(name, value)| options.set(name, value))?;
        let destination = Destination {
            url: ListingTableUrl::parse(&self.url)?,
            single_file: self.single_file,
            key_names: self.key_names.clone(),
            keep_keys: self.keep_keys,
        };
        let (sort, declared) = (self.sort.keys(input), self.declared.keys(input));
        WriteSpec::new(
            destination,
            self.schema()?,
            &self.parquet()?,
            options,
            (sort, input),
            &declared,
        )?
        .for_this_machine()
    }
}
