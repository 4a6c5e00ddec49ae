//! Makes the pages of one chunk from the rows that are gathered for each.

use std::hash::BuildHasher;

use datafusion::common::Result;
use parquet::basic::Encoding;
use parquet::encodings::levels::LevelEncoder;
use parquet::file::properties::{EnabledStatistics, WriterVersion};

use super::dictionary::Dictionary;
use super::indices::put_packed_run;
use super::value::Value;
use crate::engine::cpu::sample::{Drawn, draws};
use crate::engine::dictionary::all_bytes;
use crate::format::{
    Bounds, Chunk, DataPage, DictionaryKind, DictionaryUse, Layout, Leaf, compress,
};

/// The length of a NULL row.
pub const NULL: u32 = u32::MAX;

pub struct PageWriter<'a, V> {
    layout: &'a Layout,
    leaf: &'a Leaf,
    chunk_rows: usize,
    chunk: Chunk,
    dictionary: Dictionary<V>,
    uses_dictionary: bool,
    body: Vec<u8>,
}

impl<'a, V: Value> PageWriter<'a, V> {
    pub fn new(layout: &'a Layout, leaf: &'a Leaf, chunk_rows: usize) -> Self {
        Self {
            layout,
            leaf,
            chunk_rows,
            chunk: Chunk::default(),
            dictionary: Dictionary::new(),
            uses_dictionary: false,
            body: Vec::new(),
        }
    }

    /// `lengths` has the number of values in each row, or `NULL`.
    pub fn write(&mut self, lengths: &[u32], values: &[V]) -> Result<()> {
        let (layout, leaf) = (self.layout, self.leaf);
        if self.chunk.meta.pages.is_empty() {
            self.uses_dictionary = self.wants_dictionary(values, lengths.len());
        }
        self.body.clear();
        let is_v2 = layout.properties.writer_version() == WriterVersion::PARQUET_2_0;
        let level_sizes = self.put_levels(lengths, is_v2);
        let levels_end = self.body.len();
        let (encoding, distinct) = self.put_values(values);

        let nulls = lengths.iter().filter(|it| matches!(**it, 0 | NULL)).count();
        let page = DataPage {
            rows: lengths.len() as u32,
            entries: (values.len() + nulls) as u32,
            nulls: nulls as u32,
            level_sizes,
        };
        let bounds = match leaf.statistics {
            EnabledStatistics::None => Bounds::Empty,
            _ => V::bounds(distinct.as_deref().unwrap_or(values), leaf.order),
        };
        let (front, rest) = self.body.split_at(if is_v2 { levels_end } else { 0 });
        let body = (compress(leaf.compression, front, rest)?, self.body.len());
        self.chunk
            .push_page((layout, leaf), page, encoding, bounds, body)
    }

    pub fn finish(mut self) -> Result<Chunk> {
        let mut plain = Vec::new();
        let (kind, entries) = if V::IS_INDEX {
            let all = all_bytes(self.leaf);
            i32::put_plain(&all, &mut plain);
            (DictionaryKind::Direct, all.len())
        } else {
            V::put_plain(&self.dictionary.entries, &mut plain);
            (DictionaryKind::Own, self.dictionary.entries.len())
        };
        let first_run = self.chunk.meta.encodings.first();
        if first_run.is_some_and(|run| run.encoding == Encoding::RLE_DICTIONARY) {
            let body = compress(self.leaf.compression, &[], &plain)?;
            self.chunk
                .set_dictionary(kind, body, plain.len(), entries as u32)?;
        }
        self.chunk.truncate_bounds(self.layout, self.leaf);
        Ok(self.chunk)
    }

    /// From the values of the first page.
    fn wants_dictionary(&self, values: &[V], rows: usize) -> bool {
        if V::IS_INDEX || values.is_empty() || self.leaf.dictionary != DictionaryUse::WhereItPays {
            return self.leaf.dictionary == DictionaryUse::Always;
        }
        let drawn: Vec<_> = draws(values.len()).map(|place| values[place]).collect();
        let hasher = hashbrown::DefaultHashBuilder::default();
        Drawn {
            hashes: drawn.iter().map(|value| hasher.hash_one(value)).collect(),
            value_size: (V::plain_size(&drawn) / drawn.len()) as u64,
            among: values.len(),
            scale: self.chunk_rows as f64 / rows as f64,
        }
        .wants_dictionary(self.layout, self.leaf)
    }

    /// Returns the sizes of the repetition and the definition levels.
    fn put_levels(&mut self, lengths: &[u32], is_v2: bool) -> [u32; 2] {
        let (most_repeated, most_defined) = (
            self.leaf.descr.max_rep_level(),
            self.leaf.descr.max_def_level(),
        );
        let [mut repetitions, mut definitions] = [most_repeated, most_defined].map(|most| {
            (most > 0).then(|| match is_v2 {
                true => LevelEncoder::v2_streaming(most),
                false => LevelEncoder::v1_streaming(most),
            })
        });
        let put = |levels: &mut Option<LevelEncoder>, level, count| {
            if let Some(levels) = levels {
                levels.put_n_with_observer(level, count, |_, _| {});
            }
        };
        let of_empty_list = self.leaf.descr.repeated_ancestor_def_level() - 1;
        for run in lengths.chunk_by(u32::eq) {
            let (level, entries) = match run[0] {
                NULL => (0, 1),
                0 => (of_empty_list, 1),
                length => (most_defined, length as usize),
            };
            put(&mut definitions, level, entries * run.len());
            for _ in run.iter().filter(|_| most_repeated > 0) {
                put(&mut repetitions, 0, 1);
                put(&mut repetitions, 1, entries - 1);
            }
        }
        [repetitions, definitions].map(|levels| {
            let bytes = levels.map(LevelEncoder::consume).unwrap_or_default();
            self.body.extend_from_slice(&bytes);
            bytes.len() as u32
        })
    }

    /// Also returns the distinct values, if it came across them.
    fn put_values(&mut self, values: &[V]) -> (Encoding, Option<Vec<V>>) {
        let body = &mut self.body;
        if V::IS_INDEX {
            put_packed_run(values.len(), 8, body, |body| V::put_plain(values, body));
            return (Encoding::RLE_DICTIONARY, None);
        }
        if self.uses_dictionary {
            let limit = self.layout.properties.dictionary_page_size_limit();
            match self.dictionary.encode(values, limit, body) {
                Some(distinct) => return (Encoding::RLE_DICTIONARY, Some(distinct)),
                None => self.uses_dictionary = false,
            }
        }
        let start = body.len();
        V::put_plain(values, body);
        if self.leaf.encoding == Encoding::BYTE_STREAM_SPLIT {
            let plain = body.split_off(start);
            for byte in 0..size_of::<V>() {
                body.extend(plain.chunks_exact(size_of::<V>()).map(|value| value[byte]));
            }
        }
        (self.leaf.encoding, None)
    }
}
