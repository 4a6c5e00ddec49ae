//! A row group in the making: the pieces of one key, from any number of windows.
//!
//! The first leaf's pages go straight to the file where they can. The others wait, since a row
//! group holds its columns one after another.

use bytes::Bytes;
use datafusion::common::Result;

use super::Shared;
use super::files::Piece;
use crate::engine::cpu::recode;
use crate::format::{Chunk, ChunkMeta, DictionaryKind, Layout, Leaf, RowGroup};
use crate::memory::Charge;
use crate::store::{Held, Holder};

/// Chunks smaller than this compress badly, and are better encoded again together.
const SMALL_CHUNK: u64 = 4 << 10;

#[derive(Default)]
pub struct OpenGroup {
    pub rows: u64,
    pub stored_size: u64,
    /// At least what closing the group adds to its file.
    pub size_bound: u64,
    /// What joining the pieces took off their size, when it left the group too small.
    shrinkage: u64,
    /// The first leaf, if its pages are in the file already.
    streamed: Option<ChunkMeta>,
    /// Each piece's other chunks, and their bytes.
    waiting: Vec<(Vec<Chunk>, Box<dyn Held>)>,
    charge: Option<Charge>,
}

impl OpenGroup {
    /// Whether nothing but descriptions waits, however large the group grows.
    pub fn is_all_streamed(&self, layout: &Layout, piece: &Piece) -> bool {
        layout.leaves.len() == 1 && self.streams(&piece.group.chunks[0].meta)
    }

    fn streams(&self, first: &ChunkMeta) -> bool {
        let can_begin = first.dictionary != DictionaryKind::Own
            && first.bloom_filter.is_none()
            && first.stored_size() >= SMALL_CHUNK;
        self.streamed.is_some() || self.rows == 0 && can_begin
    }

    /// Makes the piece's first chunk fit to follow the pages that are in the file.
    pub fn adapt(&self, layout: &Layout, piece: &mut Piece) -> Result<()> {
        let first = &mut piece.group.chunks[0];
        if self
            .streamed
            .as_ref()
            .is_some_and(|streamed| !streamed.can_append(&first.meta))
        {
            *first = recode(
                layout,
                &layout.leaves[0],
                vec![std::mem::take(first)],
                false,
            )?;
        }
        Ok(())
    }

    /// At least what a piece adds to the file as one of several in its group.
    pub fn size_bound_of(&self, layout: &Layout, piece: &Piece) -> u64 {
        let stored = piece.group.stored_size();
        // Encoded again, a chunk may lose its dictionary, or gain one that does not pay.
        let pages = if self.is_all_streamed(layout, piece) {
            stored
        } else {
            stored.max(2 * piece.weight)
        };
        pages + piece.group.overhead_bound(layout)
    }

    /// Takes a piece, and returns the whole group if it has reached `wanted` bytes. What can go to
    /// the file now is added to `output`.
    pub(super) fn add(
        &mut self,
        shared: &Shared,
        piece: Piece,
        wanted: u64,
        output: &mut Vec<Bytes>,
    ) -> Result<Option<RowGroup>> {
        let layout = &shared.spec.layout;
        let size_bound = self.size_bound + self.size_bound_of(layout, &piece);
        let (mut group, mut streams) = (piece.group, false);
        let sum = self.stored_size + group.stored_size();
        if sum >= wanted + self.shrinkage {
            let was_streamed = self.streamed.is_some();
            group = std::mem::take(self).close(layout, Some(group), output)?;
            if group.stored_size() >= wanted {
                return Ok(Some(group));
            }
            // It goes on as one piece. Asking for more next time keeps such joins few.
            (self.shrinkage, streams) = (sum - group.stored_size(), was_streamed);
        }

        self.size_bound = size_bound;
        self.stored_size += group.stored_size();
        self.charge
            .get_or_insert_with(|| shared.memory.charge(0))
            .grow(group.overhead_bound(layout) as usize);
        let RowGroup { rows, mut chunks } = group;
        if streams || self.streams(&chunks[0].meta) {
            self.stream(layout, chunks.remove(0), output);
        }
        self.rows += rows;
        if !chunks.is_empty() {
            let bytes: Vec<_> = chunks.iter_mut().flat_map(Chunk::take_bytes).collect();
            self.waiting.push((chunks, shared.pending.hold(&bytes)?));
        }
        Ok(None)
    }

    fn stream(&mut self, layout: &Layout, mut chunk: Chunk, output: &mut Vec<Bytes>) {
        match &mut self.streamed {
            Some(streamed) => {
                output.append(&mut chunk.data);
                streamed.append(layout.leaves[0].order, chunk.meta);
            }
            None => {
                output.extend(chunk.take_bytes());
                self.streamed = Some(chunk.meta);
            }
        }
    }

    /// Returns the whole group. A last piece joins it without being copied.
    pub fn close(
        mut self,
        layout: &Layout,
        mut last: Option<RowGroup>,
        output: &mut Vec<Bytes>,
    ) -> Result<RowGroup> {
        if let Some(last) = last.as_mut().filter(|_| self.streamed.is_some()) {
            self.stream(layout, last.chunks.remove(0), output);
        }
        let mut pieces = Vec::new();
        for (mut chunks, held) in self.waiting {
            let mut bytes = held.load()?;
            chunks
                .iter_mut()
                .for_each(|chunk| chunk.restore_bytes(&mut bytes));
            pieces.push(chunks.into_iter());
        }
        let rows = self.rows + last.as_ref().map_or(0, |last| last.rows);
        pieces.extend(last.map(|last| last.chunks.into_iter()));

        let mut chunks: Vec<_> = self
            .streamed
            .map(|meta| Chunk {
                meta,
                ..Chunk::default()
            })
            .into_iter()
            .collect();
        for leaf in &layout.leaves[chunks.len()..] {
            chunks.push(join(
                layout,
                leaf,
                pieces.iter_mut().filter_map(Iterator::next).collect(),
            )?);
        }
        Ok(RowGroup { rows, chunks })
    }
}

/// The stored size of the chunks that would be encoded again if this piece joined others.
pub fn size_to_recode(piece: &RowGroup) -> u64 {
    piece
        .chunks
        .iter()
        .filter(|chunk| !chunk.meta.can_append(&chunk.meta))
        .map(|chunk| chunk.meta.stored_size())
        .sum()
}

fn join(layout: &Layout, leaf: &Leaf, chunks: Vec<Chunk>) -> Result<Chunk> {
    let are_small = chunks
        .iter()
        .map(|chunk| chunk.meta.uncompressed_size)
        .sum::<u64>()
        < SMALL_CHUNK * chunks.len() as u64;
    if chunks.len() > 1
        && (are_small
            || chunks
                .array_windows()
                .any(|[chunk, next]| !chunk.meta.can_append(&next.meta)))
    {
        let with_dictionary = chunks
            .iter()
            .any(|chunk| chunk.meta.dictionary != DictionaryKind::None);
        return recode(layout, leaf, chunks, with_dictionary);
    }
    let joined = chunks.into_iter().reduce(|mut joined, next| {
        joined.append(leaf.order, next);
        joined
    });
    Ok(joined.expect("a row group has a piece"))
}
