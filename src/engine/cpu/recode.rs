//! Encodes several chunks again as one, where their pages cannot simply follow each other.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::Type;
use parquet::column::reader::{get_column_reader, get_typed_column_reader};
use parquet::column::writer::{ColumnWriter, get_column_writer, get_typed_column_writer_mut};
use parquet::data_type::{
    BoolType, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type,
    Int64Type, Int96Type,
};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::written::Written;
use crate::format::{Bounds, Chunk, Layout, Leaf};

const ENTRIES_PER_STEP: u64 = 1 << 16;

pub fn recode(
    layout: &Layout,
    leaf: &Leaf,
    chunks: Vec<Chunk>,
    with_dictionary: bool,
) -> Result<Chunk> {
    let entries = chunks.iter().map(|chunk| chunk.meta.entries).sum();
    let has_nan = chunks
        .iter()
        .any(|chunk| chunk.meta.bounds == Bounds::Unknown);
    let properties =
        Arc::new(layout.writer_properties([(leaf, with_dictionary, entries)].into_iter()));
    let mut file = TrackedWrite::new(Vec::new());
    let pages = Box::new(SerializedPageWriter::new(&mut file));
    let mut writer = get_column_writer(Arc::clone(&leaf.descr), properties, pages);
    let copy = match leaf.descr.physical_type() {
        Type::BOOLEAN => copy::<BoolType>,
        Type::INT32 => copy::<Int32Type>,
        Type::INT64 => copy::<Int64Type>,
        Type::INT96 => copy::<Int96Type>,
        Type::FLOAT => copy::<FloatType>,
        Type::DOUBLE => copy::<DoubleType>,
        Type::BYTE_ARRAY => copy::<ByteArrayType>,
        Type::FIXED_LEN_BYTE_ARRAY => copy::<FixedLenByteArrayType>,
    };
    for chunk in chunks {
        copy(leaf, chunk, &mut writer)?;
    }
    let closed = writer.close()?;
    let written = Written {
        column: &closed.metadata,
        rows: closed.rows_written,
        column_index: closed.column_index.as_ref(),
        offset_index: closed.offset_index.as_ref(),
        bloom_filter: closed.bloom_filter,
        has_nan,
    };
    written.into_chunk(leaf, &file.into_inner()?.into())
}

fn copy<T: DataType>(leaf: &Leaf, mut chunk: Chunk, writer: &mut ColumnWriter<'_>) -> Result<()> {
    let rows: u64 = chunk
        .meta
        .pages
        .iter()
        .map(|page| u64::from(page.rows))
        .sum();
    let rows_per_step = (ENTRIES_PER_STEP * rows / chunk.meta.entries).max(1) as usize;
    let bytes = Bytes::from(chunk.take_bytes().collect::<Vec<_>>().concat());
    let pages = SerializedPageReader::new(
        Arc::new(bytes),
        &chunk.meta.describe(leaf, 0)?,
        rows as usize,
        None,
    )?;
    let mut reader =
        get_typed_column_reader::<T>(get_column_reader(Arc::clone(&leaf.descr), Box::new(pages)));
    loop {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let (read, ..) = reader.read_records(
            rows_per_step,
            Some(&mut definitions),
            Some(&mut repetitions),
            &mut values,
        )?;
        if read == 0 {
            return Ok(());
        }
        let [definitions, repetitions] =
            [&definitions, &repetitions].map(|levels| Some(&levels[..]).filter(|l| !l.is_empty()));
        get_typed_column_writer_mut::<T>(writer).write_batch(&values, definitions, repetitions)?;
    }
}
