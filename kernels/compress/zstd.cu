// Compressed zstd blocks (RFC 8878, section 3.1.1.2). None depends on the tables of another.
#include "zstd_literals.cuh"
#include "zstd_sequences.cuh"

namespace compress {

constexpr u32 BLOCK_HEADER_SIZE = 3;
constexpr u32 COMPRESSED_BLOCK = 2;

struct ZstdStorage {
  BitStream::Storage stream;
  union {
    HuffmanCode code;
    SequencesSection sequences;
  };
};

// Writes the block with or without its matches if that takes less than `limit` bytes after the
// header, and returns the lesser of the two. Without matches a failed try writes nothing.
DEVICE u32 try_block(ZstdStorage& shared, const CompressBlock& block, bool with_matches,
                     u32 limit) {
  Parse parse(block);
  LiteralsSection literals(shared.code, with_matches ? parse.literals : block.data,
                           with_matches ? parse.literal_count() : block.size, limit);
  if (literals.size_bound() + 1 >= limit) return limit;

  BitStream stream(shared.stream, block.out, BLOCK_HEADER_SIZE + limit);
  stream.skip_bytes(BLOCK_HEADER_SIZE);
  literals.write(stream);
  if (with_matches) shared.sequences.write(stream, parse);
  else stream.put(0, 8);
  u32 size = stream.finish() - BLOCK_HEADER_SIZE;
  if (size >= limit) return limit;

  if (threadIdx.x == 0) {
    literals.write_sizes(block.out);
    put_little_endian(block.out, size << 3 | COMPRESSED_BLOCK << 1 | block.ends_page,
                      BLOCK_HEADER_SIZE);
  }
  return size;
}

// Chance matches among cheap literals cost more than they save, so both forms are weighed.
KERNEL(encode_zstd, EncodeZstdArgs) {
  __shared__ ZstdStorage shared;
  CompressBlock block = args.blocks[blockIdx.x];
  u32 size = block.size;
#pragma unroll 1
  for (i32 with_matches = block.parse && Parse(block).match_count(); with_matches >= 0;
       with_matches--) {
    size = try_block(shared, block, with_matches, size);
    __syncthreads();
  }
  if (threadIdx.x == 0)
    args.bodies[blockIdx.x] = {size < block.size ? BLOCK_HEADER_SIZE + size : 0, 0, 0, 0};
}

}  // namespace compress
