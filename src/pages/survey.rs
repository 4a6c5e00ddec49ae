//! Walks one decompressed page, checks it, and notes where its levels and values lie.

use std::ops::Range;

use bytes::Bytes;
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::Page as RawPage;
use parquet::errors::Result;
use parquet::util::utf8::check_valid_utf8;

use super::runs::{Cursor, Runs};
use super::{Shape, damaged};
use crate::cuda::Shelf;
use crate::cuda::abi::Suffix;

/// A few bytes can claim any number of values, so tables stop here.
const MOST_ENTRIES: u32 = 1 << 26;
const MOST_JOINED_BYTES: u64 = 1 << 30;

/// Offsets count from the start of the page's data.
pub enum Values {
    /// Fixed-size values, one after the other.
    Plain {
        at: usize,
    },
    Split {
        at: usize,
    },
    Booleans(Runs),
    Indices(Runs),
    Deltas(Runs),
    /// `starts` also has the end of the last string. Each begins with `header_size` other bytes.
    Strings {
        starts: Vec<u32>,
        header_size: u32,
    },
    /// `starts` are those of the values once they are joined.
    Suffixes {
        suffixes: Vec<Suffix>,
        starts: Vec<u32>,
    },
}

pub struct Page {
    pub data: Bytes,
    /// Whether `data` is in pinned memory.
    pub is_shelved: bool,
    /// The rows of the row group that begin here.
    pub rows: Range<u64>,
    /// Whether its first entries belong to the row before those.
    pub continues_row: bool,
    pub entries: u32,
    pub repetitions: Runs,
    pub definitions: Runs,
    /// The number of entries at each level.
    pub by_repetition: Vec<u32>,
    pub by_definition: Vec<u32>,
    pub values: Values,
    /// Where the encoded values start in `data`, with any header of theirs.
    pub values_at: usize,
    pub value_count: u32,
}

impl Page {
    pub fn survey(page: &RawPage, shape: &Shape, first_row: u64) -> Result<Self> {
        let (data, entries) = (page.buffer(), page.num_values());
        if entries > MOST_ENTRIES {
            return damaged("a page has too many values");
        }
        let mut cursor = Cursor { data, at: 0 };
        let (repetition, definition) = match *page {
            RawPage::DictionaryPage { .. } => (Levels::Absent, Levels::Absent),
            RawPage::DataPage {
                rep_level_encoding,
                def_level_encoding,
                ..
            } => (
                Levels::V1(rep_level_encoding),
                Levels::V1(def_level_encoding),
            ),
            RawPage::DataPageV2 {
                rep_levels_byte_len,
                def_levels_byte_len,
                ..
            } => (
                Levels::V2(rep_levels_byte_len),
                Levels::V2(def_levels_byte_len),
            ),
        };
        let (repetitions, by_repetition) =
            repetition.read(&mut cursor, shape.most_repetition(), entries)?;
        let (definitions, by_definition) =
            definition.read(&mut cursor, shape.most_definition(), entries)?;
        let value_count = by_definition[by_definition.len() - 1];
        let encoding = match page.encoding() {
            Encoding::PLAIN | Encoding::PLAIN_DICTIONARY if page.is_dictionary_page() => {
                Encoding::PLAIN
            }
            _ if page.is_dictionary_page() => return damaged("a dictionary is not PLAIN"),
            encoding => encoding,
        };
        let values_at = cursor.at;
        let values = Values::survey(cursor, shape, encoding, value_count)?;
        if shape.is_text && !data.is_ascii() {
            values.check_text(data)?;
        }
        let continues_row = repetitions
            .numbers(data)
            .next()
            .is_some_and(|level| level > 0);
        Ok(Self {
            data: data.clone(),
            is_shelved: false,
            rows: first_row..first_row + u64::from(by_repetition[0]),
            continues_row,
            entries,
            repetitions,
            definitions,
            by_repetition,
            by_definition,
            values,
            values_at,
            value_count,
        })
    }

