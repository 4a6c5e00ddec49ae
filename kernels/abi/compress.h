#pragma once

// Matches are sought a tile at a time, and each tile has one anchor.
constexpr u32 MATCH_TILE = 256;
// Whole tiles. Counts of a block's bytes fit 16 bits.
constexpr u32 COMPRESS_BLOCK_SIZE = 252 * MATCH_TILE;
// Spans are cut into regions, which no match leaves.
constexpr u32 MAX_REGION_LOG = 22;
constexpr u32 ANCHOR_SLOTS_PER_TILE = 2;

// A part of a region that one thread block compresses.
struct CompressBlock {
  const u8* data;
  u8* parse;  // null where no matches are sought; its size is `parse_size`
  u8* out;    // aligned to 4 bytes
  u32 size;
  u32 parse_size;
  u32 history;  // the region's bytes before `data`
  u32 first_tile;
  u32 region_tiles;
  u32 ends_page;
};

// What a look at a block found.
struct BlockProbe {
  u16 has_matches;
  u8 stride;        // a short distance at which bytes repeat all through the block, or 0
  u8 literal_cost;  // in quarter bits
};

// A match. It ends where the literals before the next one begin.
struct MatchRecord {
  u32 offset;
  u16 start;
  u16 literals_before;  // in the whole block
};

// The compressed form of a block. For snappy and LZ4 it runs from the first match to the last.
struct BlockBody {
  u32 size;  // 0 if the block is better left as it is
  u32 leading_literals;
  u32 trailing_literals;
  u32 first_match_length;
};

// Samples each block, and picks each tile's anchor.
struct ProbeBlocksArgs {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  BlockProbe* probes;
  u32* anchors;
  u32* anchor_slots;  // all bits set
  u64 is_zstd;
};

// Replaces each anchor by the distance back to a copy of its bytes, or by 0.
struct LinkAnchorsArgs {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  BlockProbe* probes;
  u32* anchors;
  const u32* anchor_slots;
};

// Fills each block's `parse`.
struct FindMatchesArgs {
  static constexpr u32 THREADS = MATCH_TILE;
  const CompressBlock* blocks;
  const BlockProbe* probes;
  const u32* far_offsets;
  u32 is_zstd;
  u32 final_literals;  // bytes at the end of each block that no match may cover
};

struct EncodeZstdArgs {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  BlockBody* bodies;
};

struct EncodeSnappyArgs {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  BlockBody* bodies;
};

struct EncodeLz4Args {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  BlockBody* bodies;
};
