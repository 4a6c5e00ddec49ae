// Exclusive sums over a whole array, in two launches and with no waiting between blocks.
#include "common.cuh"

KERNEL(sum_tiles, SumTilesArgs) {
  using Reduce = cub::BlockReduce<u64, SumTilesArgs::THREADS>;
  __shared__ Reduce::TempStorage storage;
  u64 first = u64(blockIdx.x) * SCAN_TILE;
  u64 end = Least()(first + SCAN_TILE, args.count);
  u64 sum = 0;
  for (u64 i = first + threadIdx.x; i < end; i += SumTilesArgs::THREADS) sum += args.items[i];
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) args.tile_sums[blockIdx.x] = sum;
}

KERNEL(scan_tiles, ScanTilesArgs) {
  constexpr u32 THREADS = ScanTilesArgs::THREADS;
  constexpr u32 ITEMS = SCAN_TILE / THREADS;
  using Scan = cub::BlockScan<u64, THREADS>;
  __shared__ Scan::TempStorage storage;

  u64 earlier = 0, unused, base;
  for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += THREADS) earlier += args.tile_sums[tile];
  Scan(storage).ExclusiveSum(earlier, unused, base);
  __syncthreads();

  u64 first = u64(blockIdx.x) * SCAN_TILE + threadIdx.x * ITEMS;
  u64 items[ITEMS], sum = 0;
#pragma unroll
  for (u32 i = 0; i < ITEMS; i++) {
    items[i] = first + i < args.count ? args.items[first + i] : 0;
    sum += items[i];
  }
  Scan(storage).ExclusiveSum(sum, sum);
  sum += base;
#pragma unroll
  for (u32 i = 0; i < ITEMS; i++) {
    if (first + i <= args.count) args.items[first + i] = sum;
    sum += items[i];
  }
}
