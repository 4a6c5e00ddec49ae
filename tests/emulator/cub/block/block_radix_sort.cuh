// Stands in for the CUB class of the same name.
#pragma once

#include <utility>

namespace cub {

template <class Key, int THREADS, int ITEMS, class Value>
struct BlockRadixSort {
  struct TempStorage {
    std::pair<Key, Value> items[THREADS * ITEMS];
  };
  TempStorage& storage;

  explicit BlockRadixSort(TempStorage& storage) : storage(storage) {}

  void SortBlockedToStriped(Key (&keys)[ITEMS], Value (&values)[ITEMS], int first_bit, int end_bit) {
    for (int i = 0; i < ITEMS; i++) storage.items[threadIdx.x * ITEMS + i] = {keys[i], values[i]};
    __syncthreads();
    auto digit = [=](Key key) { return key >> first_bit & ((Key(1) << (end_bit - first_bit)) - 1); };
    if (threadIdx.x == 0)
      std::stable_sort(storage.items, storage.items + THREADS * ITEMS,
                       [=](auto& a, auto& b) { return digit(a.first) < digit(b.first); });
    __syncthreads();
    for (int i = 0; i < ITEMS; i++) {
      keys[i] = storage.items[i * THREADS + threadIdx.x].first;
      values[i] = storage.items[i * THREADS + threadIdx.x].second;
    }
  }
};

}  // namespace cub
