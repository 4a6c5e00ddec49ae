// Decodes the values of a column's pages, each on its own, into the layout that Arrow gives them.
#include "runs.cuh"

namespace decode {

struct Tile {
  const EncodedPage& page;
  u32 first;
  u32 end;
};

DEVICE Tile tile_of_block(EncodedPages column) {
  auto first_tile = [&](u32 i) { return column.pages[i].first_tile; };
  const EncodedPage& page = column.pages[last_at_most(column.count, blockIdx.x, first_tile)];
  u32 first = (blockIdx.x - page.first_tile) * VALUE_TILE;
  return {page, first, Least()(first + VALUE_TILE, page.value_count)};
}

DEVICE Span plain_value(const EncodedPage& page, u64 index, u64 size) {
  if (!page.starts) return {page.values + index * size, size};
  u32 start = page.starts[index] + page.header_size;
  return {page.values + start, page.starts[index + 1] - start};
}

DEVICE void store_number(const DecodeValuesArgs& args, u8* to, u64 bits) {
  i64 number = sign_extend(bits, args.plain_size);
  switch (args.stored_size) {
    case 1: *to = number; break;
    case 2: *reinterpret_cast<i16*>(to) = number; break;
    case 4: *reinterpret_cast<i32*>(to) = number; break;
    default:
      for (u32 i = 0; i < args.stored_size / 8; i++) reinterpret_cast<i64*>(to)[i] = i ? number >> 63 : number;
  }
}

// The value's bytes are `stride` apart.
DEVICE void store_bytes(const DecodeValuesArgs& args, u8* to, Span from, u64 stride) {
  if (args.store == STORE_SPAN) {
    *reinterpret_cast<Span*>(to) = from;
  } else if (args.store == STORE_NUMBER) {
    u64 bits = 0;
    for (u32 i = 0; i < from.size; i++) bits |= u64(from.data[i * stride]) << (8 * i);
    store_number(args, to, bits);
  } else if (args.store == STORE_BYTES) {
    for (u32 i = 0; i < from.size; i++) to[i] = from.data[i * stride];
  } else {
    u8 sign = i8(from.data[0]) >> 7;
    for (u32 i = 0; i < args.stored_size; i++) to[i] = i < from.size ? from.data[(from.size - 1 - i) * stride] : sign;
  }
}

DEVICE void decode_value(const DecodeValuesArgs& args, const EncodedPage& page, u32 index, u8* to) {
  switch (page.encoding) {
    case VALUES_PLAIN: return store_bytes(args, to, plain_value(page, index, args.plain_size), 1);
    case VALUES_SPLIT: return store_bytes(args, to, {page.values + index, args.plain_size}, page.value_count);
    case VALUES_PACKED: return store_number(args, to, packed_at(page, index) & 1);
    case VALUES_DELTAS: {
      const u64* sums = args.delta_sums + page.first_value;
      return store_number(args, to, sums[index + 1] - sums[0]);
    }
    default: {
      u64 entry = packed_at(page, index);
      if (entry < args.dictionary.value_count)
        return store_bytes(args, to, plain_value(args.dictionary, entry, args.plain_size), 1);
      atomicAdd(args.faults, 1u);
      // Later kernels may run before the fault is seen.
      for (u32 i = 0; i < args.stored_size; i++) to[i] = 0;
    }
  }
}

}  // namespace decode

KERNEL(join_prefixes, JoinPrefixesArgs) {
  u64 value = grid_thread();
  if (value >= args.count) return;
  u8* to = args.joined + args.starts[value];
  for (u32 end = args.starts[value + 1] - args.starts[value]; end;) {
    Suffix suffix = args.suffixes[value];
    for (u32 i = suffix.shared; i < end; i++) to[i] = args.data[suffix.at + (i - suffix.shared)];
    end = suffix.shared;
    value = suffix.parent;
  }
}

KERNEL(unpack_deltas, UnpackDeltasArgs) {
  decode::Tile tile = decode::tile_of_block(args.column);
  for (u32 i = tile.first + threadIdx.x; i < tile.end; i += UnpackDeltasArgs::THREADS)
    args.deltas[tile.page.first_value + i] = tile.page.encoding == VALUES_DELTAS ? packed_at(tile.page, i) : 0;
}

KERNEL(decode_values, DecodeValuesArgs) {
  constexpr u32 THREADS = DecodeValuesArgs::THREADS;
  decode::Tile tile = decode::tile_of_block(args.column);
  const EncodedPage& page = tile.page;
  u64 size = args.stored_size;

  bool is_verbatim = args.store <= STORE_BYTES && args.plain_size == size;
  if (is_verbatim && page.encoding == VALUES_PLAIN && !args.value_slots) {
    u8* to = args.out + (page.first_value + tile.first) * size;
    return copy_bytes(to, page.values + tile.first * size, (tile.end - tile.first) * size, threadIdx.x, THREADS);
  }
  for (u32 i = tile.first + threadIdx.x; i < tile.end; i += THREADS) {
    u64 value = page.first_value + i;
    decode::decode_value(args, page, i, args.out + (args.value_slots ? args.value_slots[value] : value) * size);
  }
}
