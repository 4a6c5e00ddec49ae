#pragma once

// What ordering needs of one batch in the window.
struct Batch {
  const u32* key_ids;
  const u32* weights;
  const i32* sort_offsets;  // into sort_bytes, whose memcmp order is that of ORDER BY
  const u8* sort_bytes;
  u64 first_row;
};

struct Batches {
  const Batch* batches;
  u64 count;
};

struct NumberRowsArgs {
  static constexpr u32 THREADS = 256;
  u32* rows;
  u64 count;
};

constexpr u32 KEY_ID_WORD = 0xffffffff;

// Reads one word of each row's sort key, or its key id, and notes the bits that ever differ.
struct LoadWordsArgs {
  static constexpr u32 THREADS = 256;
  Batches window;
  const u32* rows;
  u32* words;
  u32* differing;
  u32 count;
  u32 word;
};

constexpr u32 SORT_TILE = 4096;
constexpr u32 DIGIT_BITS = 8;

struct Digits {
  const u32* words;
  u64* offsets;  // by digit, then by tile
  u64 count;
  u32 shift;
  u32 bits;
};

struct CountDigitsArgs {
  static constexpr u32 THREADS = 256;
  Digits digits;
};

struct ScatterDigitsArgs {
  static constexpr u32 THREADS = 256;
  Digits digits;
  const u32* rows;
  u32* sorted_words;
  u32* sorted_rows;
};

// Where the rows of each key end.
struct FindKeysArgs {
  static constexpr u32 THREADS = 256;
  const u32* sorted_key_ids;
  u32* ends;
  u32 count;
  u32 keys;
};

struct WeighRowsArgs {
  static constexpr u32 THREADS = 256;
  Batches window;
  const u32* rows;
  u64* weights;
  u64 count;
};

struct RowRange {
  u32 first;
  u32 end;
};

// The running totals at the end of a page or piece.
struct Cut {
  u64 bytes;
  u32 entries;
  u32 values;
  u64 row;
};

// Cuts each range into parts of about equal size, at row boundaries. The cuts come out in no order.
struct CutRangesArgs {
  static constexpr u32 THREADS = 64;
  const RowRange* ranges;
  const u32* row_slots;  // each row's index into the two sums; null if it is the row itself
  const u64* counts;     // may be null
  const u64* bytes;      // if null, `value_size` for each value
  Cut* cuts;
  u32* cut_count;
  u64 max_bytes;
  u32 max_rows;
  u32 value_size;
  u32 range_count;
  u32 capacity;
};
