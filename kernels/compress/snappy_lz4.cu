// Snappy and LZ4: whole bytes, and no entropy coding. Each sequence is a head, its literals, and
// a tail. The host writes the first head, because its literals may begin in an earlier block.
#include "parse.cuh"

namespace compress {

constexpr u32 ELEMENT_THREADS = EncodeSnappyArgs::THREADS;
static_assert(ELEMENT_THREADS == EncodeLz4Args::THREADS);

// The formats write to either, so that a size cannot disagree with its bytes.
struct ByteCounter {
  u32 size = 0;
  __device__ void put(u32, u32 bytes = 1) { size += bytes; }
};

struct ByteWriter {
  u8* out;
  __device__ void put(u32 value, u32 bytes = 1) {
    put_little_endian(out, value, bytes);
    out += bytes;
  }
};

// https://github.com/google/snappy/blob/main/format_description.txt
struct Snappy {
  static constexpr u32 SHORT_COPY = 1, COPY = 2, MAX_COPY = 64;

  template <class Out>
  DEVICE void head(Out& out, Sequence sequence) {
    if (sequence.literals == 0) return;
    u32 field = sequence.literals - 1;
    if (field < 60) out.put(field << 2);
    else if (field < 256) out.put(60 << 2 | field << 8, 2);
    else out.put(61 << 2 | field << 8, 3);
  }

  template <class Out>
  DEVICE void tail(Out& out, Sequence sequence) {
    u32 offset = sequence.offset;
    for (u32 left = sequence.length, length; left > 0; left -= length) {
      length = Least()(left, MAX_COPY);
      if (length >= 4 && length < 12 && offset < 2048)
        out.put(SHORT_COPY | (length - 4) << 2 | offset >> 8 << 5 | (offset & 255) << 8, 2);
      else out.put(COPY | (length - 1) << 2 | offset << 8, 3);
    }
  }
};

// https://github.com/lz4/lz4/blob/dev/doc/lz4_Block_format.md
struct Lz4 {
  static constexpr u32 FIELD_MAX = 15;

  template <class Out>
  DEVICE void head(Out& out, Sequence sequence) {
    out.put(Least()(sequence.literals, FIELD_MAX) << 4 |
            Least()(sequence.length - MIN_MATCH, FIELD_MAX));
    put_excess(out, sequence.literals);
  }

  template <class Out>
  DEVICE void tail(Out& out, Sequence sequence) {
    out.put(sequence.offset, 2);
    put_excess(out, sequence.length - MIN_MATCH);
  }

  template <class Out>
  DEVICE void put_excess(Out& out, u32 value) {
    if (value < FIELD_MAX) return;
    for (value -= FIELD_MAX; value >= 255; value -= 255) out.put(255);
    out.put(value);
  }
};

struct ElementStorage {
  using Scan = cub::BlockScan<u32, ELEMENT_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
  Scan::TempStorage scan;
  // Where each sequence's literals begin, in the parse and in the output.
  u32 sources[ELEMENT_THREADS], targets[ELEMENT_THREADS];
};

// One thread a sequence for heads and tails, then one a literal, so that long runs stall nobody.
template <class Format>
DEVICE BlockBody write_elements(ElementStorage& shared, const CompressBlock& block) {
  if (!block.parse) return {};
  Parse parse(block);
  u32 count = parse.match_count(), size = 0;
  if (count == 0) return {};
  Sequence leading = parse.sequence(0);
  u32 trailing_literals = parse.literal_count() - parse.record(count - 1).literals_before;

  for (u32 first = 0; first < count; first += ELEMENT_THREADS) {
    u32 index = first + threadIdx.x, tile = Least()(count - first, ELEMENT_THREADS);
    Sequence sequence{};
    ByteCounter head, tail;
    if (index < count) {
      sequence = parse.sequence(index);
      if (index > 0) Format::head(head, sequence);
      else sequence.literals = 0;
      Format::tail(tail, sequence);
    }
    u32 start, tile_size;
    ElementStorage::Scan(shared.scan)
        .ExclusiveSum(head.size + sequence.literals + tail.size, start, tile_size);
    start += size;
    size += tile_size;
    if (size >= block.size - leading.literals - trailing_literals) return {};

    if (index < count) {
      ByteWriter out{block.out + start};
      if (index > 0) Format::head(out, sequence);
      out.out += sequence.literals;
      Format::tail(out, sequence);
      shared.sources[threadIdx.x] = parse.record(index).literals_before - sequence.literals;
      shared.targets[threadIdx.x] = start + head.size;
    }
    __syncthreads();
    u32 literals_end = parse.record(first + tile - 1).literals_before;
    for (u32 literal = shared.sources[0] + threadIdx.x; literal < literals_end;
         literal += ELEMENT_THREADS) {
      u32 owner = last_at_most(tile, literal, [&](u32 i) { return shared.sources[i]; });
      block.out[shared.targets[owner] + literal - shared.sources[owner]] = parse.literals[literal];
    }
    __syncthreads();
  }
  return {size, leading.literals, trailing_literals, leading.length};
}

KERNEL(encode_snappy, EncodeSnappyArgs) {
  __shared__ ElementStorage shared;
  BlockBody body = write_elements<Snappy>(shared, CompressBlock(args.blocks[blockIdx.x]));
  if (threadIdx.x == 0) args.bodies[blockIdx.x] = body;
}

KERNEL(encode_lz4, EncodeLz4Args) {
  __shared__ ElementStorage shared;
  BlockBody body = write_elements<Lz4>(shared, CompressBlock(args.blocks[blockIdx.x]));
  if (threadIdx.x == 0) args.bodies[blockIdx.x] = body;
}

}  // namespace compress
