// A stable radix sort of row ids, least significant digit first. The rows themselves stay put.
#include "window.cuh"

namespace sort {

constexpr u32 DIGITS = 1 << DIGIT_BITS;

DEVICE u32 word_of(const LoadWordsArgs& args, u32 id) {
  Row row = find_row(args.window, id);
  const Batch& batch = args.window.batches[row.batch];
  if (args.word == KEY_ID_WORD) return batch.key_ids[row.index];
  // No sort key is a prefix of another, so padding with zeros keeps their order.
  u32 at = batch.sort_offsets[row.index] + 4 * args.word, end = batch.sort_offsets[row.index + 1];
  u32 word = 0;
  for (u32 i = at; i < at + 4; i++) word = word << 8 | (i < end ? batch.sort_bytes[i] : 0);
  return word;
}

DEVICE u32 digit_of(const Digits& digits, u32 word) {
  return word >> digits.shift & ((1u << digits.bits) - 1);
}

struct BitOr {
  __device__ u32 operator()(u32 a, u32 b) const { return a | b; }
};

}  // namespace sort

KERNEL(number_rows, NumberRowsArgs) {
  u64 i = grid_thread();
  if (i < args.count) args.rows[i] = i;
}

KERNEL(load_words, LoadWordsArgs) {
  using Reduce = cub::BlockReduce<u32, LoadWordsArgs::THREADS>;
  __shared__ Reduce::TempStorage storage;
  u64 i = grid_thread();
  u32 differing = 0;
  if (i < args.count) {
    args.words[i] = sort::word_of(args, args.rows[i]);
    differing = args.words[i] ^ sort::word_of(args, 0);
  }
  differing = Reduce(storage).Reduce(differing, sort::BitOr());
  if (threadIdx.x == 0) atomicOr(args.differing, differing);
}

KERNEL(count_digits, CountDigitsArgs) {
  static_assert(CountDigitsArgs::THREADS == sort::DIGITS);
  __shared__ u32 counts[sort::DIGITS];
  const Digits& digits = args.digits;
  counts[threadIdx.x] = 0;
  __syncthreads();

  u64 first = u64(blockIdx.x) * SORT_TILE, end = Least()(first + SORT_TILE, digits.count);
  for (u64 i = first + threadIdx.x; i < end; i += CountDigitsArgs::THREADS)
    atomicAdd(&counts[sort::digit_of(digits, digits.words[i])], 1u);
  __syncthreads();

  if (threadIdx.x >> digits.bits == 0)
    digits.offsets[u64(threadIdx.x) * gridDim.x + blockIdx.x] = counts[threadIdx.x];
}

KERNEL(scatter_digits, ScatterDigitsArgs) {
  constexpr u32 THREADS = ScatterDigitsArgs::THREADS, ITEMS = SORT_TILE / THREADS;
  static_assert(THREADS == sort::DIGITS);
  using Sort = cub::BlockRadixSort<u32, THREADS, ITEMS, u32>;
  using Scan = cub::BlockScan<u32, THREADS>;
  __shared__ struct {
    Sort::TempStorage sort;
    Scan::TempStorage scan;
    u32 targets[sort::DIGITS];  // added to a place in the sorted tile, gives the place in the output
  } shared;
  const Digits& digits = args.digits;

  const u64* offset = digits.offsets + u64(threadIdx.x) * gridDim.x + blockIdx.x;
  bool is_digit = threadIdx.x >> digits.bits == 0;
  u32 start;
  Scan(shared.scan).ExclusiveSum(is_digit ? u32(offset[1] - offset[0]) : 0, start);
  if (is_digit) shared.targets[threadIdx.x] = u32(offset[0]) - start;

  // Padding has the highest digit and comes last, so a stable sort leaves it at the end.
  u64 first = u64(blockIdx.x) * SORT_TILE;
  u32 count = Least()(u64(SORT_TILE), digits.count - first);
  u32 words[ITEMS], rows[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; i++) {
    u32 place = threadIdx.x * ITEMS + i;
    words[i] = place < count ? digits.words[first + place] : ~0u;
    rows[i] = place < count ? args.rows[first + place] : 0;
  }
  Sort(shared.sort).SortBlockedToStriped(words, rows, digits.shift, digits.shift + digits.bits);
  __syncthreads();

#pragma unroll
  for (u32 i = 0; i < ITEMS; i++) {
    u32 place = i * THREADS + threadIdx.x;
    if (place >= count) break;
    u32 target = shared.targets[sort::digit_of(digits, words[i])] + place;
    args.sorted_words[target] = words[i];
    args.sorted_rows[target] = rows[i];
  }
}

KERNEL(find_keys, FindKeysArgs) {
  u64 key = grid_thread();
  if (key >= args.keys) return;
  args.ends[key] = last_at_most(args.count + 1, key, [&](u32 end) { return args.sorted_key_ids[end - 1]; });
}
