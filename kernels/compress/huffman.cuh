// Huffman codes for literals (RFC 8878, section 4.2). Thread `i` stands for the byte value `i`.
#pragma once

#include "fse.cuh"

namespace compress {

struct HuffmanCode {
  static constexpr u32 MAX_BITS = 11;
  static constexpr u32 LENGTH_BITS = 4;
  static constexpr u32 WEIGHTS_MAX_LOG = 6;
  static constexpr u32 MAX_DIRECT_WEIGHTS = 128;
  static constexpr u32 MAX_CODED_WEIGHTS_SIZE = 127;
  static constexpr u32 WARPS = ZSTD_THREADS / WARP;
  using Scan = cub::BlockScan<u32, ZSTD_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

  u16 codes[BYTE_VALUES];  // the code, above its length
  u8 description[BYTE_VALUES];
  u32 description_size;  // 0 if the format cannot describe this code
  u32 total_bits;        // of all the literals

  u32 counts[BYTE_VALUES];  // the input
  u32 leaves[BYTE_VALUES];
  u32 packages[BYTE_VALUES];
  __align__(16) u32 merged[2 * BYTE_VALUES];
  u8 lengths_by_rank[BYTE_VALUES];
  u8 weights[BYTE_VALUES];
  u32 group_ranges[ZSTD_THREADS];  // of the symbols that share a weight and a warp
  Scan::TempStorage scan;
  u32 last_symbol;
  FseTable weights_table;

  // Finds the optimal lengths for `used` symbols, two or more, and sets `total_bits`.
  __device__ void measure(u32 used) {
    u32 symbol = threadIdx.x, count = counts[symbol];
    u32 rank = rank_by_count(count) - (BYTE_VALUES - used);
    if (count) leaves[rank] = count;
    if (symbol == 0) total_bits = last_symbol = 0;
    if (symbol < FseTable::SYMBOLS) weights_table.counts[symbol] = 0;
    __syncthreads();
    lengths_by_rank[threadIdx.x] = package_merge(used);
    __syncthreads();
    u32 length = count ? lengths_by_rank[rank] : 0;
    weights[symbol] = count ? lengths_by_rank[0] + 1 - length : 0;
    u32 bits = all_reduce(count * length, Plus()),
        last = all_reduce(count ? symbol : 0, Greatest());
    if (lane_id() == 0) {
      atomicAdd(&total_bits, bits);
      atomicMax(&last_symbol, last);
    }
    __syncthreads();
  }

  // Assigns the codes that `measure` chose, and describes them.
  __device__ void build() {
    u32 symbol = threadIdx.x, weight = weights[symbol];
    if (symbol < last_symbol) atomicAdd(&weights_table.counts[weight], 1u);
    // Codes ascend by weight, then by symbol, and each covers a range of the longest codes.
    u32 range = (1u << weight) / 2, peers = __match_any_sync(ALL_LANES, weight);
    u32 group = weight * WARPS + warp_id(), start = __popc(peers & lanes_below()) * range;
    group_ranges[threadIdx.x] = 0;
    __syncthreads();
    if (weight && start == 0) group_ranges[group] = __popc(peers) * range;
    __syncthreads();
    Scan(scan).ExclusiveSum(group_ranges[threadIdx.x], group_ranges[threadIdx.x]);
    __syncthreads();
    start += group_ranges[group];
    if (weight) codes[symbol] = start / range << LENGTH_BITS | (lengths_by_rank[0] + 1 - weight);
    if (warp_id() == 0) describe();
    __syncthreads();
  }

  __device__ __forceinline__ BitField encode(u32 symbol) const {
    u32 code = codes[symbol];
    return {code >> LENGTH_BITS, code % (1 << LENGTH_BITS)};
  }

 private:
  __device__ u32 rank_by_count(u32 count) {
    u32 key = merged[threadIdx.x] = count * BYTE_VALUES + threadIdx.x, rank = 0;
    __syncthreads();
#pragma unroll 16
    for (u32 other = 0; other < BYTE_VALUES; other++) rank += (merged[other] - key) >> 31;
    return rank;
  }

  DEVICE u32 count_below(const u32* sorted, u32 size, u32 limit) {
    return last_at_most(size + 1, limit, [=](u32 count) { return sorted[count - 1] + 1; });
  }

  // Larmore and Hirschberg's algorithm for codes of limited length. Each level is a merge of two
  // sorted lists, in which every item finds its own place. Returns the length of leaf
  // `threadIdx.x`.
  __device__ u32 package_merge(u32 used) {
    u32 item = threadIdx.x, package_count = 0;
    u32 places[MAX_BITS];
#pragma unroll
    for (u32 level = 0; level < MAX_BITS; level++) {
      places[level] = ~0u;
      if (item < used) {
        places[level] = item + count_below(packages, package_count, leaves[item]);
        merged[places[level]] = leaves[item];
      }
      if (item < package_count)
        merged[item + count_below(leaves, used, packages[item] + 1)] = packages[item];
      __syncthreads();
      package_count = (used + package_count) / 2;
      if (item < package_count) packages[item] = merged[2 * item] + merged[2 * item + 1];
      __syncthreads();
    }
    u32 taken = 2 * used - 2, length = 0;
#pragma unroll
    for (u32 level = MAX_BITS; level-- > 0;) {
      length += places[level] < taken;
      taken = 2 * (taken - __syncthreads_count(places[level] < taken));
    }
    return length;
  }

  // Lists the weights of all symbols but the last, in the shorter of the two forms.
  __device__ void describe() {
    u32 count = last_symbol;
    // A table of one symbol would spend no bits, and so could not mark the end.
    if (lane_id() == 0 && weights_table.counts[weights[0]] == count)
      weights_table.counts[weights[0] ^ 1] = 1;
    __syncwarp();
    weights_table.build(WEIGHTS_MAX_LOG);
    if (lane_id() != 0) return;
    u32 size = count >= 2 ? code_weights(count) : ~0u;
    if (count <= MAX_DIRECT_WEIGHTS && (count + 1) / 2 <= size) {
      size = (count + 1) / 2;
      description[0] = MAX_CODED_WEIGHTS_SIZE + count;
      for (u32 i = 0; i < count; i += 2)
        description[1 + i / 2] = weights[i] << 4 | (i + 1 < count ? weights[i + 1] : 0);
    } else {
      description[0] = size;
    }
    description_size = size <= MAX_CODED_WEIGHTS_SIZE ? 1 + size : 0;
  }

  // Two states take turns, from the last weight to the first.
  __device__ u32 code_weights(u32 count) {
    const FseTable& table = weights_table;
    SerialBits out{description + 1};
    auto put = [&](BitField field) { out.put(field.value, field.bits); };
    table.describe(out);
    u32 state = table.first_state(weights[count - 1]),
        waiting = table.first_state(weights[count - 2]);
    for (u32 i = count - 2; i-- > 0;) {
      put(table.encode(state, table.steps[weights[i]]));
      u32 next = waiting;
      waiting = state;
      state = next;
    }
    put(table.last_field(state));
    put(table.last_field(waiting));
    out.put(1, 1);
    out.pad();
    return out.size;
  }
};

}  // namespace compress
