// The match finder of all three codecs. A thread block walks through its block a tile at a time.
//
// Every position finds its own best match. A parse is then a path through those: from the end of
// one match to the next position that is worth taking. Each warp works out where the path would
// leave it for every lane at which it might enter, so that linking the warps takes one step each.
#include "candidates.cuh"

namespace compress {

constexpr u32 TILE_WARPS = MATCH_TILE / WARP;
// Bytes before the block whose keys are inserted first.
constexpr u32 WARM_UP_SIZE = 64 * MATCH_TILE;
// Tiles from which a far offset is taken: a repeat may begin before its first anchor is linked.
constexpr u32 FAR_OFFSET_TILES = 3;

constexpr u32 MATCH_COST = 10 * BIT_COST;  // without the bits of its offset
constexpr u32 REPEATED_OFFSET_COST = 2 * BIT_COST;
// In zstd a block that keeps to its stride spends next to nothing on sequences.
constexpr u32 OFF_STRIDE_COST = 10 * BIT_COST;

// A point of the path, with the match that ends there, if one does.
struct Waypoint {
  static constexpr u32 POSITION_BITS = 9;
  static_assert(MATCH_TILE + MEASURED_LENGTH + Place::BEHIND <= 1 << POSITION_BITS);
  u32 packed;

  DEVICE Waypoint after(u32 start, u32 length, u32 offset) {
    return {(offset << 1 | (length >= MEASURED_LENGTH)) << POSITION_BITS | (start + length)};
  }

