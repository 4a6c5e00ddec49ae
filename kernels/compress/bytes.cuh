// What the compressors share: warp helpers, unaligned loads, and byte counts.
#pragma once

#include "../common.cuh"
#include "../abi/compress.h"

namespace compress {

DEVICE u32 lane_id() { return threadIdx.x % WARP; }
DEVICE u32 warp_id() { return threadIdx.x / WARP; }
DEVICE u32 lanes_below() { return (1u << lane_id()) - 1; }
DEVICE u32 floor_log2(u32 value) { return 31 - __clz(value); }

// Combines the values of each `LANES` neighbours, and gives all of them the result.
template <u32 LANES = WARP, class Op>
DEVICE u32 all_reduce(u32 value, Op op) {
#pragma unroll
  for (u32 flip = 1; flip < LANES; flip *= 2)
    value = op(value, __shfl_xor_sync(ALL_LANES, value, flip));
  return value;
}

struct Plus {
  __device__ u32 operator()(u32 a, u32 b) const { return a + b; }
};

// Bytes at any address, as the aligned words that hold them.
struct Source {
  const u32* words;
  u32 skew;

  __device__ __forceinline__ explicit Source(const u8* bytes)
      : words(reinterpret_cast<const u32*>(uintptr_t(bytes) & ~uintptr_t(3))),
        skew(uintptr_t(bytes) & 3) {}
};

// Bytes in registers.
template <u32 WORDS>
struct Bytes {
  static constexpr u32 SIZE = 4 * WORDS;
  u32 words[WORDS];

  // Reads only the aligned words that hold the first `valid` bytes, of which there must be some.
  // The bytes after those are arbitrary.
  __device__ __forceinline__ Bytes(Source source, u32 at, u32 valid = SIZE) {
    u32 skew = (source.skew + at) % 4;
    const u32* aligned = source.words + (source.skew + at) / 4;
    u32 low = aligned[0];
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) {
      u32 high = 4 * (i + 1) < skew + valid ? aligned[i + 1] : 0;
      words[i] = __funnelshift_r(low, high, 8 * skew);
      low = high;
    }
  }

  __device__ __forceinline__ u32 byte(u32 at) const { return words[at / 4] >> (at % 4 * 8) & 255; }

  __device__ __forceinline__ u32 word(u32 at) const {
    return at % 4 ? __funnelshift_r(words[at / 4], words[at / 4 + 1], at % 4 * 8) : words[at / 4];
  }

  // How many bytes agree with those of `other`, from word `first` on.
  __device__ __forceinline__ u32 common_prefix(const Bytes& other, u32 first = 0) const {
    u32 agreed = SIZE, difference = 1;
#pragma unroll
    for (u32 i = WORDS; i-- > first;)
      if (words[i] != other.words[i]) agreed = 4 * i, difference = words[i] ^ other.words[i];
    return agreed - 4 * first + u32(__ffs(difference) - 1) / 8;
  }
};

// Only the high bits are well mixed.
DEVICE u32 hash_words(u32 first, u32 second = 0) {
  return first * 0x9E3779B1u + second * 0x85EBCA77u;
}

// Calls `work` with the least of `size` and FULL. The usual case gets code without bounds checks.
template <u32 FULL, class Work>
DEVICE void with_size_up_to(u32 size, Work work) {
  if (size >= FULL) work(FULL);
  else work(size);
}

constexpr u32 BYTE_VALUES = 256;

// A block of one thread for each byte value counts them. Returns the count of the thread's own.
DEVICE u32 count_bytes(u32 (&counts)[BYTE_VALUES], const u8* data, u32 size) {
  using Chunk = Bytes<4>;
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (u32 at = threadIdx.x * Chunk::SIZE; at < size; at += BYTE_VALUES * Chunk::SIZE)
    with_size_up_to<Chunk::SIZE>(size - at, [&](u32 valid) {
      Chunk chunk(Source(data), at, valid);
#pragma unroll
      for (u32 i = 0; i < Chunk::SIZE; i++)
        if (i < valid) atomicAdd(&counts[chunk.byte(i)], 1u);
    });
  __syncthreads();
  return counts[threadIdx.x];
}

}  // namespace compress
