//! Encodes a slice: some parts of a window, of many keys, in a few launches for each leaf.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::Compression;
use rayon::prelude::*;

use super::columns::Columns;
use super::compress::{Codec, compress};
use super::leaf::{self, Body, EncodedLeaf, Fetched, Output};
use super::order::Window;
use super::pack::Place;
use super::shred::Selected;
use crate::cuda::abi::{SelectRowsArgs, Selection};
use crate::cuda::{self, Arena, Lane, PinnedPool};
use crate::engine::{CORES, Part};
use crate::format::{self, Chunk, Layout, RowGroup};
use crate::metrics::Metrics;

/// Past this many, making their headers is worth other threads.
const MANY_PAGES: usize = 2048;

/// The kernel for a codec. Host threads take the others, so that the level asked for is given.
pub fn device_codec(compression: Compression) -> Option<Codec> {
    match compression {
        Compression::ZSTD(level) if level.compression_level() <= 3 => Some(Codec::Zstd),
        Compression::SNAPPY => Some(Codec::Snappy),
        Compression::LZ4_RAW => Some(Codec::Lz4Raw),
        _ => None,
    }
}

pub struct Slice<'a> {
    pub window: &'a Window,
    pub layout: &'a Layout,
    pub columns: &'a Columns,
    pub parts: &'a [Part],
    pub pinned: &'a Arc<PinnedPool>,
    pub metrics: &'a Metrics,
}

pub struct Encoded {
    /// With each one's index in the layout.
    leaves: Vec<(usize, EncodedLeaf)>,
    bodies: Vec<(Body, Place)>,
    packed: Bytes,
    /// The slice's row ids, if some columns are on the host.
    ids: Vec<u32>,
}

