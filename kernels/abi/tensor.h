#pragma once

constexpr u32 NUMBER_SIGNED = 0;
constexpr u32 NUMBER_UNSIGNED = 1;
constexpr u32 NUMBER_FLOAT = 2;
constexpr u32 NUMBER_BFLOAT = 3;

struct NumberType {
  u32 kind;
  u32 size;
};

// Converts `count` values into every `stride`th element of a tensor, from the element `first`.
struct PlaceElementsArgs {
  static constexpr u32 THREADS = 256;
  const u8* values;
  const u32* skipped;  // how many values come before the first; null for none
  u8* tensor;
  u64* misfit;  // lowered to each element whose value does not fit
  NumberType from;
  NumberType to;
  u64 first;
  u64 stride;
  u64 count;
};
