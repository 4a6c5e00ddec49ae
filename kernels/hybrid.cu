// The RLE and bit-packing hybrid, for levels, dictionary indices and booleans.
//
// A thread takes a group of eight items. Two or more groups in a row of one value make a repeated
// run, and the other groups are packed.
#include "values.cuh"

namespace hybrid {

constexpr u32 THREADS = EncodeHybridArgs::THREADS;
constexpr u32 GROUP = 8;
constexpr u32 MAX_PACKED_GROUPS = 63;  // keeps the header to one byte, so its place is known early
constexpr u32 HALO = 2;
constexpr u32 MIXED = 0xffffffff;

using Scan = cub::BlockScan<u32, THREADS>;

struct Shared {
  u32 tags[THREADS + 2 * HALO];
  Scan::TempStorage starts;
  Scan::TempStorage sizes;
};

// Returns the group's one value, or MIXED. The last item fills a short group.
DEVICE u32 load_group(const PageJob& job, i64 group, u32 (&items)[GROUP]) {
  if (group < 0 || group * GROUP >= job.count) return MIXED;
  u32 first = group * GROUP, differing = 0;
  if (job.item_size == 1 && first + GROUP <= job.count) {
    u64 bytes = load_word(job.items + first) | u64(load_word(job.items + first + 4)) << 32;
#pragma unroll
    for (u32 i = 0; i < GROUP; i++) items[i] = u8(bytes >> 8 * i);
  } else {
#pragma unroll
    for (u32 i = 0; i < GROUP; i++)
      items[i] = load_unsigned(job.items + u64(Least()(first + i, job.count - 1)) * job.item_size, job.item_size);
  }
#pragma unroll
  for (u32 i = 1; i < GROUP; i++) differing |= items[i] ^ items[0];
  return differing ? MIXED : items[0];
}

DEVICE void pack(u8* out, const u32 (&items)[GROUP], u32 bits) {
  u64 pending = 0;
  u32 filled = 0;
#pragma unroll
  for (u32 i = 0; i < GROUP; i++) {
    pending |= u64(items[i]) << filled;
    for (filled += bits; filled >= 8; filled -= 8, pending >>= 8) *out++ = u8(pending);
  }
}

DEVICE bool repeats(const u32* tag) { return tag[0] != MIXED && (tag[-1] == tag[0] || tag[1] == tag[0]); }

DEVICE bool starts_run(const u32* tag) { return repeats(tag) ? tag[-1] != tag[0] : repeats(tag - 1); }

}  // namespace hybrid

KERNEL(encode_hybrid, EncodeHybridArgs) {
  using namespace hybrid;
  __shared__ Shared shared;
  PageJob job = args.jobs[blockIdx.x];
  u32 groups = (job.count + GROUP - 1) / GROUP, value_size = (job.bits + 7) / 8;
  u32 written = job.prefix == PREFIX_LENGTH ? 4 : job.prefix == PREFIX_BIT_WIDTH;
  u32 open_run = 0;

  for (u32 tile = 0; tile < groups; tile += THREADS) {
    u32 group = tile + threadIdx.x, items[GROUP];
    if (threadIdx.x < 2 * HALO) {
      u32 place = threadIdx.x < HALO ? threadIdx.x : THREADS + threadIdx.x;
      shared.tags[place] = load_group(job, i64(tile) + place - HALO, items);
    }
    u32* tag = shared.tags + HALO + threadIdx.x;
    *tag = load_group(job, group, items);
    __syncthreads();

    bool is_real = group < groups, is_repeated = repeats(tag);
    bool is_last = group + 1 == groups || starts_run(tag + 1);
    u32 run, last_run;
    Scan(shared.starts).InclusiveScan(starts_run(tag) ? group : open_run, run, Greatest(), last_run);
    open_run = last_run;

    u32 place = (group - run) % MAX_PACKED_GROUPS;
    u64 header = u64(Least()((group + 1) * GROUP, job.count) - run * GROUP) << 1;
    u32 size = !is_real ? 0 : !is_repeated ? job.bits + (place == 0) : is_last ? varint_size(header) + value_size : 0;
    u32 offset, tile_size;
    Scan(shared.sizes).ExclusiveSum(size, offset, tile_size);

    u8* out = job.out + written + offset;
    if (size && is_repeated) {
      put_little_endian(out + put_varint(out, header), items[0], value_size);
    } else if (size) {
      out += place == 0;
      pack(out, items, job.bits);
      if (is_last || place + 1 == MAX_PACKED_GROUPS) *(out - place * job.bits - 1) = (place + 1) << 1 | 1;
    }
    written += tile_size;
  }

  if (threadIdx.x != 0) return;
  if (job.prefix == PREFIX_LENGTH) put_little_endian(job.out, written - 4, 4);
  if (job.prefix == PREFIX_BIT_WIDTH) job.out[0] = job.bits;
  *job.out_size = written;
}

// PLAIN booleans are packed groups with no headers.
KERNEL(pack_booleans, PackBooleansArgs) {
  PageJob job = args.jobs[blockIdx.x];
  u32 groups = (job.count + hybrid::GROUP - 1) / hybrid::GROUP;
  for (u32 group = threadIdx.x; group < groups; group += PackBooleansArgs::THREADS) {
    u32 items[hybrid::GROUP];
    hybrid::load_group(job, group, items);
    hybrid::pack(job.out + group, items, 1);
  }
  if (threadIdx.x == 0) *job.out_size = groups;
}
