// Builds a dictionary for each column chunk, its entries in the order they first occur.
#include "values.cuh"

namespace dictionary {

constexpr u32 EMPTY = 0xffffffff;
constexpr u32 SAMPLE_SLOTS = 2 * SAMPLE_SIZE;

DEVICE bool equal(const Values& values, u32 left, u32 right) {
  Span a = value_at(values, left), b = value_at(values, right);
  return a.size == b.size && shared_prefix(a, b) == a.size;
}

}  // namespace dictionary

// Counts the repeats among values drawn at random, or among all if they are few.
KERNEL(sample_chunks, SampleChunksArgs) {
  using namespace dictionary;
  constexpr u32 THREADS = SampleChunksArgs::THREADS;
  using Reduce = cub::BlockReduce<u64, THREADS>;
  __shared__ struct {
    u32 hashes[SAMPLE_SLOTS];
    u32 counts[SAMPLE_SLOTS];
    Reduce::TempStorage reduce;
  } shared;
  ValueRange chunk = args.chunks[blockIdx.x];

  for (u32 i = threadIdx.x; i < SAMPLE_SLOTS; i += THREADS) shared.hashes[i] = EMPTY, shared.counts[i] = 0;
  __syncthreads();

  for (u32 i = threadIdx.x; i < Least()(chunk.count, SAMPLE_SIZE); i += THREADS) {
    u32 drawn = chunk.count <= SAMPLE_SIZE ? i : xxh64::avalanche(i) % chunk.count;
    u32 hash = xxh64::hash(value_at(args.values, chunk.first + drawn)) >> 33;
    u32 slot = hash % SAMPLE_SLOTS;
    for (;; slot = (slot + 1) % SAMPLE_SLOTS) {
      u32 found = atomicCAS(&shared.hashes[slot], EMPTY, hash);
      if (found == EMPTY || found == hash) break;
    }
    atomicAdd(&shared.counts[slot], 1u);
  }
  __syncthreads();

  u64 tallies = 0;
  for (u32 i = threadIdx.x; i < SAMPLE_SLOTS; i += THREADS) {
    u32 count = shared.counts[i];
    tallies += u64(count > 0) | u64(count == 1) << 16 | u64(count == 2) << 32;
  }
  tallies = Reduce(shared.reduce).Sum(tallies);
  if (threadIdx.x == 0) args.samples[blockIdx.x] = {u16(tallies), u16(tallies >> 16), u16(tallies >> 32)};
}

KERNEL(insert_values, InsertValuesArgs) {
  const Values& values = args.chunks.values;
  if (grid_thread() >= values.count) return;
  u32 i = grid_thread();
  Table table = table_of(args.chunks, i);
  if (!table.words) return;

  // A slot only ever moves to an earlier occurrence of its value, so a stale read does no harm,
  // and reading first spares the atomics where few values are distinct.
  u32 slot = xxh64::hash(value_at(values, i)) & table.mask;
  for (;; slot = (slot + 1) & table.mask) {
    u32 found = const_cast<volatile u32*>(table.words)[slot];
    if (found == dictionary::EMPTY) found = atomicCAS(&table.words[slot], dictionary::EMPTY, i);
    if (found == dictionary::EMPTY) break;
    if (!dictionary::equal(values, found, i)) continue;
    if (i < found) atomicMin(&table.words[slot], i);
    break;
  }
  args.slots[i] = slot;
}

KERNEL(mark_firsts, MarkFirstsArgs) {
  if (grid_thread() >= args.chunks.values.count) return;
  u32 i = grid_thread();
  const u32* words = table_of(args.chunks, i).words;
  args.slots[i] = words ? words[args.slots[i]] : dictionary::EMPTY;
  args.firsts[i] = args.slots[i] == i ? 1 | plain_at(args.chunks.values, i).size << 32 : 0;
}

KERNEL(pick_sums, PickSumsArgs) {
  u64 i = grid_thread();
  if (i < args.count) args.picked[i] = args.sums[args.chunks[i].first + args.chunks[i].count];
}

KERNEL(index_values, IndexValuesArgs) {
  if (grid_thread() >= args.chunks.values.count) return;
  u32 i = grid_thread();
  Table table = table_of(args.chunks, i);
  if (!table.words) return;
  u32 first = args.slots[i];
  args.slots[i] = low_half(args.firsts[first]) - low_half(args.firsts[table.first_value]);
  if (first != i) return;
  Span plain = plain_at(args.chunks.values, i);
  copy_bytes(args.dictionaries + high_half(args.firsts[i]), plain.data, plain.size, 0, 1);
}
