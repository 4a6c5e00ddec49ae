// Finds rows in the window, which holds them in the batches they arrived in.
#pragma once

#include "common.cuh"
#include "abi/order.h"
#include "abi/shred.h"

struct Row {
  u32 batch;
  u32 index;
};

DEVICE Row find_row(Batches window, u32 row) {
  u32 batch = last_at_most(window.count, row, [&](u32 i) { return window.batches[i].first_row; });
  return {batch, u32(row - window.batches[batch].first_row)};
}

// Two running sums share a word, so that one scan serves both.
DEVICE u32 low_half(u64 sums) { return u32(sums); }
DEVICE u32 high_half(u64 sums) { return u32(sums >> 32); }

// Reads 1, 2, 4 or 8 aligned bytes.
DEVICE u64 load_unsigned(const u8* at, u32 size) {
  switch (size) {
    case 1: return *at;
    case 2: return *reinterpret_cast<const u16*>(at);
    case 4: return *reinterpret_cast<const u32*>(at);
    default: return *reinterpret_cast<const u64*>(at);
  }
}

DEVICE i64 sign_extend(u64 value, u32 size) {
  u32 unused = 64 - 8 * size;
  return i64(value << unused) >> unused;
}

DEVICE bool bit_at(const u8* bits, u64 index) { return bits[index / 8] >> (index % 8) & 1; }

DEVICE i64 offset_at(const Array& array, u32 index, u32 size) {
  return i64(load_unsigned(array.values + u64(index) * size, size)) - array.first_offset;
}

DEVICE bool is_valid(const Array& array, u32 index) {
  return !array.validity || bit_at(array.validity, u64(array.validity_bit) + index);
}

// The first item of a list.
DEVICE u32 list_start(const Array& array, const Step& step, u32 index) {
  if (step.kind == STEP_LIST) return offset_at(array, index, step.size);
  return array.is_unpacked ? offset_at(array, index, 4) : index * step.size;
}

DEVICE Span string_at(Source source, Slot slot) {
  const Array& array = source.arrays[slot.batch];
  if (array.is_unpacked) return reinterpret_cast<const Span*>(array.values)[slot.index];
  if (source.read == READ_STRING) {
    i64 start = offset_at(array, slot.index, source.size);
    return {array.data + start, u64(offset_at(array, slot.index + 1, source.size) - start)};
  }
  constexpr u32 LONGEST_INLINE = 12;
  const u32* view = reinterpret_cast<const u32*>(array.values) + 4 * u64(slot.index);
  if (view[0] <= LONGEST_INLINE) return {reinterpret_cast<const u8*>(view + 1), view[0]};
  return {array.data + reinterpret_cast<const i64*>(array.data)[view[2]] + view[3], view[0]};
}
