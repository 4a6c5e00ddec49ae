#pragma once

// Numbers from `first` up to the next run's: each is `base` plus `width` bits, packed from byte `at`
// of the page. An RLE run has no bits, and a DELTA miniblock has its least delta as the base.
struct Run {
  u64 base;
  u64 at;
  u32 first;
  u32 width;
};

// With no runs, every number is 0.
struct Runs {
  const Run* runs;
  u64 count;
};

constexpr u32 VALUES_PLAIN = 0;
constexpr u32 VALUES_SPLIT = 1;
constexpr u32 VALUES_PACKED = 2;  // booleans
constexpr u32 VALUES_INDICES = 3;
constexpr u32 VALUES_DELTAS = 4;

// A page on the device. The host has checked that its runs and starts stay inside it.
struct EncodedPage {
  const u8* data;
  const u8* values;
  const u32* starts;  // of each PLAIN value from `values`, and their end; null for fixed sizes
  Runs repetitions;
  Runs definitions;
  Runs packed;
  u32 encoding;
  u32 header_size;  // of each value that has a start
  u32 entries;
  u32 value_count;
  // Counted over the column's pages.
  u32 first_word;
  u32 first_tile;
  u64 first_value;
};

struct EncodedPages {
  const EncodedPage* pages;
  u64 count;
};

// What 32 level entries are at one depth of a column. Each page starts a new word.
struct LevelWord {
  u32 slots;
  u32 valid;
  u32 children;  // the slots of the next depth; at the leaf, its values
};

struct MarkLevelsArgs {
  static constexpr u32 THREADS = 256;
  EncodedPages column;
  LevelWord* words;
  u64* counts;  // slots in the low half, children in the high half
  u32 word_count;
  u32 depth;
  u32 slot_level;  // the least definition level of a slot
  u32 valid_level;
  u64 is_leaf;
};

// Any of the three results may be null.
struct PlaceSlotsArgs {
  static constexpr u32 THREADS = 256;
  const LevelWord* words;
  const u64* counts;
  u32* validity;  // starts as zeros
  u8* offsets;
  u32* value_slots;
  u32 word_count;
  u32 offset_size;
};

// A DELTA_BYTE_ARRAY value: `shared` bytes of the one before, then its own from byte `at` of the page.
struct Suffix {
  u32 at;
  u32 shared;
  u32 parent;  // the last value before it that shares fewer
};

struct JoinPrefixesArgs {
  static constexpr u32 THREADS = 256;
  const u8* data;
  const Suffix* suffixes;
  const u32* starts;
  u8* joined;
  u64 count;
};

// The values of one page that a block takes.
constexpr u32 VALUE_TILE = 4096;

struct UnpackDeltasArgs {
  static constexpr u32 THREADS = 256;
  EncodedPages column;
  u64* deltas;
};

constexpr u32 STORE_NUMBER = 0;  // sign-extended or cut short
constexpr u32 STORE_BYTES = 1;
constexpr u32 STORE_BIG_ENDIAN = 2;
constexpr u32 STORE_SPAN = 3;

struct DecodeValuesArgs {
  static constexpr u32 THREADS = 256;
  EncodedPages column;
  EncodedPage dictionary;
  const u64* delta_sums;
  const u32* value_slots;  // null if no slot is NULL
  u8* out;
  u32* faults;  // counts indices that the dictionary lacks
  u32 store;
  u32 stored_size;
  u64 plain_size;
};
