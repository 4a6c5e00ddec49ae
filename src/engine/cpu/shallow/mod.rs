//! Encodes numbers and strings, alone or in one list, straight from their batches.
//!
//! parquet's writer expands the levels of every list item and makes two zstd contexts for each
//! chunk, which for embeddings and for small chunks is most of its time.

mod dictionary;
mod indices;
mod pages;
mod value;

use std::hint::black_box;
use std::ops::Range;

use datafusion::arrow::array::{Array, AsArray, downcast_primitive_array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::Result;
use num_traits::AsPrimitive;
use parquet::basic::{Encoding, Type};

use crate::engine::dictionary::takes_all_bytes;
use crate::format::{Chunk, Layout, Leaf};
use pages::{NULL, PageWriter};
use value::Value;

/// Rows whose cache misses are taken together.
const FETCHED_AHEAD: usize = 128;

/// Where a row's values are among the items.
enum Offsets<'a> {
    NoList,
    Small(&'a [i32]),
    Large(&'a [i64]),
    Every(usize),
}

/// A column of one batch.
struct Source<'a> {
    nulls: Option<&'a NullBuffer>,
    offsets: Offsets<'a>,
    items: &'a dyn Array,
}

impl<'a> Source<'a> {
    /// `None` if a list holds a NULL.
    fn of(column: &'a dyn Array) -> Option<Self> {
        let (offsets, items): (_, &dyn Array) = match column.data_type() {
            DataType::List(_) => {
                let lists = column.as_list::<i32>();
                (Offsets::Small(lists.offsets()), lists.values().as_ref())
            }
            DataType::LargeList(_) => {
                let lists = column.as_list::<i64>();
                (Offsets::Large(lists.offsets()), lists.values().as_ref())
            }
            DataType::FixedSizeList(_, width) => {
                let items = column.as_fixed_size_list().values();
                (Offsets::Every(*width as usize), items.as_ref())
            }
            _ => (Offsets::NoList, column),
        };
        (matches!(offsets, Offsets::NoList) || items.null_count() == 0).then_some(Self {
            nulls: column.nulls().filter(|nulls| nulls.null_count() > 0),
            offsets,
            items,
        })
    }

    /// `None` for a NULL.
    #[inline(always)]
    fn items_of(&self, row: usize) -> Option<Range<usize>> {
        let is_valid = self.nulls.is_none_or(|nulls| nulls.is_valid(row));
        is_valid.then(|| match self.offsets {
            Offsets::NoList => row..row + 1,
            Offsets::Small(ends) => ends[row] as usize..ends[row + 1] as usize,
            Offsets::Large(ends) => ends[row] as usize..ends[row + 1] as usize,
            Offsets::Every(width) => row * width..(row + 1) * width,
        })
    }
}

/// The items of a source, by their type.
trait Items<V> {
    fn get(&self, item: usize) -> V;

    fn append(&self, items: Range<usize>, values: &mut Vec<V>) {
        values.extend(items.map(|item| self.get(item)));
    }
}

impl<V, F: Fn(usize) -> V> Items<V> for F {
    fn get(&self, item: usize) -> V {
        self(item)
    }
}

struct Numbers<'a, Bits>(&'a [Bits]);

impl<V: Copy + 'static, Bits: AsPrimitive<V>> Items<V> for Numbers<'_, Bits> {
    fn get(&self, item: usize) -> V {
        self.0[item].as_()
    }

    fn append(&self, items: Range<usize>, values: &mut Vec<V>) {
        match &self.0[items] {
            [one] => values.push(one.as_()),
            many => values.extend(many.iter().map(|bits| bits.as_())),
        }
    }
}

struct Gather<'a> {
    layout: &'a Layout,
    leaf: &'a Leaf,
    sources: Vec<Source<'a>>,
    places: &'a [(usize, usize)],
}

