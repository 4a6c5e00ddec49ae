// A block as literals and matches: what the match finder writes, and every encoder reads.
#pragma once

#include "bytes.cuh"

namespace compress {

constexpr u32 MIN_MATCH = 4;
// Costs are in quarter bits.
constexpr u32 BIT_COST = 4;

DEVICE Source region_of(const CompressBlock& block) { return Source(block.data - block.history); }

// A run of literals, then a match.
struct Sequence {
  u32 literals, length, offset;
};

// Literals fill the buffer from its start, and records from its end: first one that holds the
// number of matches, then one for each match, then one for the end of the block. A match stands
// for at least half its record's size, so twice the block's size and two records always suffice.
struct Parse {
  u8* literals;
  MatchRecord* header;

  __device__ explicit Parse(const CompressBlock& block)
      : literals(block.parse),
        header(reinterpret_cast<MatchRecord*>(block.parse + block.parse_size) - 1) {}

  __device__ u32 match_count() const { return header->offset; }
  __device__ u32 literal_count() const { return record(match_count()).literals_before; }

  // As one load; the struct itself promises less alignment than it has here.
  __device__ __forceinline__ MatchRecord record(u32 index) const {
    uint2 words = *reinterpret_cast<const uint2*>(header - 1 - index);
    return {words.x, u16(words.y), u16(words.y >> 16)};
  }

  __device__ __forceinline__ Sequence sequence(u32 index) const {
    MatchRecord match = record(index), next = record(index + 1);
    u32 earlier_literals = index ? record(index - 1).literals_before : 0;
    u32 end = next.start - (next.literals_before - match.literals_before);
    return {match.literals_before - earlier_literals, end - match.start, match.offset};
  }

  __device__ __forceinline__ void set_record(u32 index, u32 offset, u32 start,
                                             u32 literals_before) {
    *reinterpret_cast<uint2*>(header - 1 - index) = {offset, literals_before << 16 | start};
  }

  __device__ void finish(u32 block_size, u32 matches, u32 literals) {
    header->offset = matches;
    set_record(matches, 0, block_size, literals);
  }
};

}  // namespace compress
