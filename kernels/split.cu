// BYTE_STREAM_SPLIT: the nth bytes of all values, for each n in turn.
#include "values.cuh"

KERNEL(split_streams, SplitStreamsArgs) {
  PageJob job = args.jobs[blockIdx.x];
#pragma unroll 4
  for (u64 i = threadIdx.x; i < job.count; i += SplitStreamsArgs::THREADS) {
    const u8* value = job.items + i * job.item_size;
    if (job.item_size == 4) {
      u32 word = load_word(value);
      for (u64 byte = 0; byte < 4; byte++) job.out[byte * job.count + i] = u8(word >> 8 * byte);
    } else {
      for (u64 byte = 0; byte < job.item_size; byte++) job.out[byte * job.count + i] = value[byte];
    }
  }
  if (threadIdx.x == 0) *job.out_size = job.count * job.item_size;
}
