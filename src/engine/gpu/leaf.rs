//! One leaf of a slice, from the window's rows to column chunks.

use std::ops::Range;

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::{Compression, Encoding, Type};
use parquet::bloom_filter::Sbbf;
use parquet::file::properties::{EnabledStatistics, WriterVersion};

use super::bounds::{self, Extremes};
use super::columns::LeafPath;
use super::dictionary;
use super::pack::{Packer, Place};
use super::shred::{Selected, shred};
use super::streams::{Stream, encode_values, run_hybrid};
use crate::cuda::abi::{PREFIX_BIT_WIDTH, PREFIX_LENGTH, PREFIX_NONE, Span};
use crate::cuda::{self, Arena, Lane};
use crate::engine::dictionary::index_bits;
use crate::format::{Bounds, Chunk, DataPage, DictionaryKind, Layout, Leaf};

/// What follows a page's header, still on the device and not yet compressed.
pub struct Body {
    pub compression: Compression,
    /// The levels of a V2 page, which are never compressed.
    pub front: Vec<Span>,
    pub rest: Vec<Span>,
}

impl Body {
    pub fn front_size(&self) -> usize {
        self.front.iter().map(|span| span.size as usize).sum()
    }

    pub fn size(&self) -> usize {
        self.front_size()
            + self
                .rest
                .iter()
                .map(|span| span.size as usize)
                .sum::<usize>()
    }
}

/// What the leaves of a slice add to, to be compressed and fetched all at once.
#[derive(Default)]
pub struct Output {
    pub bodies: Vec<Body>,
    pub packer: Packer,
}

/// A slice's bytes once they are on the host.
pub struct Fetched {
    /// Each body as stored, with its size before compression.
    pub bodies: Vec<(Bytes, usize)>,
    pub packed: Bytes,
}

struct PagePlan {
    body: usize,
    counts: DataPage,
    extremes: Option<Extremes>,
}

struct ChunkPlan {
    pages: Range<usize>,
    /// Its body and its entries.
    dictionary: Option<(usize, u32)>,
    bloom_filter: Option<Place>,
}

/// A leaf whose bytes are in an `Output`.
pub struct EncodedLeaf {
    pages: Vec<PagePlan>,
    chunks: Vec<ChunkPlan>,
    dictionary_kind: DictionaryKind,
}

