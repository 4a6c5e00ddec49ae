//! Rows as engines take them, and the weight by which they are counted.
//!
//! A row's weight is an upper bound on its PLAIN size, and so on its level entries. Windows,
//! slices and row groups are all cut by it.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, OffsetSizeTrait, UInt32Array, make_array,
};
use datafusion::arrow::buffer::{OffsetBuffer, ScalarBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options, take_arrays};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::scalar::copy_array_data;

use super::gpu::Resident;
use crate::format::child_fields;

#[derive(Clone, Debug)]
pub struct Rows {
    /// The columns of the files; under ORDER BY, then the sort keys.
    pub columns: Vec<ArrayRef>,
    pub is_sorted_by_last: bool,
    pub key_ids: ScalarBuffer<u32>,
    pub weights: ScalarBuffer<u32>,
    pub weight: u64,
    /// An estimate of the host memory that each column keeps alive.
    pub column_sizes: Vec<usize>,
    /// The columns that are on the device already. `columns` has only NULLs for them.
    pub resident: Option<Resident>,
    /// Whether the columns' memory may change once the rows are staged.
    pub is_lent: bool,
}

impl Rows {
    pub fn new(columns: Vec<ArrayRef>, is_sorted_by_last: bool, key_ids: Vec<u32>) -> Self {
        let count = key_ids.len();
        let sizes: Vec<_> = columns.iter().map(|column| Sizes::of(column)).collect();
        // A slice reports all of its parent's memory, so its own size sets a ceiling.
        let size_of = |(column, sizes): (&ArrayRef, &Sizes)| {
            let whole = column.get_buffer_memory_size();
            match column
                .data_type()
                .primitive_width()
                .map(|width| width * count)
            {
                Some(own) if whole > 2 * own => own + count / 8,
                _ => whole.min(2 * sizes.sum(0..count) as usize + 16 * count),
            }
        };
        let column_sizes = columns.iter().zip(&sizes).map(size_of).collect();
        let weights = Sizes::together(sizes.into_iter(), count).saturated(count);
        let weight = weights.iter().copied().map(u64::from).sum();
        Self {
            columns,
            is_sorted_by_last,
            key_ids: key_ids.into(),
            weights: weights.into(),
            weight,
            column_sizes,
            resident: None,
            is_lent: false,
        }
    }

    pub fn with_resident(self, resident: Resident) -> Self {
        let both = self.weights.iter().zip(&resident.weights);
        let weights: ScalarBuffer<u32> = both
            .map(|(host, device)| host.saturating_add(*device))
            .collect();
        Self {
            weight: weights.iter().copied().map(u64::from).sum(),
            weights,
            resident: Some(resident),
            ..self
        }
    }

    /// Copies lent columns.
    pub fn make_own(&mut self) {
        if std::mem::take(&mut self.is_lent) {
            self.columns = self.columns.iter().map(copy_of).collect();
        }
    }

    pub fn len(&self) -> usize {
        self.key_ids.len()
    }

    /// Bytes whose memcmp order is that of the ORDER BY.
    pub fn sort_keys(&self) -> Option<&BinaryArray> {
        self.columns
            .last()
            .filter(|_| self.is_sorted_by_last)
            .map(|keys| keys.as_binary())
    }

    pub fn slice(&self, start: usize, count: usize) -> Self {
        let weights = self.weights.slice(start, count);
        let weight = weights.iter().copied().map(u64::from).sum();
        let share = weight as f64 / self.weight as f64;
        Self {
            columns: self
                .columns
                .iter()
                .map(|column| column.slice(start, count))
                .collect(),
            is_sorted_by_last: self.is_sorted_by_last,
            is_lent: self.is_lent,
            key_ids: self.key_ids.slice(start, count),
            resident: self
                .resident
                .as_ref()
                .map(|resident| resident.slice(start, count)),
            weights,
            weight,
            column_sizes: self
                .column_sizes
                .iter()
                .map(|size| (*size as f64 * share) as usize)
                .collect(),
        }
    }

