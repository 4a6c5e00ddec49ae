// Decides which blocks are worth the match finder, at a small part of its cost.
//
// A sample shows repeats that run all through a block. Anchors show long repeats anywhere in a
// region, such as a duplicate row: a tile's anchor is its position of least hash, so copies of the
// same bytes mostly pick the same one, however they lie in their tiles.
#include "parse.cuh"

namespace compress {

constexpr u32 PROBE_THREADS = ProbeBlocksArgs::THREADS;
constexpr u32 SAMPLE_WINDOWS = PROBE_THREADS / WARP;
constexpr u32 SAMPLE_WINDOW_SIZE = 256;
constexpr u32 SAMPLE_SLOTS_LOG = 11;
// One sampled position in this many must repeat an earlier one, or the one a stride before it.
constexpr u32 REPEAT_RARITY = 100;
constexpr u32 STRIDE_RARITY = 16;
// Where literals are cheaper than this, four bytes repeat by chance and are not worth a match.
constexpr u32 COSTLY_LITERAL = 6 * BIT_COST;

using AnchorBytes = Bytes<8>;
constexpr u32 NO_ANCHOR = ~0u;

static_assert(PROBE_THREADS == BYTE_VALUES);
static_assert(COMPRESS_BLOCK_SIZE / MATCH_TILE <= LinkAnchorsArgs::THREADS);

struct ProbeStorage {
  u32 byte_counts[BYTE_VALUES];
  u32 sample_slots[1 << SAMPLE_SLOTS_LOG];
  u32 stride_hits[WARP];
  u32 cost, sampled, repeats;
};

DEVICE void add_from_warp(u32& total, u32 value) {
  value = all_reduce(value, Plus());
  if (lane_id() == 0) atomicAdd(&total, value);
}

// The entropy of the bytes, and a bit more because matches take the commonest ones.
DEVICE u32 estimate_literal_cost(ProbeStorage& shared, const CompressBlock& block) {
  auto scaled_log2 = [](u32 value) {
    return BIT_COST * floor_log2(value) + (BIT_COST * value >> floor_log2(value));
  };
  u32 count = count_bytes(shared.byte_counts, block.data, block.size);
  add_from_warp(shared.cost, count ? count * (scaled_log2(block.size) - scaled_log2(count)) : 0);
  __syncthreads();
  return Least()(Greatest()(shared.cost / block.size, BIT_COST) + BIT_COST, 8 * BIT_COST);
}

// Each warp samples one window.
DEVICE u32 window_start(const CompressBlock& block) {
  return warp_id() * Greatest()(block.size / SAMPLE_WINDOWS, SAMPLE_WINDOW_SIZE);
}

DEVICE void count_repeats(ProbeStorage& shared, const CompressBlock& block,
                          bool short_repeats_pay) {
  constexpr u32 ITEMS = SAMPLE_WINDOW_SIZE / WARP, POSITION_BITS = 11;
  static_assert(ITEMS * PROBE_THREADS == 1 << POSITION_BITS);
  using Chunk = Bytes<4>;
  u32 start = window_start(block) + lane_id() * ITEMS, hashes[ITEMS] = {}, repeats = 0;
  bool inside = start + Chunk::SIZE <= block.size;
  auto slot = [&](u32 i) -> u32& {
    return shared.sample_slots[hashes[i] >> (32 - SAMPLE_SLOTS_LOG)];
  };
  auto entry = [&](u32 i) { return hashes[i] << POSITION_BITS | (threadIdx.x * ITEMS + i); };
  if (inside) {
    Chunk chunk(Source(block.data), start);
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
      hashes[i] = hash_words(chunk.word(i), short_repeats_pay ? 0 : chunk.word(i + 4));
      atomicMin(&slot(i), entry(i));
    }
  }
  __syncthreads();
  if (inside) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++)
      repeats += slot(i) != entry(i) && (slot(i) ^ entry(i)) >> POSITION_BITS == 0;
  }
  add_from_warp(shared.repeats, repeats);
  add_from_warp(shared.sampled, inside ? ITEMS : 0);
}

// Lane `i` counts the matches at the distance `i + 1`.
DEVICE void count_stride_hits(ProbeStorage& shared, const CompressBlock& block) {
  u32 start = window_start(block), end = Least()(start + SAMPLE_WINDOW_SIZE, block.size);
  u32 run = 0, hits = 0;
#pragma unroll 8
  for (u32 at = start + WARP; at < end; at++) {
    run = block.data[at] == block.data[at - 1 - lane_id()] ? run + 1 : 0;
    hits += run >= MIN_MATCH;
  }
  atomicAdd(&shared.stride_hits[lane_id()], hits);
}

