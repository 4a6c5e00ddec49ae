// Stands in for the CUB class of the same name.
#pragma once

namespace cub {

template <class T, int THREADS>
struct BlockReduce {
  struct TempStorage {
    T items[THREADS];
  };
  TempStorage& storage;

  explicit BlockReduce(TempStorage& storage) : storage(storage) {}

  // As in the real one, only thread 0 gets the result.
  template <class Op>
  T Reduce(T input, Op op) {
    storage.items[threadIdx.x] = input;
    __syncthreads();
    if (threadIdx.x == 0)
      for (int i = 1; i < THREADS; i++) input = op(input, storage.items[i]);
    return input;
  }

  T Sum(T input) {
    return Reduce(input, [](T a, T b) { return T(a + b); });
  }
};

}  // namespace cub
