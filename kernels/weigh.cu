// Weighs the rows of a column that is on the device already, as the host does for its own.
#include "window.cuh"

KERNEL(weigh_leaf, WeighLeafArgs) {
  u64 row = grid_thread();
  if (row >= args.count) return;
  // The items that the row spans at the node reached so far.
  u32 first = args.steps[0].arrays->first_row + row, end = first + 1;
  u64 weight = args.weights[row];
  for (u32 s = 0; s + 1 < args.step_count && first < end; s++) {
    const Step& step = args.steps[s];
    const Array& array = *step.arrays;
    if (step.kind == STEP_FIXED_LIST && array.is_unpacked) {
      for (u32 i = first; i < end; i++)
        if (is_valid(array, i) && list_start(array, step, i + 1) - list_start(array, step, i) != step.size)
          atomicAdd(args.faults, 1u);
    }
    if (step.kind == STEP_LIST || step.kind == STEP_FIXED_LIST) {
      weight += end - first;
      first = list_start(array, step, first);
      end = list_start(array, step, end);
    }
  }
  weight += u64(end - first) * args.value_weight;
  if (args.source.read == READ_STRING || args.source.read == READ_VIEW) {
    const Step& above = args.steps[args.step_count > 1 ? args.step_count - 2 : 0];
    for (u32 i = first; i < end; i++) {
      u32 value = i;
      if (above.kind == STEP_DICTIONARY) {
        if (!is_valid(*above.arrays, i)) continue;
        value = load_unsigned(above.arrays->values + u64(i) * above.size, above.size);
      }
      if (is_valid(*args.source.arrays, value)) weight += string_at(args.source, {0, value, 1, 0, 0}).size;
    }
  }
  args.weights[row] = Least()(weight, u64(~0u));
}
