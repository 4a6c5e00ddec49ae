// Finds the best match at each position of a tile, one thread a position.
#pragma once

#include "parse.cuh"

namespace compress {

constexpr u32 HASH_SLOTS_LOG = 12;
// Longer keys go in at every other position only, which doubles their table's reach.
constexpr u32 LONG_KEY_STEP = 2;
// A match is measured up to here. The parser joins the pieces of a longer one.
constexpr u32 MEASURED_LENGTH = 60;

// A position in a region, and the bytes around it.
struct Place {
  using Window = Bytes<4>;
  static constexpr u32 BEHIND = 4, AHEAD = Window::SIZE - BEHIND;
  // More room than this makes no difference, not even to which words are read.
  static constexpr u32 AMPLE_ROOM = MEASURED_LENGTH + 4;

  Source region;
  u32 position;
  u32 room;  // for a match; 0 if none can start here
  Window window;

  __device__ __forceinline__ Place(Source region, u32 position, u32 room)
      : region(region),
        position(position),
        room(room),
        window(region, room ? position - BEHIND : 0, room ? BEHIND + room : 1) {}

  __device__ __forceinline__ u32 short_hash() const { return hash_words(window.words[1]); }
  __device__ __forceinline__ u32 long_hash() const {
    return hash_words(window.words[1], window.words[2]);
  }
  __device__ __forceinline__ bool has_long_key() const { return room >= 8; }
};

// Calls `work` with this thread's place in the tile at `tile_start`, where matches stop at `end`.
// Nearly all tiles have ample room, and get code without bounds checks.
template <class Work>
DEVICE void with_place(Source region, u32 tile_start, u32 end, Work work) {
  u32 position = tile_start + threadIdx.x;
  if (tile_start > 0 && tile_start + MATCH_TILE + Place::AMPLE_ROOM <= end)
    work(Place(region, position, Place::AMPLE_ROOM));
  else
    work(Place(region, position,
               position >= Place::BEHIND && position + MIN_MATCH <= end ? end - position : 0));
}

// Remembers where keys were seen. An entry is a position above some more bits of the hash. Among
// the writers of a slot the first position of the latest tile wins, so their order has no effect,
// and a position can find both a match in its own tile and, by looking earlier, one before it.
struct HashTable {
  static constexpr u32 TAG_BITS = 32 - MAX_REGION_LOG;
  u32 slots[1 << HASH_SLOTS_LOG];

  __device__ __forceinline__ u32& slot(u32 hash) { return slots[hash >> (32 - HASH_SLOTS_LOG)]; }

  __device__ __forceinline__ void insert(u32 hash, u32 position) {
    atomicMax(&slot(hash), position << TAG_BITS ^ mask(hash));
  }

  // Where the key may have been seen. A wrong tag turns into a position beyond any region.
  __device__ __forceinline__ u32 find(u32 hash) {
    u32 entry = slot(hash) ^ mask(hash);
    return __funnelshift_r(entry, entry, TAG_BITS);
  }

  // The tag, below the bits that reverse the order within a tile.
  DEVICE u32 mask(u32 hash) {
    return (MATCH_TILE - 1) << TAG_BITS |
           (hash >> (32 - HASH_SLOTS_LOG - TAG_BITS)) % (1 << TAG_BITS);
  }
};

struct SeenKeys {
  HashTable short_keys, long_keys;

  __device__ void clear() {
    for (u32 i = threadIdx.x; i < 1 << HASH_SLOTS_LOG; i += MATCH_TILE)
      short_keys.slots[i] = long_keys.slots[i] = 0;
  }

  __device__ __forceinline__ void insert(const Place& place) {
    if (place.room) short_keys.insert(place.short_hash(), place.position);
    if (place.has_long_key() && place.position % LONG_KEY_STEP == 0)
      long_keys.insert(place.long_hash(), place.position);
  }

