//! Numbers the partition keys of a write, and names their directories. Text is made once a key.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, MAX_INLINE_VIEW_LEN, UInt32Array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, Date32Type, Date64Type, Field};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::arrow::temporal_conversions::{MILLISECONDS_IN_DAY, as_date};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err, plan_err};
use hashbrown::HashMap;
use object_store::path::PathPart;
use parking_lot::RwLock;

use super::WriteSpec;
use crate::engine::cast_exactly;

const NULL_MARKER: &str = "__HIVE_DEFAULT_PARTITION__";
/// What file systems allow in a name.
const LONGEST_NAME: usize = 255;
/// In place of the id of a key that is not known yet.
const NEW: u32 = u32::MAX;

fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => value_type(values),
        other => other,
    }
}

pub fn check_type(field: &Field) -> Result<()> {
    use DataType::*;
    let name = field.name();
    let fix = match value_type(field.data_type()) {
        Boolean | Date32 | Date64 | Utf8 | LargeUtf8 | Utf8View => return Ok(()),
        number if number.is_integer() || number.is_floating() => return Ok(()),
        Timestamp(..) => format!("CAST({name} AS DATE) or CAST({name} AS VARCHAR)"),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => format!("encode({name}, 'hex')"),
        nested if nested.is_nested() => "one of its fields or items".to_string(),
        _ => format!("CAST({name} AS VARCHAR)"),
    };
    plan_err!(
        "cannot partition by '{name}', which is {}; partition by {fix} instead",
        field.data_type()
    )
}

/// Whether values that sort apart can share a directory: NaNs, and the times of a day.
pub fn merges_values(data_type: &DataType) -> bool {
    matches!(value_type(data_type), DataType::Date64) || value_type(data_type).is_floating()
}

pub struct Key {
    /// Escaped, and relative to the target.
    pub directory: String,
    pub values: Vec<ScalarValue>,
}

pub struct KeyTable {
    columns: Vec<(String, DataType)>,
    converter: RowConverter,
    max_keys: usize,
    known: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    by_bytes: HashMap<Box<[u8]>, u32>,
    /// Keys of one column whose values fit in a number, which is much the faster to look up.
    by_word: HashMap<u128, u32>,
    by_directory: HashMap<String, u32>,
    keys: Vec<Arc<Key>>,
}

impl KeyTable {
    pub fn new(spec: &WriteSpec) -> Result<Self> {
        let fields = spec
            .key_columns
            .iter()
            .map(|index| spec.schema.field(*index));
        let columns: Vec<_> = fields
            .map(|field| (field.name().clone(), value_type(field.data_type()).clone()))
            .collect();
        let converter = RowConverter::new(
            columns
                .iter()
                .map(|(_, data_type)| SortField::new(data_type.clone()))
                .collect(),
        )?;
        let mut known = Known::default();
        if columns.is_empty() {
            known.keys.push(Arc::new(Key {
                directory: String::new(),
                values: Vec::new(),
            }));
        }
        Ok(Self {
            columns,
            converter,
            max_keys: spec.options.max_keys,
            known: RwLock::new(known),
        })
    }

    pub fn len(&self) -> usize {
        self.known.read().keys.len()
    }

    pub fn get(&self, id: usize) -> Arc<Key> {
        Arc::clone(&self.known.read().keys[id])
    }

    /// The key id of each of `rows` rows.
    pub fn assign(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        if self.columns.is_empty() {
            return Ok(vec![0; rows]);
        }
        let columns = columns
            .iter()
            .zip(&self.columns)
            .map(|(column, (_, to))| cast_exactly(column, to).map(whole_days));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        match &columns[..] {
            [column] if column.null_count() == 0 => {
                let data = column.to_data();
                match column.data_type().primitive_width() {
                    Some(1) => self.assign_words(&columns, &data.buffer::<u8>(0)[..rows]),
                    Some(2) => self.assign_words(&columns, &data.buffer::<u16>(0)[..rows]),
                    Some(4) => self.assign_words(&columns, &data.buffer::<u32>(0)[..rows]),
                    Some(8) => self.assign_words(&columns, &data.buffer::<u64>(0)[..rows]),
                    _ => match column.as_string_view_opt().map(|text| text.views()) {
                        Some(views)
                            if views.iter().all(|view| *view as u32 <= MAX_INLINE_VIEW_LEN) =>
                        {
                            self.assign_words(&columns, views)
                        }
                        _ => self.assign_bytes(&columns),
                    },
                }
            }
            _ => self.assign_bytes(&columns),
        }
    }

