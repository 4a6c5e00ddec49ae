// Split-block Bloom filters: https://parquet.apache.org/docs/file-format/bloomfilter/
#include "values.cuh"

KERNEL(fill_filters, FillFiltersArgs) {
  constexpr u32 SALTS[8] = {0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d,
                            0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31};
  if (grid_thread() >= args.chunks.values.count) return;
  Table filter = table_of(args.chunks, grid_thread());
  u64 hash = xxh64::hash(value_at(args.chunks.values, grid_thread()));
  u32* block = filter.words + 8 * (high_half(hash) * (u64(filter.mask) + 1) >> 32);
#pragma unroll
  for (u32 i = 0; i < 8; i++) atomicOr(block + i, 1u << (low_half(hash) * SALTS[i] >> 27));
}
