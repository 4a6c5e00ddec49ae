// Compressed zstd blocks (RFC 8878, section 3.1.1.2). None depends on the tables of another.
#include "zstd_literals.cuh"

namespace compress {

KERNEL(encode_zstd, EncodeZstdArgs) {
  constexpr u32 HEADER_SIZE = 3, COMPRESSED = 2;
  __shared__ struct {
    BitStream::Storage stream;
    HuffmanCode code;
  } shared;

  CompressBlock block = args.blocks[blockIdx.x];
  u32 size = 0;
  LiteralsSection literals(shared.code, block.data, block.size, block.size);
  if (literals.size_bound() + 1 < block.size) {
    BitStream stream(shared.stream, block.out, HEADER_SIZE + block.size);
    stream.skip_bytes(HEADER_SIZE);
    literals.write(stream);
    stream.put(0, 8);
    size = stream.finish();
    if (threadIdx.x == 0) {
      literals.write_sizes(block.out);
      put_little_endian(block.out, (size - HEADER_SIZE) << 3 | COMPRESSED << 1 | block.ends_page, HEADER_SIZE);
    }
  }
  if (threadIdx.x == 0) args.sizes[blockIdx.x] = size;
}

}  // namespace compress