DEVICE u32 anchor_slot(const CompressBlock& block, const AnchorBytes& bytes) {
  u32 hash = 0;
#pragma unroll
  for (u32 word : bytes.words) hash = hash_words(hash ^ hash >> 15, word);
  u32 region_first_tile = block.first_tile - block.history / MATCH_TILE;
  return ANCHOR_SLOTS_PER_TILE * region_first_tile +
         (u64(hash) * (ANCHOR_SLOTS_PER_TILE * block.region_tiles) >> 32);
}

// Writes the block's anchors as positions in its region.
DEVICE void pick_anchors(const CompressBlock& block, u32* anchors) {
  constexpr u32 ITEMS = 16;
  for (u32 first = 0; first < block.size; first += PROBE_THREADS * ITEMS) {
    u32 start = first + threadIdx.x * ITEMS, least = NO_ANCHOR;
    if (start + ITEMS + AnchorBytes::SIZE <= block.size) {
      Bytes<ITEMS / 4 + 2> chunk(Source(block.data), start);
#pragma unroll
      for (u32 i = 0; i < ITEMS; i++)
        least = Least()(least,
                        hash_words(chunk.word(i), chunk.word(i + 4)) / MATCH_TILE * MATCH_TILE + i);
      least += start % MATCH_TILE;
    }
    least = all_reduce<MATCH_TILE / ITEMS>(least, Least());
    if (start % MATCH_TILE == 0 && start < block.size)
      anchors[start / MATCH_TILE] =
          least == NO_ANCHOR ? NO_ANCHOR : block.history + start + least % MATCH_TILE;
  }
}

DEVICE bool has_tile(const CompressBlock& block) { return threadIdx.x * MATCH_TILE < block.size; }

KERNEL(probe_blocks, ProbeBlocksArgs) {
  __shared__ ProbeStorage shared;
  CompressBlock block = args.blocks[blockIdx.x];
  for (u32 i = threadIdx.x; i < 1 << SAMPLE_SLOTS_LOG; i += PROBE_THREADS)
    shared.sample_slots[i] = ~0u;
  if (threadIdx.x < WARP) shared.stride_hits[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.cost = shared.sampled = shared.repeats = 0;
  pick_anchors(block, args.anchors + block.first_tile);
  __syncthreads();

  // The first of equal anchors keeps the slot, whichever block comes first.
  u32 anchor = has_tile(block) ? args.anchors[block.first_tile + threadIdx.x] : NO_ANCHOR;
  if (anchor != NO_ANCHOR)
    atomicMin(&args.anchor_slots[anchor_slot(block, AnchorBytes(region_of(block), anchor))],
              anchor);

  u32 literal_cost = args.is_zstd ? estimate_literal_cost(shared, block) : 8 * BIT_COST;
  count_repeats(shared, block, literal_cost > COSTLY_LITERAL);
  count_stride_hits(shared, block);
  __syncthreads();

  if (warp_id() != 0) return;
  u32 best = all_reduce(shared.stride_hits[lane_id()] * WARP + (WARP - 1 - lane_id()), Greatest());
  u32 stride = best / WARP * STRIDE_RARITY > shared.sampled ? WARP - best % WARP : 0;
  bool has_matches = stride || shared.repeats * REPEAT_RARITY > shared.sampled;
  if (lane_id() == 0) args.probes[blockIdx.x] = {has_matches, u8(stride), u8(literal_cost)};
}

KERNEL(link_anchors, LinkAnchorsArgs) {
  CompressBlock block = args.blocks[blockIdx.x];
  Source region = region_of(block);
  u32 offset = 0;
  if (has_tile(block)) {
    u32& anchor = args.anchors[block.first_tile + threadIdx.x];
    if (anchor != NO_ANCHOR) {
      AnchorBytes bytes(region, anchor);
      u32 first = args.anchor_slots[anchor_slot(block, bytes)];
      if (first < anchor && bytes.common_prefix(AnchorBytes(region, first)) == AnchorBytes::SIZE)
        offset = anchor - first;
    }
    anchor = offset;
  }
  if (__syncthreads_or(offset) && threadIdx.x == 0) args.probes[blockIdx.x].has_matches = true;
}

}  // namespace compress
