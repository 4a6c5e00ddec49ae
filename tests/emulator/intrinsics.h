// CUDA's keywords and intrinsics for a host compiler. Included ahead of every kernel file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fibers.h"

#define KERNEL(name, Args)                                                         \
  static void name(const Args args);                                               \
  static const bool name##_registered = emulator::register_kernel(                 \
      #name, {[](void* args) { name(*static_cast<Args*>(args)); }, sizeof(Args)}); \
  static void name(const Args args)

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx emulator::position.thread
#define blockIdx emulator::position.block
#define blockDim emulator::position.block_size
#define gridDim emulator::position.grid_size

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulator::block_barrier(); }

inline int __syncthreads_count(int predicate) {
  static int count;
  __syncthreads();
  count = 0;
  __syncthreads();
  count += predicate != 0;
  __syncthreads();
  return count;
}

inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }

inline void __syncwarp(unsigned mask = ~0u) { emulator::warp_exchange(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  return T(emulator::warp_exchange(mask, value)[lane % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const unsigned long long* votes = emulator::warp_exchange(mask, predicate != 0);
  unsigned ballot = 0;
  for (unsigned lane = 0; lane < 32; lane++) ballot |= unsigned(votes[lane]) << lane;
  return ballot & mask;
}

inline unsigned __match_any_sync(unsigned mask, unsigned value) {
  const unsigned long long* values = emulator::warp_exchange(mask, value);
  unsigned peers = 0;
  for (unsigned lane = 0; lane < 32; lane++) peers |= unsigned(values[lane] == value) << lane;
  return peers & mask;
}

inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __clzll(unsigned long long value) { return value ? __builtin_clzll(value) : 64; }

inline unsigned __brev(unsigned value) {
  value = (value & 0x55555555) << 1 | (value >> 1 & 0x55555555);
  value = (value & 0x33333333) << 2 | (value >> 2 & 0x33333333);
  return __builtin_bswap32((value & 0x0F0F0F0F) << 4 | (value >> 4 & 0x0F0F0F0F));
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) >> (shift & 31));
}

// Fibers switch only at barriers, so plain updates are atomic.
#define EMULATED_ATOMIC(name, update)      \
  template <class T, class U>              \
  T name(T* address, U operand) {          \
    T old = *address, value = T(operand);  \
    *address = update;                     \
    return old;                            \
  }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicMin, std::min(old, value))
EMULATED_ATOMIC(atomicMax, std::max(old, value))

template <class T>
T atomicCAS(T* address, T expected, T value) {
  T old = *address;
  if (old == expected) *address = value;
  return old;
}
