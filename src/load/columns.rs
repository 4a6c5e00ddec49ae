//! What a Parquet footer says about the chosen columns.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_schema_by_columns};
use parquet::file::metadata::ParquetMetaData;
use parquet::schema::types::SchemaDescriptor;

use super::DType;
use crate::pages::Shape;

/// A place among a file's leaves, and how its pages are read.
type Leaf = (usize, Arc<Shape>);

/// A column of numbers, or of lists of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub dtype: DType,
    pub is_list: bool,
}

impl Column {
    /// The type of its values in a page. Parquet has no integers under 32 bits.
    pub fn stored(&self) -> DType {
        match self.dtype {
            DType::Int8 | DType::Int16 | DType::UInt8 | DType::UInt16 => DType::Int32,
            other => other,
        }
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = if self.is_list { "a list of " } else { "" };
        write!(f, "column '{}' is {lists}{}", self.name, self.dtype)
    }
}

/// One file as a part of a tensor.
#[derive(Debug)]
pub struct Contents {
    pub columns: Vec<Column>,
    pub leaves: Vec<Leaf>,
    pub rows: usize,
    /// The elements in a row, unless that is a list's length and there is no row.
    pub width: Option<usize>,
}

impl Contents {
    pub fn of(footer: &ParquetMetaData, names: &[String]) -> Result<Self> {
        let schema = footer.file_metadata().schema_descr();
        let chosen = find_roots(schema, names)?
            .into_iter()
            .map(|root| describe(schema, root));
        let (columns, leaves): (Vec<_>, Vec<_>) = chosen.collect::<Result<_>>()?;
        let list = columns.iter().find(|column| column.is_list);
        if let (Some(list), 2..) = (list, columns.len()) {
            return exec_err!("{list}, and a list must be loaded alone");
        }
        let width = list.is_none().then_some(columns.len());
        let mut contents = Self {
            columns,
            leaves,
            rows: 0,
            width,
        };
        contents.count(footer)?;
        Ok(contents)
    }

    fn count(&mut self, footer: &ParquetMetaData) -> Result<()> {
        let damaged = || exec_datafusion_err!("the footer's counts of rows and values disagree");
        for group in footer
            .row_groups()
            .iter()
            .filter(|group| group.num_rows() != 0)
        {
            let rows = usize::try_from(group.num_rows()).map_err(|_| damaged())?;
            for (Column { name, is_list, .. }, (leaf, _)) in self.columns.iter().zip(&self.leaves) {
                let chunk = group.columns().get(*leaf).ok_or_else(damaged)?;
                let values = usize::try_from(chunk.num_values()).map_err(|_| damaged())?;
                if values < rows || values > rows && !is_list {
                    return Err(damaged());
                }
                if let Some(1..) = chunk
                    .statistics()
                    .and_then(|statistics| statistics.null_count_opt())
                {
                    let or_empty = if *is_list { " or empty lists" } else { "" };
                    return exec_err!(
                        "column '{name}' has NULLs{or_empty}, which a tensor cannot hold"
                    );
                }
                if *is_list
                    && (values % rows != 0
                        || *self.width.get_or_insert(values / rows) != values / rows)
                {
                    return exec_err!(
                        "column '{name}' is ragged or has NULL rows: the {rows} rows from row {} hold {values} values{}",
                        self.rows,
                        self.width
                            .map(|width| format!(", not {width} each"))
                            .unwrap_or_default()
                    );
                }
            }
            self.rows = self.rows.checked_add(rows).ok_or_else(damaged)?;
        }
        Ok(())
    }

    /// Fails unless this file's rows can follow those of `other`, which `other_name` names.
    pub fn check_agrees(&self, other: &Self, other_name: impl Fn() -> String) -> Result<()> {
        if let Some((own, theirs)) = self
            .columns
            .iter()
            .zip(&other.columns)
            .find(|(a, b)| a != b)
        {
            return exec_err!("{own}, but in {} {theirs}", other_name());
        }
        match (self.width, other.width) {
            (Some(own), Some(theirs)) if own != theirs => exec_err!(
                "column '{}' has {own} values a row, but {theirs} in {}",
                self.columns[0].name,
                other_name()
            ),
            _ => Ok(()),
        }
    }
}

fn find_roots(schema: &SchemaDescriptor, names: &[String]) -> Result<Vec<usize>> {
    let fields = schema.root_schema().get_fields();
    let all = || {
        let quoted: Vec<_> = fields
            .iter()
            .map(|field| format!("'{}'", field.name()))
            .collect();
        quoted.join(", ")
    };
    match (names, fields) {
        ([], [_]) => return Ok(vec![0]),
        ([], _) => return exec_err!("choose the columns to load from {}", all()),
        _ => {}
    }
    let find = |name: &String| {
        let root = fields.iter().position(|field| field.name() == name);
        root.ok_or_else(|| exec_datafusion_err!("there is no column '{name}', only {}", all()))
    };
    names.iter().map(find).collect()
}

fn describe(schema: &SchemaDescriptor, root: usize) -> Result<(Column, Leaf)> {
    let name = schema.root_schema().get_fields()[root].name().to_string();
    let arrow =
        parquet_to_arrow_schema_by_columns(schema, ProjectionMask::roots(schema, [root]), None)?;
    let data_type = arrow
        .fields()
        .first()
        .map_or(&DataType::Null, |field| field.data_type());
    let (element, is_list) = match data_type {
        DataType::List(item) => (item.data_type(), true),
        other => (other, false),
    };
    let leaf = (0..schema.num_columns()).find(|leaf| schema.get_column_root_idx(*leaf) == root);
    match (dtype_of(element), leaf) {
        (Some(dtype), Some(leaf)) => {
            let shape = Shape::of(&schema.column(leaf), arrow.field(0), arrow.field(0)).map_err(
                |reason| exec_datafusion_err!("column '{name}' cannot be read: {reason}"),
            )?;
            Ok((
                Column {
                    name,
                    dtype,
                    is_list,
                },
                (leaf, Arc::new(shape)),
            ))
        }
        _ => exec_err!(
            "column '{name}' is {data_type}; a tensor needs integers, floats or a list of them"
        ),
    }
}

fn dtype_of(data_type: &DataType) -> Option<DType> {
    Some(match data_type {
        DataType::Int8 => DType::Int8,
        DataType::Int16 => DType::Int16,
        DataType::Int32 => DType::Int32,
        DataType::Int64 => DType::Int64,
        DataType::UInt8 => DType::UInt8,
        DataType::UInt16 => DType::UInt16,
        DataType::UInt32 => DType::UInt32,
        DataType::UInt64 => DType::UInt64,
        DataType::Float16 => DType::Float16,
        DataType::Float32 => DType::Float32,
        DataType::Float64 => DType::Float64,
        _ => return None,
    })
}