/// `places` index `sources`, then their rows. Returns `None` for what parquet's writer must take.
pub fn encode(
    layout: &Layout,
    leaves: &[Leaf],
    sources: &[&dyn Array],
    places: &[(usize, usize)],
) -> Option<Result<Chunk>> {
    use DataType::*;
    let [leaf] = leaves else { return None };
    if leaf.bloom_filter.is_some()
        || layout.properties.content_defined_chunking().is_some()
        || !matches!(leaf.encoding, Encoding::PLAIN | Encoding::BYTE_STREAM_SPLIT)
    {
        return None;
    }
    let sources = sources.iter().map(|column| Source::of(*column));
    let rows = Gather {
        layout,
        leaf,
        sources: sources.collect::<Option<_>>()?,
        places,
    };
    let items = rows.sources[0].items.data_type();
    Some(match (items, leaf.descr.physical_type()) {
        (Int8, _) if rows.takes_all_bytes() => rows.numbers::<i8, i8>(),
        (UInt8, _) if rows.takes_all_bytes() => rows.numbers::<u8, i8>(),
        (Int8, _) => rows.numbers::<i8, i32>(),
        (UInt8, _) => rows.numbers::<u8, i32>(),
        (Int16, _) => rows.numbers::<i16, i32>(),
        (UInt16, _) => rows.numbers::<u16, i32>(),
        (Float16, _) => rows.numbers::<i16, i16>(),
        (Utf8, _) => rows.strings(|it| it.as_string::<i32>(), |it, n| it.value(n).as_bytes()),
        (LargeUtf8, _) => rows.strings(|it| it.as_string::<i64>(), |it, n| it.value(n).as_bytes()),
        (Utf8View, _) => rows.strings(|it| it.as_string_view(), |it, n| it.value(n).as_bytes()),
        (Binary, _) => rows.strings(|it| it.as_binary::<i32>(), |it, n| it.value(n)),
        (LargeBinary, _) => rows.strings(|it| it.as_binary::<i64>(), |it, n| it.value(n)),
        (BinaryView, _) => rows.strings(|it| it.as_binary_view(), |it, n| it.value(n)),
        (_, physical) => match (items.primitive_width()?, physical) {
            (4, Type::INT32 | Type::FLOAT) => rows.numbers::<i32, i32>(),
            (8, Type::INT64 | Type::DOUBLE) => rows.numbers::<i64, i64>(),
            // Decimals of few digits.
            (16, Type::INT32) => rows.numbers::<i128, i32>(),
            (16, Type::INT64) => rows.numbers::<i128, i64>(),
            _ => return None,
        },
    })
}

impl<'a> Gather<'a> {
    fn takes_all_bytes(&self) -> bool {
        let length = |(source, row): &(usize, usize)| self.sources[*source].items_of(*row);
        let values = self.places.iter().filter_map(length).map(|it| it.len());
        takes_all_bytes(self.layout, self.leaf, values.sum())
    }

    /// Reads the items as `Bits`, and stores them as `V`.
    fn numbers<Bits, V>(&self) -> Result<Chunk>
    where
        Bits: ArrowNativeType + AsPrimitive<V>,
        V: Value + 'static,
    {
        let bits_of = |items: &'a dyn Array| -> &'a [Bits] {
            downcast_primitive_array!(
                items => items.values().inner().typed_data(),
                other => unreachable!("{other} has no width")
            )
        };
        self.write(|items| Numbers(bits_of(items)))
    }

    fn strings<A: 'a>(
        &self,
        downcast: impl Fn(&'a dyn Array) -> &'a A,
        string: impl Fn(&'a A, usize) -> &'a [u8] + Copy,
    ) -> Result<Chunk> {
        self.write(|items| {
            let array = downcast(items);
            move |item| string(array, item)
        })
    }

    fn write<V: Value, I: Items<V>>(&self, typed: impl Fn(&'a dyn Array) -> I) -> Result<Chunk> {
        let items: Vec<_> = self.sources.iter().map(|it| typed(it.items)).collect();
        let is_one_a_row = self
            .sources
            .iter()
            .all(|source| matches!(source.offsets, Offsets::NoList) && source.nulls.is_none());
        let most_bytes = self.layout.page_size();
        let mut pages = PageWriter::new(self.layout, self.leaf, self.places.len());
        let (mut lengths, mut values, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for places in self
            .places
            .chunks(self.layout.properties.data_page_row_count_limit())
        {
            lengths.clear();
            values.clear();
            if is_one_a_row {
                // With so little in the loop, many of its cache misses are under way at once.
                values.extend(places.iter().map(|(source, row)| items[*source].get(*row)));
                lengths.resize(values.len(), 1);
                let mut rest = &values[..];
                while let Some(page) = take_page(&mut rest, most_bytes) {
                    pages.write(&lengths[..page.len()], page)?;
                }
                continue;
            }
            let mut size = 0;
            for places in places.chunks(FETCHED_AHEAD) {
                // The same goes for these loops, which leave the rows in the cache for the next.
                let range_of =
                    |&(source, row): &(usize, usize)| (source, self.sources[source].items_of(row));
                ranges.extend(places.iter().map(range_of));
                for (source, range) in &ranges {
                    let first = range.clone().and_then(|mut range| range.next());
                    black_box(first.map(|item| items[*source].get(item)));
                }
                for (source, range) in ranges.drain(..) {
                    if size >= most_bytes {
                        pages.write(&lengths, &values)?;
                        lengths.clear();
                        values.clear();
                        size = 0;
                    }
                    let start = values.len();
                    lengths.push(range.as_ref().map_or(NULL, |range| range.len() as u32));
                    items[source].append(range.unwrap_or_default(), &mut values);
                    size += V::plain_size(&values[start..]).max(1);
                }
            }
            pages.write(&lengths, &values)?;
        }
        pages.finish()
    }
}

/// Takes values off the front until they have `most_bytes`.
fn take_page<'a, V: Value>(values: &mut &'a [V], most_bytes: usize) -> Option<&'a [V]> {
    let mut size = 0;
    let has_room = |value: &&V| {
        let before = size;
        size += V::plain_size(&[**value]);
        before < most_bytes
    };
    let count = values.iter().take_while(has_room).count();
    values.split_off(..count).filter(|page| !page.is_empty())
}
