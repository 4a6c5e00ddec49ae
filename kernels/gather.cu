// Gathers a leaf's values from the window, in file order and in Parquet's physical form.
#include "window.cuh"

namespace gather {

// Above this many bytes a thread, a slot is left to the whole block.
constexpr u64 LARGE = 1024;

DEVICE u64 size_of(const GatherValuesArgs& args, u32 i) {
  return args.bytes ? args.bytes[i + 1] - args.bytes[i] : u64(args.slots[i].count) * args.values.size;
}

DEVICE void convert(const GatherValuesArgs& args, const Array& array, u64 index, u8* to) {
  u32 from_size = args.source.size, to_size = args.values.size;
  if (args.source.read == READ_BIT) {
    *to = array.is_unpacked ? array.values[index] != 0 : bit_at(array.values, array.value_bit + index);
    return;
  }
  const u8* from = array.values + index * from_size;
  if (args.source.read == READ_BIG_ENDIAN) {
    for (u32 i = 0; i < to_size; i++) to[i] = from[to_size - 1 - i];
    return;
  }
  u32 size = Least()(from_size, to_size);
  u64 value = load_unsigned(from, size);
  if (args.source.read == READ_SIGNED) value = sign_extend(value, size);
  if (to_size == 4) *reinterpret_cast<u32*>(to) = value; else *reinterpret_cast<u64*>(to) = value;
}

DEVICE void move_slot(const GatherValuesArgs& args, u32 i, u32 thread, u32 threads) {
  Slot slot = args.slots[i];
  if (!slot.count) return;
  u64 value = high_half(args.counts[i]);
  if (args.bytes) {
    Span string = string_at(args.source, slot);
    u8* to = args.values.data + args.bytes[i];
    if (thread == 0) {
      args.values.offsets[value] = args.bytes[i];
      put_little_endian(to, string.size, 4);
    }
    copy_bytes(to + 4, string.data, string.size, thread, threads);
    return;
  }
  const Array& array = args.source.arrays[slot.batch];
  u64 size = args.values.size;
  u8* to = args.values.data + value * size;
  if (args.source.read == READ_SAME) {
    copy_bytes(to, array.values + slot.index * size, slot.count * size, thread, threads);
    return;
  }
  for (u64 item = thread; item < slot.count; item += threads) convert(args, array, slot.index + item, to + item * size);
}

}  // namespace gather

KERNEL(gather_values, GatherValuesArgs) {
  constexpr u32 THREADS = GatherValuesArgs::THREADS;
  if (args.bytes && grid_thread() == 0) args.values.offsets[args.values.count] = args.bytes[args.count];

  u32 team = 1u << args.team_bits;
  auto is_large = [&](u32 i) { return gather::size_of(args, i) > gather::LARGE * team; };
  u64 mine = grid_thread() >> args.team_bits;
  bool deferred = mine < args.count && is_large(mine);
  if (mine < args.count && !deferred) gather::move_slot(args, mine, threadIdx.x & (team - 1), team);
  if (!__syncthreads_or(deferred)) return;

  u32 slots = THREADS >> args.team_bits, first = blockIdx.x * slots;
  for (u32 i = first; i < Least()(first + slots, args.count); i++)
    if (is_large(i)) gather::move_slot(args, i, threadIdx.x, THREADS);
}
