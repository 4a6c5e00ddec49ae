// What every kernel file starts with.
#pragma once

#include <stdint.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;  // the type that CUDA's atomics take
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = long long;

#include "abi/common.h"

// A kernel takes one struct from abi/, by the name `args`.
#ifndef KERNEL
#define KERNEL(name, Args) \
  extern "C" __global__ void __launch_bounds__(Args::THREADS) name(const Args args)
#endif

#define DEVICE static __device__ __forceinline__

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

struct Least {
  template <class T>
  __device__ T operator()(T a, T b) const { return b < a ? b : a; }
};

struct Greatest {
  template <class T>
  __device__ T operator()(T a, T b) const { return a < b ? b : a; }
};

DEVICE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE u32 bit_width(u64 value) { return 64 - __clzll(value); }

DEVICE u32 varint_size(u64 value) { return (bit_width(value | 1) + 6) / 7; }

DEVICE u32 put_varint(u8* out, u64 value) {
  u32 size = 0;
  for (; value >= 128; value >>= 7) out[size++] = u8(value | 128);
  out[size++] = u8(value);
  return size;
}

DEVICE void put_little_endian(u8* out, u64 value, u32 size) {
  for (u32 i = 0; i < size; i++) out[i] = u8(value >> (8 * i));
}

// The last index below `count` whose start is at most `target`; start(0) must be.
template <class Start>
DEVICE u32 last_at_most(u32 count, u64 target, Start start) {
  u32 low = 0, high = count;
  while (high - low > 1) {
    u32 middle = low + (high - low) / 2;
    if (start(middle) <= target) low = middle; else high = middle;
  }
  return low;
}

// `threads` threads copy bytes at any alignment. Reads stay in the aligned words that hold them.
DEVICE void copy_bytes(u8* to, const u8* from, u64 size, u32 thread, u32 threads) {
  u64 head = Least()(size, u64(-uintptr_t(to) & 3));
  u64 words = (size - head) / 4;
  for (u64 i = thread; i < head; i += threads) to[i] = from[i];
  u32 skew = uintptr_t(from + head) & 3;
  const u32* in = reinterpret_cast<const u32*>(from + head - skew);
  u32* out = reinterpret_cast<u32*>(to + head);
#pragma unroll 4
  for (u64 i = thread; i < words; i += threads)
    out[i] = skew ? __funnelshift_r(in[i], in[i + 1], 8 * skew) : in[i];
  for (u64 i = head + 4 * words + thread; i < size; i += threads) to[i] = from[i];
}
