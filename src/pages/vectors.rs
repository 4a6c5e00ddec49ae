//! Decodes lists of numbers on the host, with one copy of each value.
//!
//! parquet's Arrow reader unpacks two levels for every number, which takes longer than all the rest.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, ListArray, NullBufferBuilder, make_array};
use datafusion::arrow::buffer::{MutableBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use parquet::errors::Result;
use parquet::schema::types::ColumnDescPtr;

use super::shape::items_of;
use super::{ColumnPages, List, damaged, without_panic};

/// The items of a type that is a list of numbers.
pub fn vector_items(data_type: &DataType) -> Option<&FieldRef> {
    items_of(data_type).filter(|it| it.data_type().is_integer() || it.data_type().is_floating())
}

impl ColumnPages {
    /// Fails on a NULL inside a list, as well as on damage.
    pub fn to_vectors(
        &self,
        rows: &Range<u64>,
        leaf: &ColumnDescPtr,
        items: &FieldRef,
    ) -> Result<ArrayRef> {
        let count = (rows.end - rows.start) as usize;
        let (mut lengths, mut nulls) = (Vec::with_capacity(count), NullBufferBuilder::new(count));
        let pieces = self.walk_lists(rows, |_, list| {
            nulls.append(!matches!(list, List::Null));
            lengths.push(match list {
                List::OfLength(length) => length,
                List::Null => 0,
                List::WithNulls => return damaged("a list holds a NULL"),
            });
            Ok(())
        })?;

        let (plain_size, size) = (self.shape.plain_size, self.shape.stored_size);
        let total = lengths.iter().sum::<usize>();
        let mut values = MutableBuffer::new(total * size);
        let mut put = |bytes: &[u8]| {
            // Parquet has no integers under 32 bits.
            let wide = bytes.as_chunks::<4>().0.iter();
            match size {
                _ if size == plain_size => values.extend_from_slice(bytes),
                1 => values.extend(wide.map(|number| number[0])),
                _ => values.extend(wide.map(|number| i32::from_le_bytes(*number) as i16)),
            }
        };
        let dictionary = self.dictionary.as_deref();
        for piece in pieces {
            without_panic(|| piece.decode(dictionary, (leaf, plain_size), &mut put))?;
        }

        let values = ArrayData::builder(items.data_type().clone())
            .len(total)
            .add_buffer(values.into());
        Ok(Arc::new(ListArray::try_new(
            Arc::clone(items),
            OffsetBuffer::from_lengths(lengths),
            make_array(values.build()?),
            nulls.finish(),
        )?))
    }
}
