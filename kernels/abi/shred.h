#pragma once

// One node of a column's Arrow tree, in one batch.
struct Array {
  const u8* validity;  // null if nothing is NULL
  const u8* values;    // values, offsets, views or dictionary keys
  const u8* data;      // string bytes; for views, each buffer's distance from this table
  i64 first_offset;    // the offset at which the child or `data` starts
  const u32* picks;    // at a column's root: which rows are the batch's; null if all are, in order
  u32 first_row;       // at a column's root: where those count from
  u32 is_unpacked;     // strings are Spans, booleans are bytes, and fixed lists have 32-bit offsets
  u32 validity_bit;
  u32 value_bit;
};

constexpr u32 STEP_INTO = 0;  // a struct or a leaf
constexpr u32 STEP_LIST = 1;
constexpr u32 STEP_FIXED_LIST = 2;
constexpr u32 STEP_DICTIONARY = 3;
constexpr u32 STEP_NULL = 4;

// One node on the way from a column to a leaf.
struct Step {
  const Array* arrays;  // by batch
  u32 kind;
  u32 size;  // of an offset or key in bytes, or of a fixed list in items
  u32 nullable;
  u32 levels;  // the definition levels that being valid adds
};

// A run of `count` items of the node reached so far. With none, it is a NULL or an empty list.
struct Slot {
  u32 batch;
  u32 index;
  u32 count;
  u16 definition;
  u16 repetition;
};

// Rows of the ordered window that go to `at` and onwards in a slice.
struct Selection {
  u32 first;
  u32 at;
};

struct SelectRowsArgs {
  static constexpr u32 THREADS = 256;
  Batches window;
  const u32* rows;
  const Selection* selections;
  Slot* slots;
  u32* selected;
  u32 selection_count;
  u32 count;
};

constexpr u32 READ_SAME = 0;
constexpr u32 READ_SIGNED = 1;
constexpr u32 READ_UNSIGNED = 2;
constexpr u32 READ_BIG_ENDIAN = 3;
constexpr u32 READ_BIT = 4;
constexpr u32 READ_STRING = 5;
constexpr u32 READ_VIEW = 6;

// How a leaf's Arrow values become Parquet's.
struct Source {
  const Array* arrays;  // by batch
  u32 read;
  u32 size;  // of an Arrow value or offset
};

// Takes each slot through `steps`, of which only the last may be a list.
struct DescendArgs {
  static constexpr u32 THREADS = 256;
  const Slot* from;
  Slot* slots;
  const Step* steps;
  u64* counts;  // level entries in the low half, items in the high half
  u64* bytes;   // PLAIN size; only once a string leaf is reached
  Source source;
  u32 step_count;
  u32 count;
};

// Adds one leaf's share to the weight of each row of a single batch.
struct WeighLeafArgs {
  static constexpr u32 THREADS = 256;
  const Step* steps;
  u32* weights;
  u32* faults;  // counts fixed lists of another size
  Source source;
  u32 step_count;
  u32 value_weight;  // of a string, without its bytes
  u64 count;
};

// Gives each list item a slot of its own.
struct ExpandArgs {
  static constexpr u32 THREADS = 256;
  const Slot* parents;
  const u64* counts;
  const u32* parent_row_slots;
  Slot* slots;
  u32* row_slots;
  u32 parent_count;
  u32 count;
  u32 rows;
  u32 repetition;
};

// Writes each slot's first entry, where it has no values or starts a run of them.
struct WriteLevelsArgs {
  static constexpr u32 THREADS = 256;
  const Slot* slots;
  const u64* counts;
  u8* definitions;
  u8* repetitions;
  u64 count;
};

// A leaf's non-NULL values, PLAIN-encoded; booleans and direct indices take one byte each.
struct Values {
  u8* data;
  u32* offsets;  // of each string's length; null for fixed sizes
  u32 size;
  u32 count;
};

struct GatherValuesArgs {
  static constexpr u32 THREADS = 256;
  const Slot* slots;
  const u64* counts;
  const u64* bytes;
  Source source;
  Values values;
  u32 count;
  u32 team_bits;  // log2 of the threads that share a slot
};
