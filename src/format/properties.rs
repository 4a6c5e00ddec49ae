//! Checks the `format.*` options, and resolves them for each leaf column.

use std::collections::HashMap;

use datafusion::common::config::{ParquetColumnOptions, ParquetOptions};
use datafusion::common::{Result, config_err};
use parquet::basic::{Encoding, Type};
use parquet::file::properties::{WriterPropertiesBuilder, WriterVersion};
use parquet::schema::types::ColumnDescriptor;

/// Refuses what parquet's builder would panic on or DataFusion would ignore.
pub fn builder(options: &ParquetOptions) -> Result<WriterPropertiesBuilder> {
    let chunking = &options.content_defined_chunking;
    for (name, value) in [
        ("max_row_group_size", Some(options.max_row_group_size)),
        ("write_batch_size", Some(options.write_batch_size)),
        ("data_pagesize_limit", Some(options.data_pagesize_limit)),
        (
            "data_page_row_count_limit",
            Some(options.data_page_row_count_limit),
        ),
        (
            "statistics_truncate_length",
            options.statistics_truncate_length,
        ),
        (
            "column_index_truncate_length",
            options.column_index_truncate_length,
        ),
        (
            "bloom_filter_ndv",
            options.bloom_filter_ndv.map(|ndv| ndv as usize),
        ),
        (
            "content_defined_chunking.min_chunk_size",
            chunking.enabled.then_some(chunking.min_chunk_size),
        ),
    ] {
        if value == Some(0) {
            return config_err!("format.{name} must be above 0");
        }
    }
    if chunking.enabled && chunking.max_chunk_size <= chunking.min_chunk_size {
        return config_err!(
            "format.content_defined_chunking.max_chunk_size must be above min_chunk_size"
        );
    }
    if let Some(fpp) = options
        .bloom_filter_fpp
        .filter(|fpp| !(*fpp > 0.0 && *fpp < 1.0))
    {
        return config_err!("format.bloom_filter_fpp must lie between 0 and 1, and is {fpp}");
    }

    let mut options = options.clone();
    for text in [
        &mut options.compression,
        &mut options.encoding,
        &mut options.statistics_enabled,
    ]
    .into_iter()
    .flatten()
    {
        *text = text.to_lowercase().replace(' ', "");
    }
    match options.statistics_enabled.as_deref() {
        None | Some("none" | "chunk" | "page") => {}
        Some(other) => {
            return config_err!(
                "format.statistics_enabled takes none, chunk or page, not '{other}'"
            );
        }
    }
    if let Some(name @ ("plain_dictionary" | "rle_dictionary")) = options.encoding.as_deref() {
        return config_err!(
            "format.encoding cannot be {name}: set format.dictionary_enabled instead"
        );
    }
    match options.compression.as_deref() {
        Some("zstd") => options.compression = Some("zstd(3)".into()),
        Some(text) if text.contains('(') && !text.ends_with(')') => {
            return config_err!(
                "format.compression cannot be '{text}': give the level as in zstd(3)"
            );
        }
        _ => {}
    }
    options.into_writer_properties_builder()
}

/// Whether `name` is a leaf's path or the path of a column that contains it.
/// SQL lowers the case of option names, so case only counts when `exact` is set.
pub fn names_leaf(name: &str, leaf: &ColumnDescriptor, exact: bool) -> bool {
    let parts = leaf.path().parts();
    (1..=parts.len())
        .map(|depth| parts[..depth].join("."))
        .any(|path| path == name || !exact && path.to_lowercase() == name.to_lowercase())
}

/// The global options with those for `leaf` on top, and whether the latter ask for a dictionary.
pub fn for_leaf(
    global: &ParquetOptions,
    columns: &HashMap<&String, (&ParquetColumnOptions, bool)>,
    leaf: &ColumnDescriptor,
) -> (ParquetOptions, bool) {
    let mut matching: Vec<_> = columns
        .iter()
        .filter(|(name, (_, exact))| names_leaf(name, leaf, *exact))
        .collect();
    matching.sort_by_key(|(name, _)| name.len());
    let (mut options, mut wants_dictionary) = (global.clone(), false);
    for (_, (column, _)) in matching {
        wants_dictionary = column.dictionary_enabled.unwrap_or(wants_dictionary);
        options.dictionary_enabled = column.dictionary_enabled.or(options.dictionary_enabled);
        options.compression = column.compression.clone().or(options.compression);
        options.encoding = column.encoding.clone().or(options.encoding);
        options.statistics_enabled = column
            .statistics_enabled
            .clone()
            .or(options.statistics_enabled);
        options.bloom_filter_fpp = column.bloom_filter_fpp.or(options.bloom_filter_fpp);
        options.bloom_filter_ndv = column.bloom_filter_ndv.or(options.bloom_filter_ndv);
        options.bloom_filter_on_write = column
            .bloom_filter_enabled
            .unwrap_or(options.bloom_filter_on_write);
        if column.bloom_filter_enabled == Some(false) {
            // Either would switch the filter on again.
            (options.bloom_filter_fpp, options.bloom_filter_ndv) = (None, None);
        }
    }
    (options, wants_dictionary)
}

/// The encodings that fit a type, the default first.
pub fn encodings_for(physical: Type, version: WriterVersion) -> Vec<Encoding> {
    use Encoding::*;
    let mut encodings = match physical {
        Type::BOOLEAN => vec![RLE, PLAIN],
        Type::INT32 | Type::INT64 => vec![DELTA_BINARY_PACKED, PLAIN, BYTE_STREAM_SPLIT],
        Type::FLOAT | Type::DOUBLE => vec![PLAIN, BYTE_STREAM_SPLIT],
        Type::BYTE_ARRAY => vec![DELTA_BYTE_ARRAY, PLAIN, DELTA_LENGTH_BYTE_ARRAY],
        Type::FIXED_LEN_BYTE_ARRAY => vec![DELTA_BYTE_ARRAY, PLAIN, BYTE_STREAM_SPLIT],
        Type::INT96 => vec![PLAIN],
    };
    if version == WriterVersion::PARQUET_1_0 {
        encodings.sort_by_key(|encoding| *encoding != PLAIN);
    }
    encodings
}
