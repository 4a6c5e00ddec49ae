//! Written files as rows: the path, the key's columns, and the rows and bytes.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, StringArray, UInt64Array, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, UInt64Type};
use datafusion::common::{Result, ScalarValue};

use crate::engine::cast_exactly;
use crate::sink::WrittenFile;

pub fn file_fields(schema: &Schema, key_names: &[String]) -> Result<Vec<Field>> {
    let mut fields = vec![Field::new("path", DataType::Utf8, false)];
    for name in key_names {
        fields.push(Field::new(
            name,
            schema.field_with_name(name)?.data_type().clone(),
            true,
        ));
    }
    fields.extend(["rows", "bytes"].map(|name| Field::new(name, DataType::UInt64, false)));
    Ok(fields)
}

pub fn files_as_columns(files: &[WrittenFile], keys: &[FieldRef]) -> Result<Vec<ArrayRef>> {
    let paths = StringArray::from_iter_values(files.iter().map(|file| &file.path));
    let mut columns: Vec<ArrayRef> = vec![Arc::new(paths)];
    for (index, key) in keys.iter().enumerate() {
        let values = files.iter().map(|file| file.key[index].clone());
        columns.push(match files {
            [] => new_empty_array(key.data_type()),
            _ => cast_exactly(&ScalarValue::iter_to_array(values)?, key.data_type())?,
        });
    }
    let counts = |count: fn(&WrittenFile) -> u64| {
        Arc::new(UInt64Array::from_iter_values(files.iter().map(count))) as ArrayRef
    };
    columns.extend([counts(|file| file.rows), counts(|file| file.bytes)]);
    Ok(columns)
}

pub fn file_in_row(columns: &[ArrayRef], row: usize) -> Result<WrittenFile> {
    let keys = &columns[1..columns.len() - 2];
    let count = |from_end: usize| {
        columns[columns.len() - from_end]
            .as_primitive::<UInt64Type>()
            .value(row)
    };
    Ok(WrittenFile {
        path: columns[0].as_string::<i32>().value(row).into(),
        key: keys
            .iter()
            .map(|key| ScalarValue::try_from_array(key, row))
            .collect::<Result<_>>()?,
        rows: count(2),
        bytes: count(1),
    })
}
