//! The dictionary of one chunk, which grows page by page.

use hashbrown::HashMap;

use super::indices::put_indices;
use super::value::Value;
use crate::engine::dictionary::index_bits;

pub struct Dictionary<V> {
    /// In order of first occurrence.
    pub entries: Vec<V>,
    /// The index of each entry, and the last page that it was in.
    places: HashMap<V, (u32, u32)>,
    pages: u32,
    plain_size: usize,
}

impl<V: Value> Dictionary<V> {
    pub fn new() -> Self {
        Self {
            entries: Vec::new(),
            places: HashMap::with_capacity(64),
            pages: 0,
            plain_size: 0,
        }
    }

    /// Adds a page's indices to `body`, and returns its distinct values. If they would take the
    /// dictionary past `limit`, it adds nothing, and must be given no more pages.
    pub fn encode(&mut self, values: &[V], limit: usize, body: &mut Vec<u8>) -> Option<Vec<V>> {
        let (known, mut distinct) = (self.entries.len(), Vec::new());
        self.pages += 1;
        let index_of = |value: &V| {
            let (index, last_page) = self.places.entry(*value).or_insert_with(|| {
                self.entries.push(*value);
                (self.entries.len() as u32 - 1, 0)
            });
            if std::mem::replace(last_page, self.pages) != self.pages {
                distinct.push(*value);
            }
            *index
        };
        let indices: Vec<_> = values.iter().map(index_of).collect();
        self.plain_size += V::plain_size(&self.entries[known..]);
        if self.plain_size > limit {
            self.entries.truncate(known);
            return None;
        }
        put_indices(&indices, index_bits(self.entries.len() as u64), body);
        Some(distinct)
    }
}