  // Inserts a tile, and returns the most promising offset for each of its positions, or 0.
  __device__ __forceinline__ u32 exchange(const Place& place) {
    u32 short_before = short_keys.find(place.short_hash()),
        long_before = long_keys.find(place.long_hash());
    __syncthreads();
    insert(place);
    __syncthreads();
    u32 seen = place.position;
    auto prefer = [&](u32 found) { seen = found < place.position ? found : seen; };
    prefer(short_before);
    prefer(short_keys.find(place.short_hash()));
    if (place.has_long_key()) {
      prefer(long_before);
      prefer(long_keys.find(place.long_hash()));
    }
    return place.position - seen;
  }
};

// The best match so far at one position. All but its offset is packed, with the gain on top, so
// that one shuffle moves it and one comparison ranks it.
class Candidate {
  static constexpr u32 BEHIND_SHIFT = 5, LENGTH_SHIFT = 8, GAIN_SHIFT = 16;
  static constexpr i32 NONE = INT32_MIN;
  using Step = Bytes<2>;
  static_assert((MEASURED_LENGTH - Place::AHEAD) % Step::SIZE == 0);

 public:
  __device__ explicit Candidate(u32 literal_cost) : literal_cost(literal_cost) {}

  __device__ __forceinline__ u32 length() const { return u8(packed >> LENGTH_SHIFT); }
  __device__ __forceinline__ u32 offset() const { return best_offset; }

  __device__ __forceinline__ void consider(const Place& place, u32 offset, u32 cost) {
    if (offset == 0 || place.room == 0 || offset + Place::BEHIND > place.position) return;
    if (length() == MEASURED_LENGTH || offset == best_offset) return;
    Place::Window source(place.region, place.position - offset - Place::BEHIND,
                         Place::BEHIND + place.room);
    u32 length = place.window.common_prefix(source, Place::BEHIND / 4);
    u32 limit = Least()(place.room, MEASURED_LENGTH);
#pragma unroll 1
    for (u32 compared = Place::AHEAD; length == compared && length < limit;
         compared += Step::SIZE) {
      u32 at = place.position + length;
      // With ample room, a word more than a step makes every load unconditional.
      u32 valid = place.room < Place::AMPLE_ROOM ? limit - length : Step::SIZE + 4;
      length += Step(place.region, at, valid).common_prefix(Step(place.region, at - offset, valid));
    }
    if (place.room < MEASURED_LENGTH) length = Least()(length, place.room);
    u32 behind = u32(__clz(place.window.words[0] ^ source.words[0])) / 8;
    i32 found = (length * literal_cost - cost) << GAIN_SHIFT | length << LENGTH_SHIFT |
                behind << BEHIND_SHIFT | lane_id();
    if (length >= MIN_MATCH && found > packed) packed = found, best_offset = offset;
  }

  // Takes over a better match from up to three lanes on, if it also covers the bytes in between.
  __device__ __forceinline__ void extend_backwards() {
    i32 one_byte = (literal_cost << GAIN_SHIFT) + (1 << LENGTH_SHIFT) - (1 << BEHIND_SHIFT);
#pragma unroll
    for (i32 distance = 1; distance <= 2; distance++) {
      i32 later = __shfl_down_sync(ALL_LANES, packed, distance);
      if (lane_id() + distance < WARP && u8(later) >> BEHIND_SHIFT >= distance)
        packed = Greatest()(packed, later + distance * one_byte);
    }
    best_offset = __shfl_sync(ALL_LANES, best_offset, u32(packed) % WARP);
  }

  // Whether the match pays, and waiting a byte or two for another would not pay more.
  __device__ __forceinline__ bool is_worth_taking() const {
    i32 gain = packed >> GAIN_SHIFT;
    bool worth = gain > 0;
#pragma unroll
    for (i32 distance = 1; distance <= 2; distance++)
      worth &=
          __shfl_down_sync(ALL_LANES, gain, distance) <= gain + distance * i32(literal_cost) / 2;
    return worth;
  }

 private:
  u32 literal_cost;
  i32 packed = NONE;
  u32 best_offset = 0;
};

}  // namespace compress