    /// Moves the data to pinned memory, which costs least while it is still in the core's cache.
    pub fn shelve(&mut self, shelf: &mut Shelf) {
        // Strings stay on the device, in one block with the small pages around them.
        if !matches!(self.values, Values::Strings { .. })
            && let Some(kept) = shelf.keep(&self.data)
        {
            (self.data, self.is_shelved) = (kept, true);
        }
    }

    /// About the memory that the page takes while it is decoded, the result included.
    pub fn cost(&self, shape: &Shape) -> usize {
        let for_values = match &self.values {
            Values::Plain { .. } | Values::Split { .. } => 0,
            Values::Booleans(runs) | Values::Indices(runs) => size_of_val(&*runs.table),
            Values::Deltas(runs) => size_of_val(&*runs.table) + 8 * self.value_count as usize,
            Values::Strings { starts, .. } => size_of_val(&**starts),
            Values::Suffixes { starts, .. } => {
                16 * starts.len() + starts[starts.len() - 1] as usize
            }
        };
        let for_levels =
            size_of_val(&*self.repetitions.table) + size_of_val(&*self.definitions.table);
        self.data.len() + for_values + for_levels + self.entries as usize * (shape.stored_size + 1)
    }
}

enum Levels {
    Absent,
    V1(Encoding),
    /// With their size in bytes.
    V2(u32),
}

impl Levels {
    /// Also returns the number of entries at each level.
    fn read(self, cursor: &mut Cursor, most: usize, entries: u32) -> Result<(Runs, Vec<u32>)> {
        let width = most.bit_width();
        let runs = match self {
            Self::V2(size) if most == 0 => cursor.take(size as usize).map(|_| None)?,
            Self::V2(size) => Some(Runs::hybrid(
                cursor.section(size as usize)?,
                width,
                entries,
            )?),
            Self::V1(Encoding::RLE) if most > 0 => {
                Some(Runs::hybrid(with_length(cursor)?, width, entries)?)
            }
            Self::V1(_) if most > 0 => return damaged("the levels of a page are not RLE"),
            Self::V1(_) | Self::Absent => None,
        };
        match runs {
            Some(runs) => runs
                .count_levels(cursor.data, most)
                .map(|counts| (runs, counts)),
            None => Ok((Runs::default(), vec![entries])),
        }
    }
}

fn with_length<'a>(cursor: &mut Cursor<'a>) -> Result<Cursor<'a>> {
    let size = cursor.little_endian(4)?;
    cursor.section(size as usize)
}

/// Where each PLAIN string's length lies, and where the last one ends.
fn string_starts(Cursor { data, mut at }: Cursor, count: u32) -> Result<Vec<u32>> {
    let mut starts = Vec::with_capacity((count as usize).min(data.len() / 4) + 1);
    while starts.len() < count as usize
        && let Some(length) = data.get(at..).and_then(<[u8]>::first_chunk)
    {
        starts.push(at as u32);
        at += 4 + u32::from_le_bytes(*length) as usize;
    }
    if starts.len() < count as usize || at > data.len() {
        return damaged("a page ends in the middle of its data");
    }
    starts.push(at as u32);
    Ok(starts)
}

fn lengths(cursor: &mut Cursor, count: u32) -> Result<Vec<u32>> {
    let deltas = Runs::deltas(cursor, count)?;
    let sums = deltas
        .numbers(cursor.data)
        .scan(0, |length: &mut u32, delta| {
            *length = length.wrapping_add(delta as u32);
            Some(*length)
        });
    Ok(sums.collect())
}

