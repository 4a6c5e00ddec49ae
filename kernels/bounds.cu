// The least and greatest value of each page, one block a page.
#include "values.cuh"

namespace bounds {

// Maps a number to bits that order as unsigned, or back. NaNs land outside the infinities, so a
// page with one has it as a bound.
DEVICE u64 flip(u64 bits, u32 size, u32 order, bool back) {
  u64 sign = 1ull << (8 * size - 1);
  if (order == ORDER_UNSIGNED) return bits;
  bool is_negative = bool(bits & sign) != back;
  return bits ^ (order == ORDER_FLOAT && is_negative ? sign | (sign - 1) : sign);
}

struct Extremes {
  u64 min, max;
};

struct Widest {
  __device__ Extremes operator()(Extremes a, Extremes b) const {
    return {Least()(a.min, b.min), Greatest()(a.max, b.max)};
  }
};

// The same over the indices of strings.
struct WidestStrings {
  const StringBoundsArgs& args;

  __device__ Span at(u32 index) const {
    Span value = value_at(args.values, index);
    return {value.data, Least()(value.size, u64(args.prefix))};
  }

  __device__ bool less(u32 left, u32 right) const {
    Span a = at(left), b = at(right);
    u32 shared = shared_prefix(a, b);
    if (shared == a.size || shared == b.size) return a.size < b.size;
    u8 sign = shared == 0 && args.order == ORDER_DECIMAL_BYTES ? 0x80 : 0;
    return (a.data[shared] ^ sign) < (b.data[shared] ^ sign);
  }

  __device__ Extremes operator()(Extremes a, Extremes b) const {
    return {less(b.min, a.min) ? b.min : a.min, less(a.max, b.max) ? b.max : a.max};
  }
};

}  // namespace bounds

KERNEL(number_bounds, NumberBoundsArgs) {
  using Reduce = cub::BlockReduce<bounds::Extremes, NumberBoundsArgs::THREADS>;
  __shared__ Reduce::TempStorage storage;
  ValueRange page = args.pages[blockIdx.x];
  u32 size = args.values.size;
  const u8* data = args.values.data + u64(page.first) * size;

  bounds::Extremes seen = {~0ull, 0};
#pragma unroll 8
  for (u32 i = threadIdx.x; i < page.count; i += NumberBoundsArgs::THREADS) {
    u64 key = bounds::flip(load_unsigned(data + u64(i) * size, size), size, args.order, false);
    seen = bounds::Widest()(seen, {key, key});
  }
  seen = Reduce(storage).Reduce(seen, bounds::Widest());
  if (threadIdx.x == 0)
    args.bounds[blockIdx.x] = {bounds::flip(seen.min, size, args.order, true),
                               bounds::flip(seen.max, size, args.order, true), size, size};
}

KERNEL(string_bounds, StringBoundsArgs) {
  using Reduce = cub::BlockReduce<bounds::Extremes, StringBoundsArgs::THREADS>;
  __shared__ Reduce::TempStorage storage;
  ValueRange page = args.pages[blockIdx.x];
  if (!page.count) return;

  bounds::WidestStrings widest{args};
  bounds::Extremes seen = {page.first, page.first};
  for (u32 i = page.first + threadIdx.x; i < page.first + page.count; i += StringBoundsArgs::THREADS)
    seen = widest(seen, {i, i});
  seen = Reduce(storage).Reduce(seen, widest);
  if (threadIdx.x != 0) return;
  Span min = widest.at(seen.min), max = widest.at(seen.max);
  args.bounds[blockIdx.x] = {uintptr_t(min.data), uintptr_t(max.data), u32(min.size), u32(max.size)};
}
