#pragma once

// A run of bytes on the device.
struct Span {
  const u8* data;
  u64 size;
};

// Moves small tables between pinned and device memory, past the queue of the copy engines.
struct CopyWordsArgs {
  static constexpr u32 THREADS = 256;
  const u32* from;
  u32* to;
  u64 count;
};

struct CopyJob {
  const u8* from;
  u8* to;
  u64 size;
};

// One block a job.
struct CopySpansArgs {
  static constexpr u32 THREADS = 256;
  const CopyJob* jobs;
};

constexpr u32 SCAN_TILE = 4096;

struct SumTilesArgs {
  static constexpr u32 THREADS = 512;
  const u64* items;
  u64* tile_sums;
  u64 count;
};

// Replaces items[0..=count] by their exclusive sums; items[count] is only written.
struct ScanTilesArgs {
  static constexpr u32 THREADS = 512;
  u64* items;
  const u64* tile_sums;
  u64 count;
};
