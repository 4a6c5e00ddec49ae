//! Which columns the page decoder takes: single values, under any number of lists.

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use parquet::basic::Type as Physical;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};

use crate::cuda::abi::{STORE_BIG_ENDIAN, STORE_BYTES, STORE_NUMBER, STORE_SPAN, Span};

/// One node on the way from a column to its values.
#[derive(Clone, Copy, Debug)]
pub struct Depth {
    /// The least definition level at which an entry is an item here.
    pub slot_level: u32,
    /// The least at which that item is not NULL.
    pub valid_level: u32,
    /// In bytes; 0 at the leaf.
    pub offset_size: u32,
}

/// How a leaf column of a file becomes an Arrow column.
#[derive(Clone, Debug)]
pub struct Shape {
    /// The lists, then the leaf.
    pub depths: Vec<Depth>,
    pub physical: Physical,
    /// The bytes of a PLAIN value; 0 for strings, and 1 for booleans.
    pub plain_size: usize,
    pub store: u32,
    pub stored_size: usize,
    pub is_text: bool,
}

pub(super) fn items_of(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(items) | LargeList(items) | FixedSizeList(items, _) => Some(items),
        _ => None,
    }
}

fn is_bytes(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_string() || matches!(data_type, Binary | LargeBinary | BinaryView)
}

/// Whether some way of storing this type can be decoded.
pub fn is_decodable(data_type: &DataType) -> bool {
    use DataType::*;
    match (data_type, items_of(data_type)) {
        (_, Some(items)) => is_decodable(items.data_type()),
        (Boolean | FixedSizeBinary(1..), _) => true,
        (Interval(_), _) => false,
        (other, _) => other.is_primitive() || is_bytes(other),
    }
}

/// Whether the types differ at most in how lists and strings are laid out.
pub fn has_same_values(from: &DataType, to: &DataType) -> bool {
    match (items_of(from), items_of(to)) {
        (Some(from), Some(to)) => has_same_values(from.data_type(), to.data_type()),
        _ => from == to || is_bytes(from) && is_bytes(to),
    }
}

/// For each top-level column of a file, its leaf if it has exactly one.
pub fn only_leaves(schema: &SchemaDescriptor) -> Vec<Option<usize>> {
    let mut leaves = vec![Vec::new(); schema.root_schema().get_fields().len()];
    for leaf in 0..schema.num_columns() {
        leaves[schema.get_column_root_idx(leaf)].push(leaf);
    }
    let only = |leaves: Vec<usize>| (leaves.len() == 1).then(|| leaves[0]);
    leaves.into_iter().map(only).collect()
}

impl Shape {
    /// `in_file` is the column as parquet's Arrow reader sees it. An error says why its pages
    /// cannot be decoded as `wanted`.
    pub fn of(leaf: &ColumnDescriptor, in_file: &Field, wanted: &Field) -> Result<Self, String> {
        let (from, to) = (in_file.data_type(), wanted.data_type());
        if !has_same_values(from, to) {
            return Err(format!("it is {from} there, and is read as {to}"));
        }
        let (mut from, mut to, mut depths, mut slot_level) = (in_file, wanted, Vec::new(), 0);
        loop {
            if from.is_nullable() && !to.is_nullable() {
                return Err("it may hold NULLs there, and must be checked for them".into());
            }
            let valid_level = slot_level + u32::from(from.is_nullable());
            let items = items_of(from.data_type()).zip(items_of(to.data_type()));
            let offset_size = match to.data_type() {
                DataType::LargeList(_) => 8,
                _ => items.map_or(0, |_| 4),
            };
            depths.push(Depth {
                slot_level,
                valid_level,
                offset_size,
            });
            let Some(items) = items else { break };
            (from, to, slot_level) = (items.0, items.1, valid_level + 1);
        }
        let levels = (depths.len() - 1, depths[depths.len() - 1].valid_level);
        let (physical, data_type) = (leaf.physical_type(), to.data_type());
        let plain_size = match physical {
            Physical::BYTE_ARRAY => 0,
            Physical::BOOLEAN => 1,
            Physical::INT32 | Physical::FLOAT => 4,
            Physical::INT64 | Physical::DOUBLE => 8,
            Physical::INT96 => 12,
            Physical::FIXED_LEN_BYTE_ARRAY => leaf.type_length().max(0) as usize,
        };
        let has_same_levels =
            levels == (leaf.max_rep_level() as usize, leaf.max_def_level() as u32);
        let (store, stored_size) = storing(physical, plain_size, data_type)
            .filter(|_| has_same_levels)
            .ok_or_else(|| format!("no kernel reads {data_type} that is stored as {physical}"))?;
        let is_text = data_type.is_string();
        Ok(Self {
            depths,
            physical,
            plain_size,
            store,
            stored_size,
            is_text,
        })
    }

    pub fn most_repetition(&self) -> usize {
        self.depths.len() - 1
    }

    pub fn most_definition(&self) -> usize {
        self.depths[self.depths.len() - 1].valid_level as usize
    }
}

/// How a value is stored in Arrow's layout, and its size there.
fn storing(physical: Physical, plain_size: usize, to: &DataType) -> Option<(u32, usize)> {
    use DataType::*;
    use Physical::*;
    let size = to.primitive_width().unwrap_or(0);
    let is_decimal = matches!(
        to,
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..)
    );
    match (physical, to) {
        (BOOLEAN, Boolean) => Some((STORE_NUMBER, 1)),
        (INT32, Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | Date32 | Time32(_))
        | (INT64, Int64 | UInt64 | Date64 | Time64(_) | Timestamp(..) | Duration(_))
        | (FLOAT, Float32)
        | (DOUBLE, Float64) => Some((STORE_NUMBER, size)),
        (INT32 | INT64, _) if is_decimal && size >= plain_size => Some((STORE_NUMBER, size)),
        (FIXED_LEN_BYTE_ARRAY, _) if is_decimal && (1..=size).contains(&plain_size) => {
            Some((STORE_BIG_ENDIAN, size))
        }
        (FIXED_LEN_BYTE_ARRAY, Float16) if plain_size == 2 => Some((STORE_BYTES, 2)),
        (FIXED_LEN_BYTE_ARRAY, FixedSizeBinary(size @ 1..)) if plain_size == *size as usize => {
            Some((STORE_BYTES, plain_size))
        }
        (BYTE_ARRAY, _) if is_bytes(to) => Some((STORE_SPAN, size_of::<Span>())),
        _ => None,
    }
}