impl Values {
    fn survey(mut cursor: Cursor, shape: &Shape, encoding: Encoding, count: u32) -> Result<Self> {
        use Encoding::*;
        use Physical::*;
        let (at, size) = (cursor.at, count as usize * shape.plain_size);
        Ok(match (encoding, shape.physical) {
            _ if count == 0 => Self::Plain { at },
            (PLAIN, BOOLEAN) => Self::Booleans(Runs::packed(&mut cursor, 1, count)?),
            (RLE, BOOLEAN) => Self::Booleans(Runs::hybrid(with_length(&mut cursor)?, 1, count)?),
            (_, BOOLEAN) => return damaged("booleans are neither PLAIN nor RLE"),
            (PLAIN_DICTIONARY | RLE_DICTIONARY, _) => {
                let width = cursor.take(1)?[0].into();
                Self::Indices(Runs::hybrid(cursor, width, count)?)
            }
            (PLAIN, BYTE_ARRAY) => Self::Strings {
                starts: string_starts(cursor, count)?,
                header_size: 4,
            },
            (PLAIN, _) => cursor.take(size).map(|_| Self::Plain { at })?,
            (BYTE_STREAM_SPLIT, _) if size > 0 && at + size == cursor.data.len() => {
                Self::Split { at }
            }
            (DELTA_BINARY_PACKED, INT32 | INT64) => Self::Deltas(Runs::deltas(&mut cursor, count)?),
            (DELTA_LENGTH_BYTE_ARRAY, BYTE_ARRAY) => {
                let lengths = lengths(&mut cursor, count)?;
                let mut starts = vec![cursor.at as u32];
                for length in lengths {
                    cursor.take(length as usize)?;
                    starts.push(cursor.at as u32);
                }
                Self::Strings {
                    starts,
                    header_size: 0,
                }
            }
            (DELTA_BYTE_ARRAY, BYTE_ARRAY | FIXED_LEN_BYTE_ARRAY) => {
                Self::suffixes(cursor, shape, count)?
            }
            _ => return damaged("the values of a page do not fit its encoding"),
        })
    }

    fn suffixes(mut cursor: Cursor, shape: &Shape, count: u32) -> Result<Self> {
        let (shared, own) = (lengths(&mut cursor, count)?, lengths(&mut cursor, count)?);
        let (mut suffixes, mut starts) = (Vec::<Suffix>::new(), vec![0]);
        let (mut previous, mut end) = (0, 0);
        for (shared, own) in shared.into_iter().zip(own) {
            let length = u64::from(shared) + u64::from(own);
            if u64::from(shared) > previous
                || shape.plain_size > 0 && length != shape.plain_size as u64
            {
                return damaged("the lengths in a DELTA_BYTE_ARRAY page contradict each other");
            }
            (previous, end) = (length, end + length);
            if end > MOST_JOINED_BYTES {
                return damaged("a DELTA_BYTE_ARRAY page is too large");
            }
            let mut parent = suffixes.len().saturating_sub(1);
            while shared > 0 && suffixes[parent].shared >= shared {
                parent = suffixes[parent].parent as usize;
            }
            suffixes.push(Suffix {
                at: cursor.at as u32,
                shared,
                parent: parent as u32,
            });
            starts.push(end as u32);
            cursor.take(own as usize)?;
        }
        Ok(Self::Suffixes { suffixes, starts })
    }

    fn check_text(&self, data: &[u8]) -> Result<()> {
        let check = |text: &[u8]| {
            if text.is_ascii() {
                Ok(())
            } else {
                check_valid_utf8(text)
            }
        };
        match self {
            Self::Strings {
                starts,
                header_size,
            } => starts.array_windows().try_for_each(|&[start, end]| {
                check(&data[(start + header_size) as usize..end as usize])
            }),
            Self::Suffixes { suffixes, starts } => {
                let mut text = Vec::new();
                suffixes.iter().zip(starts.array_windows()).try_for_each(
                    |(suffix, [start, end])| {
                        let own = end - start - suffix.shared;
                        text.truncate(suffix.shared as usize);
                        text.extend_from_slice(&data[suffix.at as usize..][..own as usize]);
                        check(&text)
                    },
                )
            }
            _ => Ok(()),
        }
    }
}
