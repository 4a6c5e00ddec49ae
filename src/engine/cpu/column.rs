//! Gathers one column's rows and hands them to parquet's writer, unless `shallow` takes them.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{interleave, take};
use datafusion::arrow::datatypes::{DataType, Float16Type, Float32Type, Float64Type, Schema};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::bloom_filter::Sbbf;

use super::sample::{Drawn, draws};
use super::shallow;
use super::written::Written;
use crate::engine::rows::{held_schema, weight_of};
use crate::format::{Chunk, DictionaryUse, Layout, Leaf};

/// Rows are gathered and encoded in steps that stay in the cache.
const STEP_WEIGHT: u64 = 256 << 10;
const PROBE_ROWS: usize = 16;

/// Returns a chunk for each leaf of the column. `places` index `sources`, then their rows.
pub fn encode(
    layout: &Layout,
    column: usize,
    sources: &[&dyn Array],
    places: &[(usize, usize)],
) -> Result<Vec<Chunk>> {
    let leaves = &layout.leaves[layout.columns[column].clone()];
    if let Some(chunk) = shallow::encode(layout, leaves, sources, places) {
        return Ok(vec![chunk?]);
    }
    let schema = held_schema(
        &Schema::new([Arc::clone(&layout.schema.fields()[column])]),
        false,
    );

    let probed = places.iter().step_by(places.len().div_ceil(PROBE_ROWS));
    let heaviest = probed
        .map(|(source, row)| weight_of(&sources[*source].slice(*row, 1)))
        .max();
    let step_rows = (STEP_WEIGHT / heaviest.unwrap_or(1)).max(1) as usize;
    let mut steps = places
        .chunks(step_rows)
        .map(|places| interleave(sources, places));

    let first = steps.next().transpose()?.expect("a part has rows");
    let scale = places.len() as f64 / first.len() as f64;
    let mut choices = Vec::new();
    for (leaf, values) in leaves.iter().zip(leaf_arrays(&first)) {
        // Generous, since a Bloom filter is folded to size afterwards.
        let most_values = (4.0 * values.len() as f64 * scale) as u64;
        choices.push((
            leaf,
            wants_dictionary(layout, leaf, &values, scale)?,
            most_values,
        ));
    }
    let options = ArrowWriterOptions::new()
        .with_properties(layout.writer_properties(choices.into_iter()))
        .with_skip_arrow_metadata(true);

    let mut file = Vec::new();
    let mut writer = ArrowWriter::try_new_with_options(&mut file, Arc::clone(&schema), options)?;
    let mut has_nan = vec![false; leaves.len()];
    for step in std::iter::once(Ok(first)).chain(steps) {
        let step = step?;
        has_nan
            .iter_mut()
            .zip(leaf_arrays(&step))
            .for_each(|(found, values)| *found |= holds_nan(&values));
        writer.write(&RecordBatch::try_new(Arc::clone(&schema), vec![step])?)?;
    }
    // Or the file would be copied each time it doubles.
    let size = writer.in_progress_size();
    writer.inner_mut().reserve(size + size / 16 + 4096);
    let metadata = writer.close()?;

    let file = Bytes::from(file);
    let chunk_of = |(index, leaf)| {
        let column = metadata.row_group(0).column(index);
        let written = Written {
            column,
            rows: places.len() as u64,
            column_index: metadata.column_index().map(|index_of| &index_of[0][index]),
            offset_index: metadata.offset_index().map(|index_of| &index_of[0][index]),
            bloom_filter: Sbbf::read_from_column_chunk(column, &file)?,
            has_nan: has_nan[index],
        };
        written.into_chunk(leaf, &file)
    };
    leaves.iter().enumerate().map(chunk_of).collect()
}

/// The leaves of a gathered array, which has no items outside its rows.
fn leaf_arrays(array: &ArrayRef) -> Vec<ArrayRef> {
    match array.data_type() {
        DataType::List(_) => leaf_arrays(array.as_list::<i32>().values()),
        DataType::LargeList(_) => leaf_arrays(array.as_list::<i64>().values()),
        DataType::FixedSizeList(..) => leaf_arrays(array.as_fixed_size_list().values()),
        DataType::Map(..) => array
            .as_map()
            .entries()
            .columns()
            .iter()
            .flat_map(leaf_arrays)
            .collect(),
        DataType::Struct(_) => array
            .as_struct()
            .columns()
            .iter()
            .flat_map(leaf_arrays)
            .collect(),
        _ => vec![Arc::clone(array)],
    }
}

/// parquet leaves NaNs out of its bounds and does not say so.
fn holds_nan(values: &dyn Array) -> bool {
    macro_rules! search {
        ($type:ty) => {{
            let floats = values.as_primitive::<$type>();
            // The first test vectorises, and the second leaves out NULLs.
            floats
                .values()
                .iter()
                .fold(false, |found, value| found | value.is_nan())
                && floats.iter().flatten().any(|value| value.is_nan())
        }};
    }
    match values.data_type() {
        DataType::Float16 => search!(Float16Type),
        DataType::Float32 => search!(Float32Type),
        DataType::Float64 => search!(Float64Type),
        _ => false,
    }
}

/// `values` are the first of the chunk's, which are `scale` times as many.
fn wants_dictionary(layout: &Layout, leaf: &Leaf, values: &ArrayRef, scale: f64) -> Result<bool> {
    if leaf.dictionary != DictionaryUse::WhereItPays || values.data_type().is_null() {
        return Ok(leaf.dictionary == DictionaryUse::Always);
    }
    let drawn = draws(values.len()).filter(|place| values.is_valid(*place));
    let drawn = UInt32Array::from_iter_values(drawn.map(|place| place as u32));
    let drawn = take(values, &drawn, None)?;
    let mut hashes = vec![0; drawn.len()];
    create_hashes([&drawn], &RandomState::default(), &mut hashes)?;
    let mean_size = || weight_of(&drawn) / drawn.len().max(1) as u64;
    let drawn = Drawn {
        hashes,
        value_size: leaf.value_size().map_or_else(mean_size, |size| size as u64),
        among: values.len() - values.null_count(),
        scale,
    };
    Ok(drawn.wants_dictionary(layout, leaf))
}
