// The literals section of a zstd block (RFC 8878, section 3.1.1.3.1).
#pragma once

#include "huffman.cuh"

namespace compress {

class LiteralsSection {
  enum Type : u32 { RAW = 0, RUN = 1, HUFFMAN = 2 };
  static constexpr u32 STREAMS = 4;
  static constexpr u32 JUMP_TABLE_SIZE = 2 * (STREAMS - 1);
  static constexpr u32 MIN_HUFFMAN_COUNT = 32;
  // Raw literals are far quicker to read, so a code must save one part in this many.
  static constexpr u32 MIN_SAVING = 512;

 public:
  // Chooses the smallest form, but spends no work on one that would take `limit` bytes or more.
  __device__ LiteralsSection(HuffmanCode& code, const u8* literals, u32 count, u32 limit)
      : code(code), literals(literals), count(count), payload_size(count) {
    u32 used = __syncthreads_count(count_bytes(code.counts, literals, count));
    if (used == 1) {
      type = RUN;
      payload_size = 1;
    } else if (count >= MIN_HUFFMAN_COUNT) {
      code.measure(used);
      u32 streams_size = JUMP_TABLE_SIZE + code.total_bits / 8 + STREAMS;
      limit = Least()(limit, count - count / MIN_SAVING - 2);
      if (streams_size >= limit) return;
      code.build();
      if (code.description_size == 0 || code.description_size + streams_size >= limit) return;
      type = HUFFMAN;
      payload_size = code.description_size + streams_size;
    }
  }

  __device__ u32 size_bound() const { return header_size() + payload_size; }

  __device__ void write(BitStream& stream) {
    header_at = stream.skip_bytes(header_size());
    if (type != HUFFMAN) return stream.put_bytes(literals, payload_size);
    stream.put_bytes(code.description, code.description_size);
    jump_table_at = stream.skip_bytes(JUMP_TABLE_SIZE);
    u32 quarter = (count + STREAMS - 1) / STREAMS;
    for (u32 i = 0; i < STREAMS; i++) {
      u32 start = stream.size();
      write_backwards(stream, literals + i * quarter, Least()(quarter, count - i * quarter));
      jump_table |= u64(stream.size() - start) << (16 * i);
    }
    payload_size = stream.size() - header_at - header_size();
  }

  // Fills in the fields that `write` skipped. One thread calls it, once the stream is finished.
  __device__ void write_sizes(u8* out) const {
    u32 size = header_size();
    u64 header;
    if (type == HUFFMAN) {
      header = (size - 2) << 2 | count << 4 | u64(payload_size) << (4 * size + 2);
      put_little_endian(out + jump_table_at, jump_table, JUMP_TABLE_SIZE);
    } else {
      header = size == 1 ? count << 3 : (2 * size - 3) << 2 | count << 4;
    }
    put_little_endian(out + header_at, header | type, size);
  }

 private:
  __device__ u32 header_size() const {
    if (type == HUFFMAN) return count < 1 << 10 ? 3 : count < 1 << 14 ? 4 : 5;
    return count < 1 << 5 ? 1 : count < 1 << 12 ? 2 : 3;
  }

  __device__ __forceinline__ void write_backwards(BitStream& stream, const u8* symbols,
                                                  u32 size) const {
    using Chunk = Bytes<4>;
    static_assert(Chunk::SIZE * HuffmanCode::MAX_BITS <= BitStream::THREAD_BITS);
    for (i32 tile_end = size; tile_end > 0; tile_end -= ZSTD_THREADS * Chunk::SIZE) {
      i32 end = tile_end - i32(threadIdx.x * Chunk::SIZE);
      BitField pairs[Chunk::SIZE / 2] = {};
      u32 bits = 0;
      auto encode = [&](u32 valid) {
        Chunk chunk(Source(symbols), end - valid, valid);
#pragma unroll
        for (u32 i = 0; i < Chunk::SIZE; i++) {
          BitField field = i < valid ? code.encode(chunk.byte(i)) : BitField{};
          pairs[i / 2] = {pairs[i / 2].value << field.bits | field.value,
                          pairs[i / 2].bits + field.bits};
          bits += field.bits;
        }
      };
      if (end > 0) with_size_up_to<Chunk::SIZE>(end, encode);
      stream.append(bits, [&](BitStream::Writer& writer) {
#pragma unroll
        for (u32 i = Chunk::SIZE / 2; i-- > 0;) writer.put(pairs[i]);
      });
    }
    stream.put_end_mark();
  }

  HuffmanCode& code;
  const u8* literals;
  u32 count, payload_size;
  Type type = RAW;
  u32 header_at = 0, jump_table_at = 0;
  u64 jump_table = 0;
};

}  // namespace compress
