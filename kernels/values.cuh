// Reads, compares and hashes the gathered values of a leaf.
#pragma once

#include "window.cuh"
#include "abi/encode.h"

// A value as PLAIN writes it: a string has its length in front.
DEVICE Span plain_at(const Values& values, u32 index) {
  if (!values.offsets) return {values.data + u64(index) * values.size, values.size};
  u32 start = values.offsets[index];
  return {values.data + start, values.offsets[index + 1] - start};
}

DEVICE Span value_at(const Values& values, u32 index) {
  Span plain = plain_at(values, index);
  return values.offsets ? Span{plain.data + 4, plain.size - 4} : plain;
}

// Reads four bytes at any alignment.
DEVICE u32 load_word(const u8* at) {
  u32 skew = uintptr_t(at) & 3;
  const u32* words = reinterpret_cast<const u32*>(at - skew);
  return skew ? __funnelshift_r(words[0], words[1], 8 * skew) : words[0];
}

DEVICE u32 shared_prefix(Span a, Span b) {
  u32 limit = Least()(a.size, b.size), size = 0;
  while (size + 4 <= limit && load_word(a.data + size) == load_word(b.data + size)) size += 4;
  while (size < limit && a.data[size] == b.data[size]) size++;
  return size;
}

DEVICE const Table& table_of(const Tables& chunks, u32 value) {
  return chunks.tables[last_at_most(chunks.count, value, [&](u32 i) { return chunks.tables[i].first_value; })];
}

// XXH64 with seed 0, which Parquet's Bloom filters prescribe.
namespace xxh64 {

constexpr u64 PRIME_1 = 0x9E3779B185EBCA87, PRIME_2 = 0xC2B2AE3D27D4EB4F, PRIME_3 = 0x165667B19E3779F9,
              PRIME_4 = 0x85EBCA77C2B2AE63, PRIME_5 = 0x27D4EB2F165667C5;

DEVICE u64 rotate(u64 value, u32 bits) { return value << bits | value >> (64 - bits); }
DEVICE u64 load(const u8* at) { return load_word(at) | u64(load_word(at + 4)) << 32; }
DEVICE u64 absorb(u64 state, u64 input) { return rotate(state + input * PRIME_2, 31) * PRIME_1; }

DEVICE u64 avalanche(u64 state) {
  state = (state ^ state >> 33) * PRIME_2;
  state = (state ^ state >> 29) * PRIME_3;
  return state ^ state >> 32;
}

DEVICE u64 hash(Span bytes) {
  const u8 *at = bytes.data, *end = at + bytes.size;
  u64 state = PRIME_5;
  if (bytes.size >= 32) {
    u64 lanes[4] = {PRIME_1 + PRIME_2, PRIME_2, 0, 0 - PRIME_1};
    for (; end - at >= 32; at += 32)
      for (u32 i = 0; i < 4; i++) lanes[i] = absorb(lanes[i], load(at + 8 * i));
    state = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (u32 i = 0; i < 4; i++) state = (state ^ absorb(0, lanes[i])) * PRIME_1 + PRIME_4;
  }
  state += bytes.size;
  for (; end - at >= 8; at += 8) state = rotate(state ^ absorb(0, load(at)), 27) * PRIME_1 + PRIME_4;
  for (; end - at >= 4; at += 4) state = rotate(state ^ load_word(at) * PRIME_1, 23) * PRIME_2 + PRIME_3;
  for (; at < end; at++) state = rotate(state ^ *at * PRIME_5, 11) * PRIME_1;
  return avalanche(state);
}

}  // namespace xxh64