    /// A copy of the rows at ascending `places`. None may be on a device.
    pub fn take(&self, places: Vec<u32>) -> Result<Self> {
        if places.len() == self.len() {
            return Ok(self.clone());
        }
        let key_ids = places
            .iter()
            .map(|place| self.key_ids[*place as usize])
            .collect();
        let columns = take_arrays(&self.columns, &UInt32Array::from(places), None)?;
        Ok(Self::new(columns, self.is_sorted_by_last, key_ids))
    }

    /// Slices of about equal weight, each at most `limit` and one more row.
    pub fn split(self, limit: u64) -> Vec<Self> {
        if self.weight <= limit {
            return vec![self];
        }
        let target = self.weight.div_ceil(self.weight.div_ceil(limit));
        let (mut slices, mut start, mut weight) = (Vec::new(), 0, 0);
        for (row, row_weight) in self.weights.iter().enumerate() {
            weight += u64::from(*row_weight);
            if weight >= target || row + 1 == self.len() {
                slices.push(self.slice(start, row + 1 - start));
                (start, weight) = (row + 1, 0);
            }
        }
        slices
    }
}

/// Shares only the strings behind views and dictionaries, which no library changes in place.
pub fn copy_of(column: &ArrayRef) -> ArrayRef {
    make_array(copy_array_data(&column.to_data()))
}

/// The weight of all rows of one column.
pub fn weight_of(column: &dyn Array) -> u64 {
    Sizes::of(column).sum(0..column.len())
}

/// The weights of an array's items.
enum Sizes {
    Each(u64),
    Varying(Vec<u64>),
}

impl Sizes {
    fn of(array: &dyn Array) -> Self {
        fn strings<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>) -> Sizes {
            Sizes::Varying(offsets.lengths().map(|length| 4 + length as u64).collect())
        }
        let views = |views: &[u128]| {
            Self::Varying(
                views
                    .iter()
                    .map(|view| 4 + u64::from(*view as u32))
                    .collect(),
            )
        };
        match array.data_type() {
            DataType::Utf8 => strings(array.as_string::<i32>().offsets()),
            DataType::LargeUtf8 => strings(array.as_string::<i64>().offsets()),
            DataType::Binary => strings(array.as_binary::<i32>().offsets()),
            DataType::LargeBinary => strings(array.as_binary::<i64>().offsets()),
            DataType::Utf8View => views(array.as_string_view().views()),
            DataType::BinaryView => views(array.as_binary_view().views()),
            DataType::List(_) => Self::lists(
                array.as_list::<i32>().offsets(),
                array.as_list::<i32>().values(),
            ),
            DataType::LargeList(_) => Self::lists(
                array.as_list::<i64>().offsets(),
                array.as_list::<i64>().values(),
            ),
            DataType::Map(..) => Self::lists(array.as_map().offsets(), array.as_map().entries()),
            DataType::FixedSizeList(_, width) => {
                let offsets =
                    OffsetBuffer::<i64>::from_repeated_length(*width as usize, array.len());
                Self::lists(&offsets, array.as_fixed_size_list().values())
            }
            DataType::Struct(_) => Self::together(
                array
                    .as_struct()
                    .columns()
                    .iter()
                    .map(|child| Self::of(child)),
                array.len(),
            ),
            DataType::Dictionary(..) => match Self::of(array.as_any_dictionary().values()) {
                Self::Varying(values) if values.is_empty() => Self::Each(4),
                Self::Varying(values) => Self::Varying(
                    array
                        .as_any_dictionary()
                        .normalized_keys()
                        .into_iter()
                        .map(|key| values[key])
                        .collect(),
                ),
                each => each,
            },
            DataType::Boolean | DataType::Null => Self::Each(1),
            DataType::Float16 => Self::Each(2),
            DataType::FixedSizeBinary(size) => Self::Each(*size as u64),
            DataType::Interval(_) => Self::Each(12),
            DataType::Decimal32(..=18, _)
            | DataType::Decimal128(..=18, _)
            | DataType::Decimal256(..=18, _) => Self::Each(8),
            other => Self::Each(other.primitive_width().unwrap_or(0).max(4) as u64),
        }
    }

    fn lists<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>, items: &dyn Array) -> Self {
        fn count_leaves(data_type: &DataType) -> u64 {
            child_fields(data_type)
                .iter()
                .map(|child| count_leaves(child.data_type()))
                .sum::<u64>()
                .max(1)
        }
        let (first, end) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        let sizes = Self::of(&items.slice(first, end - first));
        // An empty list still has an entry in each leaf.
        let least = count_leaves(items.data_type());
        let of_list = |[start, end]: &[O; 2]| {
            least + sizes.sum(start.as_usize() - first..end.as_usize() - first)
        };
        Self::Varying(offsets.array_windows().map(of_list).collect())
    }

    fn together(parts: impl Iterator<Item = Self>, count: usize) -> Self {
        let (mut each, mut varying) = (0, None);
        for part in parts {
            match part {
                Self::Each(size) => each += size,
                Self::Varying(sizes) => {
                    let totals: &mut Vec<u64> = varying.get_or_insert_with(|| vec![0; count]);
                    totals
                        .iter_mut()
                        .zip(sizes)
                        .for_each(|(total, size)| *total += size);
                }
            }
        }
        varying.map_or(Self::Each(each), |totals| {
            Self::Varying(totals.into_iter().map(|total| total + each).collect())
        })
    }

    fn sum(&self, items: std::ops::Range<usize>) -> u64 {
        match self {
            Self::Each(size) => size * items.len() as u64,
            Self::Varying(sizes) => sizes[items].iter().sum(),
        }
    }

    fn saturated(self, count: usize) -> Vec<u32> {
        let narrow = |size: u64| u32::try_from(size).unwrap_or(u32::MAX);
        match self {
            Self::Each(size) => vec![narrow(size); count],
            Self::Varying(sizes) => sizes.into_iter().map(narrow).collect(),
        }
    }
}

