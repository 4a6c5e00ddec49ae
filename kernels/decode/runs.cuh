// Reads any number out of RLE, bit-packed or DELTA data, by the table of runs that the host made.
#pragma once

#include "../window.cuh"
#include "../abi/decode.h"

DEVICE u32 run_of(Runs table, u32 index) {
  return last_at_most(table.count, index, [&](u32 i) { return table.runs[i].first; });
}

// Reads only the aligned words that hold the number's bits.
DEVICE u64 unpack(const u8* data, const Run& run, u32 index) {
  if (!run.width) return run.base;
  u64 bit = run.at * 8 + u64(index - run.first) * run.width;
  const u32* words = reinterpret_cast<const u32*>(data) + bit / 32;
  u32 skew = bit % 32;
  u64 bits = words[0] >> skew;
  if (skew + run.width > 32) bits |= u64(words[1]) << (32 - skew);
  if (skew + run.width > 64) bits |= u64(words[2]) << (64 - skew);
  return run.base + (bits & ~0ull >> (64 - run.width));
}

DEVICE u64 packed_at(const EncodedPage& page, u32 index) {
  return unpack(page.data, page.packed.runs[run_of(page.packed, index)], index);
}