/// What `output` refers to lies in `kept`, so the lane's scratch can be reused afterwards.
pub fn encode(
    lane: &mut Lane,
    kept: &mut Arena,
    output: &mut Output,
    (layout, leaf, path): (&Layout, &Leaf, &LeafPath),
    rows: &Selected<'_>,
) -> cuda::Result<EncodedLeaf> {
    let shredded = shred(lane, kept, layout, leaf, path, rows)?;
    let mut extremes = match leaf.statistics {
        EnabledStatistics::None => Vec::new(),
        _ => bounds::find(lane, &mut output.packer, layout, leaf, &shredded)?,
    }
    .into_iter();
    let filters = match &leaf.bloom_filter {
        Some(filter) => {
            dictionary::fill_filters(lane, kept, &shredded, filter.ndv(), filter.fpp())?
        }
        None => Vec::new(),
    };
    let dictionaries = dictionary::build(lane, kept, layout, leaf, &shredded)?;
    let with_dictionary = shredded.chunks.iter().zip(&dictionaries.by_chunk);
    let pages = with_dictionary.clone().flat_map(|(pages, dictionary)| {
        shredded.pages[pages.clone()]
            .iter()
            .map(|page| (page, *dictionary))
    });

    // One launch takes the levels and indices of all pages, in the order they are used below.
    let is_v2 = layout.properties.writer_version() == WriterVersion::PARQUET_2_0;
    let levels = [
        (shredded.repetitions, leaf.descr.max_rep_level()),
        (shredded.definitions, leaf.descr.max_def_level()),
    ];
    let (mut streams, mut undictionaried) = (Vec::new(), Vec::new());
    for (page, dictionary) in pages.clone() {
        for (levels, most) in levels.iter().filter(|(_, most)| *most > 0) {
            let prefix = if is_v2 { PREFIX_NONE } else { PREFIX_LENGTH };
            streams.push(Stream::hybrid(
                levels.slice(page.entries.clone()),
                1,
                most.ilog2() + 1,
                prefix,
            ));
        }
        let Some(dictionary) = dictionary else {
            undictionaried.push(page);
            continue;
        };
        let size = dictionaries.index_size;
        let indices = dictionaries
            .indices
            .slice(page.values.start * size..page.values.end * size);
        streams.push(Stream::hybrid(
            indices,
            size,
            index_bits(dictionary.entries.into()),
            PREFIX_BIT_WIDTH,
        ));
    }
    let mut streams = run_hybrid(lane, kept, streams)?.into_iter();
    let is_boolean = leaf.descr.physical_type() == Type::BOOLEAN;
    let mut values = encode_values(
        lane,
        kept,
        &shredded,
        &undictionaried,
        leaf.encoding,
        is_boolean,
    )?
    .into_iter();

    let mut add_body = |front, rest| {
        output.bodies.push(Body {
            compression: leaf.compression,
            front,
            rest,
        });
        output.bodies.len() - 1
    };
    let mut data_pages = Vec::with_capacity(shredded.pages.len());
    for (page, dictionary) in pages {
        let levels = levels.map(|(_, most)| if most > 0 { streams.next() } else { None });
        let values = if dictionary.is_some() {
            streams.next().into_iter().collect()
        } else {
            values.next().unwrap_or_default()
        };
        let level_spans = levels.into_iter().flatten();
        data_pages.push(PagePlan {
            body: if is_v2 {
                add_body(level_spans.collect(), values)
            } else {
                add_body(Vec::new(), level_spans.chain(values).collect())
            },
            counts: DataPage {
                rows: page.rows,
                entries: page.entries.len() as u32,
                nulls: (page.entries.len() - page.values.len()) as u32,
                level_sizes: levels.map(|span| span.map_or(0, |span| span.size as u32)),
            },
            extremes: extremes.next().flatten(),
        });
    }
    let plan = |(index, (pages, dictionary)): (
        usize,
        (&Range<usize>, &Option<dictionary::Dictionary>),
    )| ChunkPlan {
        pages: pages.clone(),
        dictionary: dictionary.map(|dictionary| {
            (
                add_body(Vec::new(), vec![dictionary.values.span()]),
                dictionary.entries,
            )
        }),
        bloom_filter: filters
            .get(index)
            .map(|filter| output.packer.add(&[*filter])),
    };
    Ok(EncodedLeaf {
        chunks: with_dictionary.enumerate().map(plan).collect(),
        pages: data_pages,
        dictionary_kind: if shredded.is_direct {
            DictionaryKind::Direct
        } else {
            DictionaryKind::Own
        },
    })
}

impl EncodedLeaf {
    /// Puts headers and statistics to the fetched bodies, and returns a chunk for each part.
    pub fn into_chunks(
        self,
        layout: &Layout,
        leaf: &Leaf,
        fetched: &Fetched,
    ) -> Result<Vec<Chunk>> {
        let mut pages = self.pages.into_iter();
        let chunk_of = |plan: ChunkPlan| {
            let mut chunk = Chunk::default();
            let mut encoding = leaf.encoding;
            if let Some((body, entries)) = plan.dictionary {
                let (bytes, size) = fetched.bodies[body].clone();
                chunk.set_dictionary(self.dictionary_kind, bytes, size, entries)?;
                encoding = Encoding::RLE_DICTIONARY;
            }
            for page in pages.by_ref().take(plan.pages.len()) {
                let bounds = page.extremes.map_or(Bounds::Empty, |extremes| {
                    extremes.into_bounds(leaf.order, &fetched.packed)
                });
                let body = fetched.bodies[page.body].clone();
                chunk.push_page((layout, leaf), page.counts, encoding, bounds, body)?;
            }
            chunk.truncate_bounds(layout, leaf);
            chunk.meta.bloom_filter =
                plan.bloom_filter
                    .zip(leaf.bloom_filter.as_ref())
                    .map(|(place, wanted)| {
                        let mut filter = Sbbf::new(&fetched.packed[place]);
                        filter.fold_to_target_fpp(wanted.fpp());
                        filter
                    });
            Ok(chunk)
        };
        self.chunks.into_iter().map(chunk_of).collect()
    }
}
