// The DELTA encodings: https://parquet.apache.org/docs/file-format/data-pages/encodings/
#include "values.cuh"

namespace delta {

constexpr u32 MINIBLOCKS = DELTA_BLOCK / WARP;

using Scan = cub::BlockScan<i64, DELTA_BLOCK>;

struct Shared {
  u64 deltas[DELTA_BLOCK];
  u32 bits[MINIBLOCKS];
  Scan::TempStorage scan;
};

DEVICE u64 zigzag(i64 value) { return u64(value) << 1 ^ u64(value >> 63); }

DEVICE u64 item_at(const PageJob& job, u32 i) { return load_unsigned(job.items + u64(i) * job.item_size, job.item_size); }

DEVICE u32 put_header(u8* out, const PageJob& job) {
  u32 size = put_varint(out, DELTA_BLOCK);
  size += put_varint(out + size, MINIBLOCKS);
  size += put_varint(out + size, job.count);
  return size + put_varint(out + size, job.count ? zigzag(sign_extend(item_at(job, 0), job.item_size)) : 0);
}

DEVICE u8 packed_byte(const u64* deltas, u32 bits, u32 byte) {
  u32 packed = 0;
  for (u32 filled = 0; filled < 8;) {
    u32 at = 8 * byte + filled;
    packed |= u32(deltas[at / bits] >> at % bits) << filled;
    filled += bits - at % bits;
  }
  return packed;
}

}  // namespace delta

// DELTA_BINARY_PACKED: a thread a value, and a warp a miniblock.
KERNEL(encode_deltas, EncodeDeltasArgs) {
  using namespace delta;
  static_assert(EncodeDeltasArgs::THREADS == DELTA_BLOCK);
  __shared__ Shared shared;
  __shared__ u32 header_size;
  PageJob job = args.jobs[blockIdx.x];
  u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (threadIdx.x == 0) header_size = put_header(job.out, job);
  __syncthreads();

  u32 written = header_size;
  for (u32 first = 1; first < job.count; first += DELTA_BLOCK) {
    u32 i = first + threadIdx.x;
    i64 step = i < job.count ? sign_extend(item_at(job, i) - item_at(job, i - 1), job.item_size) : INT64_MAX;
    i64 unused, least;
    Scan(shared.scan).InclusiveScan(step, unused, Least(), least);
    shared.deltas[threadIdx.x] = i < job.count ? u64(step) - u64(least) : 0;
    u32 bits = bit_width(shared.deltas[threadIdx.x]);
    for (u32 flip = 1; flip < WARP; flip *= 2) bits = Greatest()(bits, __shfl_xor_sync(ALL_LANES, bits, flip));
    if (lane == 0) shared.bits[warp] = bits;
    __syncthreads();

    if (threadIdx.x == 0) put_varint(job.out + written, zigzag(least));
    written += varint_size(zigzag(least));
    if (lane == 0) job.out[written + warp] = bits;
    written += MINIBLOCKS;
    for (u32 miniblock = 0; miniblock < MINIBLOCKS; miniblock++) {
      u32 size = shared.bits[miniblock] * WARP / 8;
      if (miniblock == warp)
        for (u32 byte = lane; byte < size; byte += WARP)
          job.out[written + byte] = packed_byte(shared.deltas + warp * WARP, bits, byte);
      written += size;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) *job.out_size = written;
}

// The bytes of DELTA_LENGTH_BYTE_ARRAY and DELTA_BYTE_ARRAY, and the sizes that go in front of them.
KERNEL(split_strings, SplitStringsArgs) {
  using Scan = cub::BlockScan<u32, SplitStringsArgs::THREADS>;
  __shared__ Scan::TempStorage storage;
  ValueRange page = args.pages[blockIdx.x];
  PageJob job = args.jobs[blockIdx.x];

  u32 written = 0;
  for (u32 tile = 0; tile < page.count; tile += SplitStringsArgs::THREADS) {
    u32 i = page.first + tile + threadIdx.x;
    Span suffix = {args.values.data, 0};
    if (tile + threadIdx.x < page.count) {
      suffix = value_at(args.values, i);
      if (args.prefix_sizes) {
        u32 shared = i > page.first ? shared_prefix(suffix, value_at(args.values, i - 1)) : 0;
        args.prefix_sizes[i] = shared;
        suffix = {suffix.data + shared, suffix.size - shared};
      }
      args.suffix_sizes[i] = suffix.size;
    }
    u32 offset, tile_size;
    Scan(storage).ExclusiveSum(u32(suffix.size), offset, tile_size);

    // A warp copies its strings one after another, so that long ones do not fall to one thread.
    u32 start = suffix.data - args.values.data;
    for (u32 left = __ballot_sync(ALL_LANES, suffix.size != 0); left; left &= left - 1) {
      u32 owner = __ffs(left) - 1;
      u8* to = job.out + written + __shfl_sync(ALL_LANES, offset, owner);
      const u8* from = args.values.data + __shfl_sync(ALL_LANES, start, owner);
      copy_bytes(to, from, __shfl_sync(ALL_LANES, u32(suffix.size), owner), threadIdx.x % WARP, WARP);
    }
    written += tile_size;
    __syncthreads();
  }
  if (threadIdx.x == 0) *job.out_size = written;
}