impl Slice<'_> {
    fn host_columns(&self) -> Vec<usize> {
        (0..self.layout.columns.len())
            .filter(|column| self.columns.paths[*column].is_err())
            .collect()
    }

    pub fn encode_on_device(&self, lane: &mut Lane, kept: &mut Arena) -> cuda::Result<Encoded> {
        let timer = self.metrics.encode_time.timer();
        let (mut selections, mut parts, mut count) = (Vec::new(), Vec::new(), 0);
        for part in self.parts {
            selections.push(Selection {
                first: part.rows.start,
                at: count,
            });
            parts.push(count..count + part.rows.len() as u32);
            count += part.rows.len() as u32;
        }
        let (slots, selected) = (
            lane.alloc(count as usize)?,
            lane.alloc::<u32>(count as usize)?,
        );
        let args = SelectRowsArgs {
            window: self.window.order().batches,
            rows: self.window.order().rows.ptr(),
            selections: lane.upload(&selections)?.ptr(),
            slots: slots.ptr(),
            selected: selected.ptr(),
            selection_count: selections.len() as u32,
            count,
        };
        lane.launch_threads(count as usize, args)?;
        let ids = if self.host_columns().is_empty() {
            Vec::new()
        } else {
            lane.download(selected)?
        };

        let rows = Selected {
            window: self.window,
            slots,
            parts,
            weight: self.parts.iter().map(|part| part.weight).sum(),
        };
        let (mut output, mut leaves) = (Output::default(), Vec::new());
        for (indices, paths) in self.layout.columns.iter().zip(&self.columns.paths) {
            for (index, path) in indices.clone().zip(paths.iter().flatten()) {
                let leaf = (self.layout, &self.layout.leaves[index], path);
                leaves.push((
                    index,
                    lane.scoped(|lane| leaf::encode(lane, kept, &mut output, leaf, &rows))?,
                ));
            }
        }
        lane.clear()?;
        timer.done();

        let timer = self.metrics.compress_time.timer();
        let Output { bodies, mut packer } = output;
        let mut stored: Vec<_> = bodies.iter().map(|body| body.rest.clone()).collect();
        for codec in [Codec::Zstd, Codec::Snappy, Codec::Lz4Raw] {
            let chosen: Vec<_> = (0..bodies.len())
                .filter(|n| device_codec(bodies[*n].compression) == Some(codec))
                .collect();
            if !chosen.is_empty() {
                let pages: Vec<_> = chosen
                    .iter()
                    .map(|n| std::mem::take(&mut stored[*n]))
                    .collect();
                chosen
                    .into_iter()
                    .zip(compress(lane, codec, &pages)?)
                    .for_each(|(n, spans)| stored[n] = spans);
            }
        }
        timer.done();

        let _timer = self.metrics.download_time.timer();
        let place = |(body, rest): (Body, Vec<_>)| {
            let place = packer.add(&body.front).start..packer.add(&rest).end;
            (body, place)
        };
        let bodies = bodies.into_iter().zip(stored).map(place).collect();
        Ok(Encoded {
            leaves,
            bodies,
            packed: packer.download(lane, self.pinned)?,
            ids,
        })
    }

    /// Returns a row group for each part.
    pub fn finish_on_host(&self, encoded: Encoded) -> Result<Vec<RowGroup>> {
        let Encoded {
            leaves,
            bodies,
            packed,
            ids,
        } = encoded;
        let finish_body = |(body, place): &(Body, Place)| {
            Ok((
                compress_on_host(body, packed.slice(place.clone()))?,
                body.size(),
            ))
        };
        let bodies = if bodies.iter().any(|(body, _)| needs_host(body.compression)) {
            CORES.install(|| bodies.par_iter().map(finish_body).collect::<Result<_>>())?
        } else {
            bodies.iter().map(finish_body).collect::<Result<_>>()?
        };
        let fetched = Fetched { bodies, packed };

        let empty = |part: &Part| RowGroup {
            rows: part.rows.len() as u64,
            chunks: vec![Chunk::default(); self.layout.leaves.len()],
        };
        let mut groups: Vec<_> = self.parts.iter().map(empty).collect();
        let chunks_of = |(index, leaf): (usize, EncodedLeaf)| {
            Ok((
                index,
                leaf.into_chunks(self.layout, &self.layout.leaves[index], &fetched)?,
            ))
        };
        let by_leaf: Result<Vec<_>> = if fetched.bodies.len() > MANY_PAGES {
            CORES.install(|| leaves.into_par_iter().map(chunks_of).collect())
        } else {
            leaves.into_iter().map(chunks_of).collect()
        };
        for (index, chunks) in by_leaf? {
            for (group, chunk) in groups.iter_mut().zip(chunks) {
                self.metrics.gpu_pages.add(chunk.meta.pages.len());
                group.chunks[index] = chunk;
            }
        }
        if !ids.is_empty() {
            self.encode_host_columns(&mut groups, &ids)?;
        }
        Ok(groups)
    }

    fn encode_host_columns(&self, groups: &mut [RowGroup], mut ids: &[u32]) -> Result<()> {
        let columns = self.host_columns();
        let ids: Vec<_> = groups
            .iter()
            .map(|group| ids.split_off(..group.rows as usize).unwrap_or_default())
            .collect();
        let host = &self.window.host;
        let encoded = host.encode(self.layout, &columns, &ids, self.metrics)?;
        for (group, chunks) in groups.iter_mut().zip(encoded) {
            let leaves = columns
                .iter()
                .flat_map(|column| self.layout.columns[*column].clone());
            leaves
                .zip(chunks)
                .for_each(|(index, chunk)| group.chunks[index] = chunk);
        }
        Ok(())
    }
}

pub fn needs_host(compression: Compression) -> bool {
    compression != Compression::UNCOMPRESSED && device_codec(compression).is_none()
}

fn compress_on_host(body: &Body, bytes: Bytes) -> Result<Bytes> {
    if !needs_host(body.compression) {
        return Ok(bytes);
    }
    let (front, rest) = bytes.split_at(body.front_size());
    format::compress(body.compression, front, rest)
}
