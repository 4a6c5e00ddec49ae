//! Refuses to add files that do not fit the dataset they would join. One file stands for it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use object_store::ObjectStoreExt;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use tokio::runtime::Handle;

use super::WriteSpec;
use crate::format::child_fields;
use crate::store::{self, ExistingFile, Target, WriteMode};

const ADVICE: &str =
    "make the query match, write elsewhere, or replace the dataset with gpu.write_mode 'overwrite'";

/// Blocks on the store.
pub fn check(spec: &WriteSpec, target: &Target, runtime: &Handle) -> Result<()> {
    if target.single_file
        || !matches!(
            spec.options.write_mode,
            WriteMode::Append | WriteMode::OverwritePartitions
        )
    {
        return Ok(());
    }
    let Some(existing) = store::sample_file(target, runtime)? else {
        return Ok(());
    };
    let path = &existing.path;
    if existing.key_names != target.key_names {
        let (theirs, ours) = (existing.key_names.join(", "), target.key_names.join(", "));
        return exec_err!(
            "the dataset is partitioned by ({theirs}), as in {path}, and this write by ({ours}); {ADVICE}"
        );
    }
    let footer = runtime.block_on(read_footer(target, &existing));
    let footer = footer.map_err(|error| {
        exec_datafusion_err!(
            "cannot read {path} to check that this write fits the dataset: {error}"
        )
    })?;
    // Without the Arrow hints, types that Parquet stores alike compare equal.
    let theirs = parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None)?;
    match misfit(&theirs, &parquet_to_arrow_schema(&spec.layout.descr, None)?) {
        Some(reason) => {
            exec_err!("this write does not fit the dataset, as {path} has it: {reason}; {ADVICE}")
        }
        None => Ok(()),
    }
}

async fn read_footer(target: &Target, file: &ExistingFile) -> Result<ParquetMetaData> {
    let (store, mut reader, mut wanted) = (
        Arc::clone(&target.store),
        ParquetMetaDataReader::new(),
        64 << 10,
    );
    loop {
        let tail = store
            .get_range(
                &file.path,
                file.size.saturating_sub(wanted as u64)..file.size,
            )
            .await?;
        match reader.try_parse_sized(&tail, file.size) {
            Err(ParquetError::NeedMoreData(needed)) if needed > wanted => wanted = needed,
            outcome => return Ok(outcome.and_then(|()| reader.finish())?),
        }
    }
}

fn misfit(theirs: &Schema, ours: &Schema) -> Option<String> {
    let find = |schema: &Schema, field: &Field| {
        schema
            .fields()
            .find(field.name())
            .map(|(_, found)| Arc::clone(found))
    };
    for field in ours.fields() {
        match (find(theirs, field), field.name()) {
            (Some(old), name) if !same_type(old.data_type(), field.data_type()) => {
                return Some(format!(
                    "column '{name}' is {} there and {} here",
                    old.data_type(),
                    field.data_type()
                ));
            }
            (None, name) if !field.is_nullable() => {
                return Some(format!(
                    "the new column '{name}' is NOT NULL, and the old rows have no value for it"
                ));
            }
            _ => {}
        }
    }
    if ours
        .fields()
        .iter()
        .all(|field| find(theirs, field).is_none())
    {
        return Some("they have no column in common".into());
    }
    let missing = theirs
        .fields()
        .iter()
        .find(|field| !field.is_nullable() && find(ours, field).is_none())?;
    Some(format!(
        "its column '{}' is NOT NULL, and this write has no such column",
        missing.name()
    ))
}

/// Writers differ in what they call a list's item, and in what they declare nullable.
fn same_type(a: &DataType, b: &DataType) -> bool {
    if !a.is_nested() {
        return a == b;
    }
    let (a_children, b_children) = (child_fields(a), child_fields(b));
    let names_count = matches!(a, DataType::Struct(_));
    std::mem::discriminant(a) == std::mem::discriminant(b)
        && a_children.len() == b_children.len()
        && a_children.iter().zip(b_children).all(|(a, b)| {
            (!names_count || a.name() == b.name()) && same_type(a.data_type(), b.data_type())
        })
}
