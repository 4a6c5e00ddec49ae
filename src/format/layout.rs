//! What every file of a write has in common: its schema, and how each leaf column is encoded.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, config_err, plan_err};
use parquet::arrow::{ArrowSchemaConverter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::metadata::{KeyValue, SortingColumn};
use parquet::file::properties::{
    BloomFilterProperties, EnabledStatistics, WriterProperties, WriterPropertiesBuilder,
    WriterVersion,
};
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};

use super::{ValueOrder, properties};

/// Levels take a byte each on the device, and a nesting adds at most two.
const MAX_NESTING: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DictionaryUse {
    Never,
    WhereItPays,
    /// Asked for by name; only the limit on its size still applies.
    Always,
}

#[derive(Debug)]
pub struct Leaf {
    pub descr: ColumnDescPtr,
    pub order: ValueOrder,
    pub compression: Compression,
    /// For pages that use no dictionary.
    pub encoding: Encoding,
    pub dictionary: DictionaryUse,
    pub statistics: EnabledStatistics,
    pub bloom_filter: Option<BloomFilterProperties>,
}

#[derive(Debug)]
pub struct Layout {
    pub schema: SchemaRef,
    pub descr: SchemaDescPtr,
    /// The leaves of each column.
    pub columns: Vec<Range<usize>>,
    pub leaves: Vec<Leaf>,
    /// What is not set by column, with the footer's metadata.
    pub properties: WriterProperties,
    pub sorting_columns: Option<Vec<SortingColumn>>,
    /// The same without the metadata, so that it is cheap to copy.
    page_properties: WriterPropertiesBuilder,
}

impl Layout {
    /// `dropped` names input columns that are not in the files, and so may have options unused.
    pub fn new(
        schema: SchemaRef,
        options: &TableParquetOptions,
        split_floats: bool,
        dropped: &[String],
    ) -> Result<Self> {
        if options.crypto.file_encryption.is_some() || options.crypto.factory_id.is_some() {
            return plan_err!(
                "this writer does not encrypt files; SET gpu.engine = 'datafusion' to use DataFusion's, which does"
            );
        }
        for field in schema.fields() {
            check_type(field.name(), field, 0)?;
        }
        let descr = Arc::new(ArrowSchemaConverter::new().convert(&schema)?);
        let page_properties = properties::builder(&options.global)?;

        let mut by_column = HashMap::new();
        for (name, column) in &options.column_specific_options {
            let found = |exact| {
                descr
                    .columns()
                    .iter()
                    .any(|leaf| properties::names_leaf(name, leaf, exact))
            };
            if !found(false) && !dropped.iter().any(|key| key.eq_ignore_ascii_case(name)) {
                let names: Vec<_> = schema
                    .fields()
                    .iter()
                    .map(|field| field.name().as_str())
                    .collect();
                return config_err!(
                    "an option names the column '{name}', but the columns are {}",
                    names.join(", ")
                );
            }
            by_column.insert(name, (column, found(true)));
        }

        let mut columns = vec![0..0; schema.fields().len()];
        let mut leaves = Vec::new();
        for (index, leaf) in descr.columns().iter().enumerate() {
            let column = &mut columns[descr.get_column_root_idx(index)];
            *column = index - column.len()..index + 1;
            let (options, wants_dictionary) =
                properties::for_leaf(&options.global, &by_column, leaf);
            let resolved = properties::builder(&options)?.build();
            leaves.push(Leaf::new(leaf, &resolved, wants_dictionary, split_floats)?);
        }

        let mut metadata: Vec<_> = options
            .key_value_metadata
            .iter()
            .map(|(key, value)| KeyValue::new(key.clone(), value.clone()))
            .collect();
        metadata.sort_by(|a, b| a.key.cmp(&b.key));
        let metadata = Some(metadata).filter(|metadata| !metadata.is_empty());
        let mut properties = page_properties
            .clone()
            .set_key_value_metadata(metadata)
            .build();
        if !options.global.skip_arrow_metadata {
            add_encoded_arrow_schema_to_metadata(&schema, &mut properties);
        }
        Ok(Self {
            schema,
            descr,
            columns,
            leaves,
            properties,
            sorting_columns: None,
            page_properties,
        })
    }

    /// Whether `leaf` is the first that the rows of a file are in order of.
    pub fn is_sorted_by(&self, leaf: &Leaf) -> bool {
        let first = self.sorting_columns.iter().flatten().next();
        first.is_some_and(|first| {
            self.leaves[first.column_idx as usize].descr.path() == leaf.descr.path()
        })
    }

