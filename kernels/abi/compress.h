#pragma once

// Counts of a block's bytes fit 16 bits.
constexpr u32 COMPRESS_BLOCK_SIZE = 63 * 1024;

// A part of a span that one thread block compresses.
struct CompressBlock {
  const u8* data;
  u8* out;  // aligned to 4 bytes
  u32 size;
  u32 ends_page;
};

// Writes zstd blocks with their headers, and their sizes: 0 for one that is better left raw.
struct EncodeZstdArgs {
  static constexpr u32 THREADS = 256;
  const CompressBlock* blocks;
  u32* sizes;
};
