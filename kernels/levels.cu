// Shreds nested rows into repetition and definition levels, one list depth at a time.
//
// A slot starts as a row. `descend` takes it down to the next list, and `expand` gives that list's
// items a slot each. The innermost list of dense numbers is not expanded: its slot is the whole run.
#include "window.cuh"

namespace levels {

DEVICE void take_step(Slot& slot, const Step& step) {
  const Array& array = step.arrays[slot.batch];
  slot.index = array.first_row + (array.picks ? array.picks[slot.index] : slot.index);
  if ((step.nullable && !is_valid(array, slot.index)) || step.kind == STEP_NULL) {
    slot.count = 0;
    return;
  }
  slot.definition += step.levels;
  if (step.kind == STEP_DICTIONARY) {
    slot.index = load_unsigned(array.values + u64(slot.index) * step.size, step.size);
  } else if (step.kind == STEP_LIST || step.kind == STEP_FIXED_LIST) {
    u32 start = list_start(array, step, slot.index);
    slot.count = list_start(array, step, slot.index + 1) - start;
    slot.index = start;
    slot.definition += slot.count != 0;
  }
}

}  // namespace levels

KERNEL(select_rows, SelectRowsArgs) {
  u64 i = grid_thread();
  if (i >= args.count) return;
  Selection selection =
      args.selections[last_at_most(args.selection_count, i, [&](u32 s) { return args.selections[s].at; })];
  args.selected[i] = args.rows[selection.first + (i - selection.at)];
  Row row = find_row(args.window, args.selected[i]);
  args.slots[i] = {row.batch, row.index, 1, 0, 0};
}

KERNEL(descend, DescendArgs) {
  u64 i = grid_thread();
  if (i >= args.count) return;
  Slot slot = args.from[i];
  for (u32 step = 0; step < args.step_count && slot.count; step++) levels::take_step(slot, args.steps[step]);
  args.slots[i] = slot;
  args.counts[i] = Greatest()(slot.count, 1u) | u64(slot.count) << 32;
  if (args.bytes) args.bytes[i] = slot.count ? 4 + string_at(args.source, slot).size : 0;
}

KERNEL(expand, ExpandArgs) {
  u64 i = grid_thread();
  if (i <= args.rows) args.row_slots[i] = low_half(args.counts[args.parent_row_slots ? args.parent_row_slots[i] : i]);
  if (i >= args.count) return;
  u32 parent = last_at_most(args.parent_count, i, [&](u32 p) { return low_half(args.counts[p]); });
  u32 item = i - low_half(args.counts[parent]);
  Slot slot = args.parents[parent];
  slot.index += item;
  slot.count = slot.count != 0;
  if (item) slot.repetition = args.repetition;
  args.slots[i] = slot;
}

KERNEL(write_levels, WriteLevelsArgs) {
  u64 i = grid_thread();
  if (i >= args.count) return;
  Slot slot = args.slots[i];
  u32 entry = low_half(args.counts[i]);
  if (args.repetitions) args.repetitions[entry] = slot.repetition;
  if (args.definitions && !slot.count) args.definitions[entry] = slot.definition;
}
