//! A page's values on the host: PLAIN ones where they lie, and others by parquet's decoders.

use parquet::basic::Encoding;
use parquet::data_type::{AsBytes, DataType, FixedLenByteArrayType, Int32Type, Int64Type};
use parquet::encodings::decoding::get_decoder;
use parquet::encodings::rle::RleDecoder;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescPtr;

use super::{Page, Piece, Values};

/// Values that are decoded at once, and are still in the cache when they are copied.
const BATCH: usize = 1 << 15;

type Put<'a> = &'a mut dyn FnMut(&[u8]);

impl Piece<'_> {
    /// Hands the values to `put` in order, as little-endian numbers of `size` bytes.
    pub fn decode(
        &self,
        dictionary: Option<&Page>,
        (leaf, size): (&ColumnDescPtr, usize),
        put: Put,
    ) -> Result<()> {
        let encoding = match (&self.page.values, dictionary, size) {
            (Values::Plain { at }, ..) => {
                put(&self.page.data[at + self.values.start * size..at + self.values.end * size]);
                return Ok(());
            }
            (Values::Indices(_), Some(entries), 2) => return look_up::<2>(self, entries, put),
            (Values::Indices(_), Some(entries), 4) => return look_up::<4>(self, entries, put),
            (Values::Indices(_), Some(entries), 8) => return look_up::<8>(self, entries, put),
            (Values::Split { .. }, ..) => Encoding::BYTE_STREAM_SPLIT,
            (Values::Deltas(_), ..) => Encoding::DELTA_BINARY_PACKED,
            (Values::Suffixes { .. }, ..) => Encoding::DELTA_BYTE_ARRAY,
            _ => return Err(ParquetError::General("a page holds no numbers".into())),
        };
        // Only the bits matter, so floats are read as integers.
        match size {
            4 => unpack::<Int32Type>(self, leaf, encoding, put),
            8 => unpack::<Int64Type>(self, leaf, encoding, put),
            _ => unpack::<FixedLenByteArrayType>(self, leaf, encoding, put),
        }
    }
}

fn look_up<const SIZE: usize>(piece: &Piece, dictionary: &Page, put: Put) -> Result<()>
where
    [u8; SIZE]: Default,
{
    let Page {
        data, values_at, ..
    } = piece.page;
    let (entries, _) =
        dictionary.data[..dictionary.value_count as usize * SIZE].as_chunks::<SIZE>();
    let mut indices = RleDecoder::new(data[*values_at]);
    indices.set_data(data.slice(values_at + 1..))?;
    let read = |batch: &mut [_]| indices.get_batch_with_dict(entries, batch, batch.len());
    in_batches(piece, read, |batch| put(batch.as_flattened()))
}

fn unpack<T: DataType>(
    piece: &Piece,
    leaf: &ColumnDescPtr,
    encoding: Encoding,
    put: Put,
) -> Result<()> {
    let Page {
        data,
        values_at,
        value_count,
        ..
    } = piece.page;
    let mut decoder = get_decoder::<T>(leaf.clone(), encoding)?;
    decoder.set_data(data.slice(*values_at..), *value_count as usize)?;
    let mut bytes = Vec::new();
    let flatten = |batch: &[T::T]| {
        bytes.clear();
        batch
            .iter()
            .for_each(|value| bytes.extend_from_slice(value.as_bytes()));
        put(&bytes);
    };
    in_batches(piece, |batch| decoder.get(batch), flatten)
}

/// Reads from the page's start, and passes on the values of the piece.
fn in_batches<T: Clone + Default>(
    piece: &Piece,
    mut read: impl FnMut(&mut [T]) -> Result<usize>,
    mut pass_on: impl FnMut(&[T]),
) -> Result<()> {
    let mut buffer = vec![T::default(); BATCH.min(piece.values.end)];
    for start in (0..piece.values.end).step_by(BATCH) {
        let batch = &mut buffer[..BATCH.min(piece.values.end - start)];
        if read(batch)? != batch.len() {
            return Err(ParquetError::EOF("a page has too few values".into()));
        }
        pass_on(
            batch
                .get(piece.values.start.saturating_sub(start)..)
                .unwrap_or_default(),
        );
    }
    Ok(())
}
