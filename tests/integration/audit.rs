//! Checks a file's statistics, page index and Bloom filters against its own data. The right
//! bounds are those that parquet's writer finds for the same values.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parquet::basic::{LogicalType, Type};
use parquet::bloom_filter::Sbbf;
use parquet::column::reader::{get_column_reader, get_typed_column_reader};
use parquet::column::writer::{get_column_writer, get_typed_column_writer};
use parquet::data_type::*;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use crate::support::footer;

type Bounds = Option<(Vec<u8>, Vec<u8>)>;

/// `truncate` is the length that the write was told to cut bounds to.
pub fn audit(path: &Path, truncate: usize) {
    let footer = footer(path);
    for (group, row_group) in footer.row_groups().iter().enumerate() {
        let mut end = row_group.column(0).byte_range().0;
        for (leaf, column) in row_group.columns().iter().enumerate() {
            assert_eq!(
                column.byte_range().0,
                end,
                "chunks follow each other in schema order"
            );
            end += column.byte_range().1;
            let chunk = Chunk {
                file: File::open(path).unwrap(),
                column,
                rows: row_group.num_rows(),
                bounds: footer
                    .column_index()
                    .map_or(&ColumnIndexMetaData::NONE, |index| &index[group][leaf]),
                pages: &footer.offset_index().unwrap()[group][leaf],
                truncate,
            };
            match column.column_type() {
                Type::BOOLEAN => chunk.audit::<BoolType>(),
                Type::INT32 => chunk.audit::<Int32Type>(),
                Type::INT64 => chunk.audit::<Int64Type>(),
                Type::INT96 => chunk.audit::<Int96Type>(),
                Type::FLOAT => chunk.audit::<FloatType>(),
                Type::DOUBLE => chunk.audit::<DoubleType>(),
                Type::BYTE_ARRAY => chunk.audit::<ByteArrayType>(),
                Type::FIXED_LEN_BYTE_ARRAY => chunk.audit::<FixedLenByteArrayType>(),
            }
        }
    }
}

struct Chunk<'a> {
    file: File,
    column: &'a ColumnChunkMetaData,
    rows: i64,
    bounds: &'a ColumnIndexMetaData,
    pages: &'a OffsetIndexMetaData,
    truncate: usize,
}

impl Chunk<'_> {
    fn audit<T: DataType>(self) {
        let (descr, locations) = (self.column.column_descr_ptr(), self.pages.page_locations());
        let name = descr.path().string();
        let filter = Sbbf::read_from_column_chunk(self.column, &self.file).unwrap();
        // Given the locations, the reader finds each page by the offset index.
        let pages = SerializedPageReader::new(
            Arc::new(self.file),
            self.column,
            self.rows as usize,
            Some(locations.clone()),
        );
        let mut reader = get_typed_column_reader::<T>(get_column_reader(
            descr.clone(),
            Box::new(pages.unwrap()),
        ));

        let (mut all, mut entries) = (Vec::new(), 0);
        for (page, location) in locations.iter().enumerate() {
            let rows = locations
                .get(page + 1)
                .map_or(self.rows, |next| next.first_row_index)
                - location.first_row_index;
            let mut values = Vec::new();
            let (read, _, levels) = reader
                .read_records(
                    rows as usize,
                    Some(&mut Vec::new()),
                    Some(&mut Vec::new()),
                    &mut values,
                )
                .unwrap();
            assert_eq!(read as i64, rows, "{name}");
            if let Some((nulls, bounds)) = index_entry(self.bounds, page) {
                assert!(
                    !values.iter().any(|value| is_nan(&descr, value.as_bytes())),
                    "{name}: a page with a NaN has bounds"
                );
                assert_eq!(nulls as usize, levels - values.len(), "{name}, page {page}");
                assert_eq!(
                    bounds,
                    true_bounds::<T>(&descr, &values, self.truncate),
                    "{name}, page {page}"
                );
            }
            entries += levels;
            all.extend(values);
        }
        assert_eq!(entries as i64, self.column.num_values(), "{name}");
        assert!(
            filter.is_none_or(|filter| all.iter().all(|value| filter.check(value))),
            "{name}: the filter misses a value"
        );
        if let Some(statistics) = self.column.statistics() {
            assert_eq!(
                statistics.null_count_opt(),
                Some((entries - all.len()) as u64),
                "{name}"
            );
            let found = statistics
                .min_bytes_opt()
                .zip(statistics.max_bytes_opt())
                .map(|(min, max)| (min.to_vec(), max.to_vec()));
            let has_nan = all.iter().any(|value| is_nan(&descr, value.as_bytes()));
            // A NaN under a NULL list may cost a chunk its bounds, which is safe.
            let may_hide_nan =
                is_float(&descr) && descr.path().parts().len() > 1 && found.is_none();
            assert_eq!(
                found,
                true_bounds::<T>(&descr, &all, self.truncate).filter(|_| !has_nan && !may_hide_nan),
                "{name}"
            );
        }
    }
}

/// A page's NULLs and bounds, if the chunk has a column index.
pub fn index_entry(index: &ColumnIndexMetaData, page: usize) -> Option<(i64, Bounds)> {
    macro_rules! entry {
        ($index:ident) => {{
            let bounds = $index.min_value(page).zip($index.max_value(page));
            Some((
                $index.null_count(page).unwrap(),
                bounds.map(|(min, max)| (min.as_bytes().to_vec(), max.as_bytes().to_vec())),
            ))
        }};
    }
    match index {
        ColumnIndexMetaData::BOOLEAN(index) => entry!(index),
        ColumnIndexMetaData::INT32(index) => entry!(index),
        ColumnIndexMetaData::INT64(index) => entry!(index),
        ColumnIndexMetaData::FLOAT(index) => entry!(index),
        ColumnIndexMetaData::DOUBLE(index) => entry!(index),
        ColumnIndexMetaData::BYTE_ARRAY(index)
        | ColumnIndexMetaData::FIXED_LEN_BYTE_ARRAY(index) => entry!(index),
        ColumnIndexMetaData::NONE | ColumnIndexMetaData::INT96(_) => None,
    }
}

fn is_float(descr: &ColumnDescriptor) -> bool {
    matches!(descr.physical_type(), Type::FLOAT | Type::DOUBLE)
        || descr.logical_type_ref() == Some(&LogicalType::Float16)
}

fn is_nan(descr: &ColumnDescriptor, bytes: &[u8]) -> bool {
    is_float(descr)
        && match bytes.len() {
            2 => u16::from_le_bytes(bytes.try_into().unwrap()) & 0x7fff > 0x7c00,
            4 => f32::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
            _ => f64::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
        }
}

fn true_bounds<T: DataType>(descr: &ColumnDescPtr, values: &[T::T], truncate: usize) -> Bounds {
    let flat = Arc::new(ColumnDescriptor::new(
        descr.self_type_ptr(),
        0,
        0,
        descr.path().clone(),
    ));
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_truncate_length(Some(truncate));
    let mut sink = TrackedWrite::new(std::io::sink());
    let writer = get_column_writer(
        flat,
        Arc::new(properties.build()),
        Box::new(SerializedPageWriter::new(&mut sink)),
    );
    let mut writer = get_typed_column_writer::<T>(writer);
    writer.write_batch(values, None, None).unwrap();
    let closed = writer.close().unwrap().metadata;
    let statistics = closed.statistics()?;
    Some((
        statistics.min_bytes_opt()?.to_vec(),
        statistics.max_bytes_opt()?.to_vec(),
    ))
}
