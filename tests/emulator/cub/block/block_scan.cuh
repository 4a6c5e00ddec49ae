// Stands in for the CUB class of the same name.
#pragma once

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_WARP_SCANS };

template <class T, int THREADS, BlockScanAlgorithm = BLOCK_SCAN_RAKING>
struct BlockScan {
  struct TempStorage {
    T items[THREADS];
  };
  TempStorage& storage;

  explicit BlockScan(TempStorage& storage) : storage(storage) {}

  // Like the real one, it leaves the barrier before the storage's next use to the caller.
  template <class Op>
  void InclusiveScan(T input, T& output, Op op, T& total) {
    storage.items[threadIdx.x] = input;
    __syncthreads();
    if (threadIdx.x == 0)
      for (int i = 1; i < THREADS; i++) storage.items[i] = op(storage.items[i - 1], storage.items[i]);
    __syncthreads();
    output = storage.items[threadIdx.x];
    total = storage.items[THREADS - 1];
  }

  void ExclusiveSum(T input, T& output, T& total) {
    InclusiveScan(input, output, [](T a, T b) { return T(a + b); }, total);
    output -= input;
  }

  void ExclusiveSum(T input, T& output) {
    T total;
    ExclusiveSum(input, output, total);
  }
};

}  // namespace cub