    /// Rows with equal `words` have equal values in `columns`.
    fn assign_words<T: Copy + Into<u128>>(
        &self,
        columns: &[ArrayRef],
        words: &[T],
    ) -> Result<Vec<u32>> {
        let known = self.known.read();
        let id_of = |word: &T| known.by_word.get(&(*word).into()).copied().unwrap_or(NEW);
        let mut ids: Vec<_> = words.iter().map(id_of).collect();
        drop(known);
        if ids.contains(&NEW) {
            let new = (0..).zip(&ids).filter(|(_, id)| **id == NEW);
            let new = UInt32Array::from_iter_values(new.map(|(row, _)| row));
            let found = self.assign_bytes(&take_arrays(columns, &new, None)?)?;
            let mut known = self.known.write();
            for (row, id) in new.values().iter().zip(found) {
                ids[*row as usize] = id;
                known.by_word.insert(words[*row as usize].into(), id);
            }
        }
        Ok(ids)
    }

    fn assign_bytes(&self, columns: &[ArrayRef]) -> Result<Vec<u32>> {
        let encoded = self.converter.convert_columns(columns)?;

        let known = self.known.read();
        let mut ids: Vec<_> = encoded
            .iter()
            .map(|row| known.by_bytes.get(row.data()).copied().unwrap_or(NEW))
            .collect();
        drop(known);
        if ids.contains(&NEW) {
            let mut known = self.known.write();
            for (row, id) in ids.iter_mut().enumerate().filter(|(_, id)| **id == NEW) {
                let bytes = encoded.row(row).data();
                *id = match known.by_bytes.get(bytes) {
                    Some(id) => *id,
                    None => self.insert(&mut known, bytes, self.key_at(columns, row)?)?,
                };
            }
        }
        Ok(ids)
    }

    fn insert(&self, known: &mut Known, bytes: &[u8], key: Key) -> Result<u32> {
        let next = known.keys.len() as u32;
        let id = *known.by_directory.entry_ref(&key.directory).or_insert(next);
        if id == next {
            if known.keys.len() == self.max_keys {
                let names: Vec<_> = self.columns.iter().map(|(name, _)| name.as_str()).collect();
                return exec_err!(
                    "({}) has more than {} distinct values, and each would be a directory; \
                     partition by something coarser, or raise gpu.max_keys",
                    names.join(", "),
                    self.max_keys
                );
            }
            known.keys.push(Arc::new(key));
        }
        known.by_bytes.insert(bytes.into(), id);
        Ok(id)
    }

    fn key_at(&self, columns: &[ArrayRef], row: usize) -> Result<Key> {
        let values = columns
            .iter()
            .map(|column| ScalarValue::try_from_array(column, row))
            .collect::<Result<Vec<_>>>()?;
        let names = self
            .columns
            .iter()
            .zip(&values)
            .map(|((column, _), value)| directory_name(column, value));
        Ok(Key {
            directory: names.collect::<Result<Vec<_>>>()?.join("/"),
            values,
        })
    }
}

/// Keeps the table of keys from growing with every millisecond of a day.
fn whole_days(column: ArrayRef) -> ArrayRef {
    match column.as_primitive_opt::<Date64Type>() {
        Some(dates) => {
            Arc::new(dates.unary::<_, Date64Type>(|millis| millis - millis % MILLISECONDS_IN_DAY))
        }
        None => column,
    }
}

pub fn directory_name(column: &str, value: &ScalarValue) -> Result<String> {
    let date = |days: i64| {
        let date = i32::try_from(days)
            .ok()
            .and_then(|days| as_date::<Date32Type>(days.into()));
        date.ok_or_else(|| {
            exec_datafusion_err!(
                "partition column '{column}' has a date out of range: {days} days from 1970"
            )
        })
    };
    let text = match value {
        null if null.is_null() => NULL_MARKER.to_string(),
        ScalarValue::Date32(Some(days)) => date((*days).into())?.to_string(),
        ScalarValue::Date64(Some(millis)) => date(millis / MILLISECONDS_IN_DAY)?.to_string(),
        ScalarValue::Float16(Some(number)) => number.to_string(),
        ScalarValue::Float32(Some(number)) => number.to_string(),
        ScalarValue::Float64(Some(number)) => number.to_string(),
        marker if marker.try_as_str() == Some(Some(NULL_MARKER)) => {
            return exec_err!(
                "partition column '{column}' has the value '{NULL_MARKER}', which would be read back as NULL"
            );
        }
        other => other.to_string(),
    };
    let name = PathPart::from(format!("{column}={text}"))
        .as_ref()
        .to_string();
    if name.len() > LONGEST_NAME {
        let start: String = text.chars().take(LONGEST_NAME).collect();
        return exec_err!(
            "partition column '{column}' has the value '{start}', whose directory name would be {} bytes; the limit is {LONGEST_NAME}",
            name.len()
        );
    }
    Ok(name)
}