/// The types in which windows hold rows: the same Parquet schema, in layouts that engines take.
pub fn held_schema(schema: &Schema, keep_dictionaries: bool) -> SchemaRef {
    Arc::new(Schema::new(
        schema
            .fields()
            .iter()
            .map(|field| held_field(field, keep_dictionaries))
            .collect::<Vec<_>>(),
    ))
}

/// Gathering from many batches would have to merge their dictionaries, whose keys can overflow.
pub fn without_dictionaries(column: &ArrayRef) -> Result<ArrayRef> {
    cast_exactly(column, &held_type(column.data_type(), false))
}

/// Changes an array's layout, and fails rather than turn a value into NULL.
pub fn cast_exactly(column: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if column.data_type() == to {
        return Ok(Arc::clone(column));
    }
    Ok(cast_with_options(
        column,
        to,
        &CastOptions {
            safe: false,
            ..Default::default()
        },
    )?)
}

fn held_field(field: &FieldRef, keep_dictionaries: bool) -> FieldRef {
    Arc::new(
        field
            .as_ref()
            .clone()
            .with_data_type(held_type(field.data_type(), keep_dictionaries)),
    )
}

fn held_type(data_type: &DataType, keep_dictionaries: bool) -> DataType {
    use DataType::*;
    let held = |field| held_field(field, keep_dictionaries);
    match data_type {
        List(item) | ListView(item) => List(held(item)),
        LargeList(item) | LargeListView(item) => LargeList(held(item)),
        FixedSizeList(item, width) => FixedSizeList(held(item), *width),
        Map(entries, sorted) => Map(held(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(held).collect()),
        Dictionary(_, values) => match held_type(values, false) {
            flat if keep_dictionaries && flat == **values && !flat.is_nested() => data_type.clone(),
            unpacked => unpacked,
        },
        RunEndEncoded(_, values) => held_type(values.data_type(), keep_dictionaries),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int32Array;

    use super::*;

    #[test]
    fn columns_that_share_a_buffer_are_charged_about_its_size() {
        let whole = Int32Array::from_iter_values(0..8000);
        let columns = (0..10).map(|n| Arc::new(whole.slice(n * 800, 800)) as ArrayRef);
        let rows = Rows::new(columns.collect(), false, vec![0; 800]);
        assert_eq!(rows.column_sizes, [3300; 10]);
    }
}
