#pragma once

// A run of values: a page's or a column chunk's.
struct ValueRange {
  u32 first;
  u32 count;
};

constexpr u32 ORDER_SIGNED = 0;
constexpr u32 ORDER_UNSIGNED = 1;
constexpr u32 ORDER_FLOAT = 2;
constexpr u32 ORDER_BYTES = 3;
constexpr u32 ORDER_DECIMAL_BYTES = 4;

// The bits of two numbers, or the addresses and sizes of two strings.
struct PageBounds {
  u64 min;
  u64 max;
  u32 min_size;
  u32 max_size;
};

struct NumberBoundsArgs {
  static constexpr u32 THREADS = 1024;
  Values values;
  const ValueRange* pages;
  PageBounds* bounds;
  u64 order;
};

struct StringBoundsArgs {
  static constexpr u32 THREADS = 512;
  Values values;
  const ValueRange* pages;
  PageBounds* bounds;
  u32 order;
  u32 prefix;  // strings are cut to this many bytes
};

constexpr u32 SAMPLE_SIZE = 2048;

struct Sample {
  u32 distinct;
  u32 seen_once;
  u32 seen_twice;
};

struct SampleChunksArgs {
  static constexpr u32 THREADS = 512;
  Values values;
  const ValueRange* chunks;
  Sample* samples;
};

// A column chunk's hash table or Bloom filter.
struct Table {
  u32* words;  // null if the chunk has none
  u32 first_value;
  u32 mask;  // one less than its slots or blocks
};

struct Tables {
  Values values;
  const Table* tables;
  u64 count;
};

// Leaves the first occurrence of each distinct value in the table.
struct InsertValuesArgs {
  static constexpr u32 THREADS = 256;
  Tables chunks;
  u32* slots;
};

struct MarkFirstsArgs {
  static constexpr u32 THREADS = 256;
  Tables chunks;
  u32* slots;   // replaced by the index of the value's first occurrence
  u64* firsts;  // 1 in the low half and the PLAIN size in the high half, or 0
};

struct PickSumsArgs {
  static constexpr u32 THREADS = 256;
  const ValueRange* chunks;
  const u64* sums;
  u64* picked;  // at the end of each chunk
  u64 count;
};

struct IndexValuesArgs {
  static constexpr u32 THREADS = 256;
  Tables chunks;
  u32* slots;  // replaced by dictionary indices
  const u64* firsts;
  u8* dictionaries;
};

struct FillFiltersArgs {
  static constexpr u32 THREADS = 256;
  Tables chunks;
};

constexpr u32 PREFIX_NONE = 0;
constexpr u32 PREFIX_LENGTH = 1;
constexpr u32 PREFIX_BIT_WIDTH = 2;

// One stream of one page, encoded by one block.
struct PageJob {
  const u8* items;
  u8* out;
  u32* out_size;
  u32 count;
  u32 item_size;
  u32 bits;
  u32 prefix;
};

struct EncodeHybridArgs {
  static constexpr u32 THREADS = 512;
  const PageJob* jobs;
};

struct PackBooleansArgs {
  static constexpr u32 THREADS = 256;
  const PageJob* jobs;
};

struct SplitStreamsArgs {
  static constexpr u32 THREADS = 1024;
  const PageJob* jobs;
};

constexpr u32 DELTA_BLOCK = 128;

struct EncodeDeltasArgs {
  static constexpr u32 THREADS = 128;
  const PageJob* jobs;
};

// Writes each string without the prefix it shares with the one before.
struct SplitStringsArgs {
  static constexpr u32 THREADS = 256;
  Values values;
  const ValueRange* pages;
  const PageJob* jobs;
  u32* prefix_sizes;  // null to share nothing
  u32* suffix_sizes;
};
