// Copies that a launch does better than the driver: tiny ones, and many at once.
#include "common.cuh"

KERNEL(copy_words, CopyWordsArgs) {
  u64 i = grid_thread();
  if (i < args.count) args.to[i] = args.from[i];
}

KERNEL(copy_spans, CopySpansArgs) {
  CopyJob job = args.jobs[blockIdx.x];
  copy_bytes(job.to, job.from, job.size, threadIdx.x, CopySpansArgs::THREADS);
}
