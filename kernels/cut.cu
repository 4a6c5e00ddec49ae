// Cuts ordered rows by size: a window into pieces, and a piece into pages.
#include "window.cuh"

namespace cut {

DEVICE Cut totals_before(const CutRangesArgs& args, u32 row) {
  u32 slot = args.row_slots ? args.row_slots[row] : row;
  u64 counts = args.counts ? args.counts[slot] : 0;
  u64 bytes = args.bytes ? args.bytes[slot] : u64(high_half(counts)) * args.value_size;
  return {bytes, low_half(counts), high_half(counts), row};
}

// What is left is shared evenly, so that the last cut is no runt.
DEVICE u64 even_share(u64 total, u64 limit) {
  u64 shares = Greatest()(1ull, (total + limit - 1) / limit);
  return (total + shares - 1) / shares;
}

}  // namespace cut

KERNEL(weigh_rows, WeighRowsArgs) {
  u64 i = grid_thread();
  if (i >= args.count) return;
  Row row = find_row(args.window, args.rows[i]);
  args.weights[i] = args.window.batches[row.batch].weights[row.index];
}

KERNEL(cut_ranges, CutRangesArgs) {
  if (grid_thread() >= args.range_count) return;
  RowRange range = args.ranges[grid_thread()];
  Cut last = cut::totals_before(args, range.first);
  while (last.row < range.end) {
    u32 first = last.row, rows = cut::even_share(range.end - first, args.max_rows);
    auto size = [&](u32 count) { return cut::totals_before(args, first + count).bytes - last.bytes; };
    u64 bytes = cut::even_share(size(range.end - first), args.max_bytes);
    if (size(rows) > bytes) rows = Greatest()(1u, last_at_most(rows, bytes, size));
    last = cut::totals_before(args, first + rows);
    u32 place = atomicAdd(args.cut_count, 1u);
    if (place < args.capacity) args.cuts[place] = last;
  }
}