    /// The size at which a page ends. With one more row it still fits in 31 bits.
    pub fn page_size(&self) -> usize {
        self.properties.data_page_size_limit().min(1 << 30)
    }

    /// Properties for parquet's own writers: each leaf, whether it gets a dictionary, and at most
    /// how many values it has. Row groups are not theirs to cut.
    pub fn writer_properties<'a>(
        &self,
        leaves: impl Iterator<Item = (&'a Leaf, bool, u64)>,
    ) -> WriterProperties {
        let mut builder = self
            .page_properties
            .clone()
            .set_max_row_group_row_count(None)
            .set_max_row_group_bytes(None);
        builder = builder.set_bloom_filter_enabled(false);
        for (leaf, dictionary, values) in leaves {
            let path = || leaf.descr.path().clone();
            builder = builder
                .set_column_compression(path(), leaf.compression)
                .set_column_encoding(path(), leaf.encoding)
                .set_column_dictionary_enabled(path(), dictionary)
                .set_column_statistics_enabled(path(), leaf.statistics);
            if let Some(filter) = &leaf.bloom_filter {
                builder = builder
                    .set_column_bloom_filter_fpp(path(), filter.fpp())
                    .set_column_bloom_filter_max_ndv(path(), filter.ndv().min(values.max(1)));
            }
        }
        builder.build()
    }
}

impl Leaf {
    fn new(
        descr: &ColumnDescPtr,
        resolved: &WriterProperties,
        wants_dictionary: bool,
        split_floats: bool,
    ) -> Result<Self> {
        let (path, physical, order) = (descr.path(), descr.physical_type(), ValueOrder::of(descr));
        let fitting = properties::encodings_for(physical, resolved.writer_version());
        let encoding = match resolved.encoding(path) {
            Some(encoding) if fitting.contains(&encoding) => encoding,
            Some(encoding) => {
                return config_err!(
                    "column {path} is {physical}, which takes the encodings {fitting:?}, not {encoding}"
                );
            }
            None if split_floats && order == ValueOrder::Float => Encoding::BYTE_STREAM_SPLIT,
            None => fitting[0],
        };
        let can_have_dictionary = match physical {
            Type::BOOLEAN => false,
            Type::FIXED_LEN_BYTE_ARRAY => resolved.writer_version() == WriterVersion::PARQUET_2_0,
            _ => true,
        };
        let dictionary = match can_have_dictionary && resolved.dictionary_enabled(path) {
            false => DictionaryUse::Never,
            true if wants_dictionary => DictionaryUse::Always,
            true => DictionaryUse::WhereItPays,
        };
        Ok(Self {
            descr: Arc::clone(descr),
            order,
            compression: resolved.compression(path),
            encoding,
            dictionary,
            statistics: resolved.statistics_enabled(path),
            bloom_filter: resolved.bloom_filter_properties(path).cloned(),
        })
    }

    /// The size of a PLAIN value, unless it varies. A boolean counts as a byte.
    pub fn value_size(&self) -> Option<usize> {
        match self.descr.physical_type() {
            Type::BOOLEAN => Some(1),
            Type::INT32 | Type::FLOAT => Some(4),
            Type::INT64 | Type::DOUBLE => Some(8),
            Type::INT96 => Some(12),
            Type::FIXED_LEN_BYTE_ARRAY => Some(self.descr.type_length() as usize),
            Type::BYTE_ARRAY => None,
        }
    }
}

/// The fields directly inside a nested type.
pub fn child_fields(data_type: &DataType) -> &[FieldRef] {
    use DataType::*;
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => std::slice::from_ref(item),
        Struct(fields) => fields,
        Dictionary(_, values) => child_fields(values),
        RunEndEncoded(_, values) => child_fields(values.data_type()),
        _ => &[],
    }
}

fn check_type(column: &str, field: &Field, depth: usize) -> Result<()> {
    use datafusion::arrow::datatypes::IntervalUnit::MonthDayNano;
    match field.data_type() {
        _ if depth > MAX_NESTING => {
            plan_err!("column '{column}' is nested more than {MAX_NESTING} deep")
        }
        unfit @ (DataType::Union(..)
        | DataType::Interval(MonthDayNano)
        | DataType::FixedSizeBinary(0)) => {
            plan_err!(
                "column '{column}' holds {unfit}, which Parquet cannot store; cast it or leave it out"
            )
        }
        data_type => child_fields(data_type)
            .iter()
            .try_for_each(|child| check_type(column, child, depth + 1)),
    }
}
