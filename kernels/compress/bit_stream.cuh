// Bit streams, lowest bit first: one that a thread writes alone, and one that a block writes.
#pragma once

#include "bytes.cuh"

namespace compress {

constexpr u32 ZSTD_THREADS = EncodeZstdArgs::THREADS;
static_assert(ZSTD_THREADS == BYTE_VALUES, "a thread stands for a byte value");

struct BitField {
  u32 value, bits;
};

// For table descriptions, which are short and serial.
struct SerialBits {
  u8* out;
  u32 size = 0, pending = 0, fill = 0;

  __device__ void put(u32 value, u32 bits) {
    pending |= value << fill;
    for (fill += bits; fill >= 8; fill -= 8, pending >>= 8) out[size++] = u8(pending);
  }

  __device__ void pad() { put(0, -fill & 7); }
};

// Threads append in their order to a ring in shared memory, which drains in whole words.
// All threads make every call together.
class BitStream {
  static constexpr u32 RING_WORDS = 2048;
  using Scan = cub::BlockScan<u32, ZSTD_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  // The most that a thread may add in one `append`.
  static constexpr u32 THREAD_BITS = 32 * (RING_WORDS / ZSTD_THREADS - 1);

  struct Storage {
    u32 ring[RING_WORDS];
    Scan::TempStorage scan;
  };

  // One thread's share of an `append`.
  struct Writer {
    u32* ring;
    u32 word, fill;
    u64 pending = 0;

    __device__ __forceinline__ void put(BitField field) {
      pending |= u64(field.value) << fill;
      fill += field.bits;
      if (fill < 32) return;
      atomicOr(&ring[word++ % RING_WORDS], u32(pending));
      pending >>= 32;
      fill -= 32;
    }
  };

  // Bytes past `capacity` are counted and dropped.
  __device__ BitStream(Storage& storage, u8* out, u32 capacity)
      : storage(storage), out(reinterpret_cast<u32*>(out)), capacity_words((capacity + 3) / 4) {
    for (u32 i = threadIdx.x; i < RING_WORDS; i += ZSTD_THREADS) storage.ring[i] = 0;
    __syncthreads();
  }

  // `write` must put exactly `bits` bits.
  template <class Write>
  __device__ __forceinline__ void append(u32 bits, Write write) {
    u32 start, total;
    Scan(storage.scan).ExclusiveSum(bits, start, total);
    start += position;
    Writer writer{storage.ring, start / 32, start % 32};
    write(writer);
    if (writer.pending) atomicOr(&storage.ring[writer.word % RING_WORDS], u32(writer.pending));
    advance(total);
  }

  // Appends one value, that of thread 0.
  __device__ void put(u32 value, u32 bits) {
    if (threadIdx.x == 0) {
      u64 shifted = u64(value) << position % 32;
      storage.ring[position / 32 % RING_WORDS] |= u32(shifted);
      storage.ring[(position / 32 + 1) % RING_WORDS] |= u32(shifted >> 32);
    }
    advance(bits);
  }

  // The stream must stand at a whole byte.
  __device__ void put_bytes(const u8* bytes, u32 count) {
    constexpr u32 TILE = ZSTD_THREADS * THREAD_BITS / 8;
    u8* ring = reinterpret_cast<u8*>(storage.ring);
    for (u32 first = 0; first < count; first += TILE) {
      u32 tile = Least()(TILE, count - first);
      for (u32 i = threadIdx.x; i < tile; i += ZSTD_THREADS)
        ring[(size() + i) % sizeof(storage.ring)] = bytes[first + i];
      advance(8 * tile);
    }
  }

  // Leaves room for a field that is written to the output after `finish`. Returns its place.
  __device__ u32 skip_bytes(u32 count) {
    advance(8 * count);
    return size() - count;
  }

  // A decoder reads backwards, and finds its start by this last set bit.
  __device__ void put_end_mark() { put(1, 8 - position % 8); }

  __device__ u32 size() const { return position / 8; }

  // Drains the last word, and returns the bytes appended.
  __device__ u32 finish() {
    u32 total = size();
    advance(-position % 32);
    return total;
  }

 private:
  __device__ __forceinline__ void advance(u32 bits) {
    __syncthreads();
    u32 word = position / 32 + threadIdx.x;
    for (position += bits; word < position / 32; word += ZSTD_THREADS) {
      if (word < capacity_words) out[word] = storage.ring[word % RING_WORDS];
      storage.ring[word % RING_WORDS] = 0;
    }
    __syncthreads();
  }

  Storage& storage;
  u32* out;
  u32 capacity_words;
  u32 position = 0;
};

}  // namespace compress