  __device__ __forceinline__ u32 position() const {
    return packed % (1 << POSITION_BITS);
  }  // in the tile
  __device__ __forceinline__ u32 offset() const { return packed >> (POSITION_BITS + 1); }
  __device__ __forceinline__ bool may_go_on() const { return packed >> POSITION_BITS & 1; }
  __device__ __forceinline__ Waypoint of_lane(u32 lane) const {
    return {__shfl_sync(ALL_LANES, packed, lane)};
  }
};

// Matches above literals, so that one sum counts both.
constexpr u32 MATCHES_SHIFT = 16;

struct MatchStorage {
  SeenKeys seen;
  Waypoint exits[MATCH_TILE];  // from its warp, for a path that enters at each position
  Waypoint tile_exit;
  u32 counts_before[TILE_WARPS + 1];  // each warp, summed over the tiles so far
  u32 far_offsets[MATCH_TILE];
};

// The first of `lanes` at or after `lane`, or WARP.
DEVICE u32 first_lane_from(u32 lanes, u32 lane) {
  return lane < WARP ? __clz(__brev(lanes >> lane << lane)) : WARP;
}

// The lanes whose matches a path takes if it enters the warp at this lane.
DEVICE u32 trace_paths(bool is_worth_taking, u32 length) {
  u32 starts = __ballot_sync(ALL_LANES, is_worth_taking);
  u32 path = 1u << lane_id(), next = first_lane_from(starts, lane_id() + length);
#pragma unroll
  for (u32 matches = 1; matches < WARP / MIN_MATCH; matches *= 2) {
    u32 onward = __shfl_sync(ALL_LANES, path, next), beyond = __shfl_sync(ALL_LANES, next, next);
    if (next < WARP) path |= onward, next = beyond;
  }
  u32 first = first_lane_from(starts, lane_id());
  path = __shfl_sync(ALL_LANES, path, first);
  return first < WARP ? path : 0;
}

// What the path makes of one position.
struct Role {
  bool is_literal, starts_match;
};

// Follows the path from `entry` through the tile. `shared.tile_exit` is valid after a barrier.
DEVICE Role follow_path(MatchStorage& shared, const Candidate& match, Waypoint entry) {
  u32 warp_start = warp_id() * WARP, warp_end = warp_start + WARP;
  u32 path = trace_paths(match.is_worth_taking(), match.length());
  Waypoint end = Waypoint::after(threadIdx.x, match.length(), match.offset());
  Waypoint last = end.of_lane(floor_log2(path | 1));
  shared.exits[threadIdx.x] = path && last.position() >= warp_end ? last : Waypoint{warp_end};
  __syncthreads();

  while (entry.position() < warp_start) entry = shared.exits[entry.position()];
  bool enters = entry.position() < warp_end;
  if (threadIdx.x == MATCH_TILE - 1)
    shared.tile_exit = enters ? shared.exits[entry.position()] : entry;
  path = __shfl_sync(ALL_LANES, enters ? path : 0, entry.position());
  u32 earlier = path & lanes_below();
  Waypoint previous = end.of_lane(floor_log2(earlier | 1));
  if (!earlier) previous = entry;
  bool is_taken = path >> lane_id() & 1;
  bool continues = previous.position() == threadIdx.x && previous.offset() == match.offset();
  return {!is_taken && previous.position() <= threadIdx.x, is_taken && !continues};
}

// Returns the block's literals and matches before this position: those of earlier warps up to this
// tile, and those of this and later warps up to the last tile, which `later_warps` keeps.
DEVICE u32 count_roles(MatchStorage& shared, Role role, u32& later_warps) {
  u32 literals = __ballot_sync(ALL_LANES, role.is_literal),
      matches = __ballot_sync(ALL_LANES, role.starts_match);
  auto count = [=](u32 lanes) {
    return __popc(matches & lanes) << MATCHES_SHIFT | __popc(literals & lanes);
  };
  if (warp_id() < lane_id() && lane_id() <= TILE_WARPS)
    atomicAdd(&shared.counts_before[lane_id()], count(ALL_LANES));
  __syncthreads();
  u32 before = later_warps + shared.counts_before[warp_id()] + count(lanes_below());
  later_warps = shared.counts_before[TILE_WARPS] - shared.counts_before[warp_id()];
  return before;
}

// Gives each tile the offset of the nearest linked anchor from it on, or 0.
DEVICE void load_far_offsets(MatchStorage& shared, const CompressBlock& block,
                             const u32* far_offsets) {
  u32 offset = 0;
  for (u32 tile = threadIdx.x + FAR_OFFSET_TILES; tile-- > threadIdx.x;)
    if (tile * MATCH_TILE < block.size && far_offsets[tile]) offset = far_offsets[tile];
  shared.far_offsets[threadIdx.x] = offset;
}

KERNEL(find_matches, FindMatchesArgs) {
  __shared__ MatchStorage shared;
  CompressBlock block = args.blocks[blockIdx.x];
  if (!block.parse) return;
  BlockProbe probe = args.probes[blockIdx.x];
  Source region = region_of(block);
  u32 matches_end = block.history + block.size - Least()(args.final_literals, block.size);

  shared.seen.clear();
  if (threadIdx.x <= TILE_WARPS) shared.counts_before[threadIdx.x] = 0;
  load_far_offsets(shared, block, args.far_offsets + block.first_tile);
  __syncthreads();
#pragma unroll 2
  for (u32 at = block.history - Least()(block.history, WARM_UP_SIZE); at < block.history;
       at += MATCH_TILE)
    with_place(region, at, matches_end, [&](const Place& place) { shared.seen.insert(place); });
  __syncthreads();

  u32 match_cost = MATCH_COST + (args.is_zstd && probe.stride ? OFF_STRIDE_COST : 0);
  auto cost = [=](u32 offset) { return match_cost + BIT_COST * floor_log2(offset | 1); };
  u32 stride_cost = args.is_zstd ? REPEATED_OFFSET_COST : cost(probe.stride);
  Parse parse(block);
  Waypoint entry{0};
  u32 later_warps = 0;
  for (u32 tile = 0; tile * MATCH_TILE < block.size; tile++) {
    u32 at = tile * MATCH_TILE + threadIdx.x;
    Candidate match(probe.literal_cost);
    with_place(region, block.history + tile * MATCH_TILE, matches_end, [&](const Place& place) {
      u32 seen_offset = shared.seen.exchange(place), far_offset = shared.far_offsets[tile];
      if (entry.may_go_on()) match.consider(place, entry.offset(), REPEATED_OFFSET_COST);
      if (probe.stride) match.consider(place, probe.stride, stride_cost);
      if (far_offset) match.consider(place, far_offset, cost(far_offset));
      match.consider(place, seen_offset, cost(seen_offset));
    });
    match.extend_backwards();

    Role role = follow_path(shared, match, entry);
    role.is_literal &= at < block.size;
    u8 literal = role.is_literal ? block.data[at] : 0;
    u32 before = count_roles(shared, role, later_warps);
    if (role.is_literal) parse.literals[u16(before)] = literal;
    if (role.starts_match)
      parse.set_record(before >> MATCHES_SHIFT, match.offset(), at, u16(before));
    entry = {shared.tile_exit.packed - MATCH_TILE};
  }
  u32 total = shared.counts_before[TILE_WARPS];
  if (threadIdx.x == 0) parse.finish(block.size, total >> MATCHES_SHIFT, u16(total));
}

}  // namespace compress
