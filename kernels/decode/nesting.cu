// Turns levels into Arrow offsets and validity, one depth at a time.
//
// A thread takes 32 entries as bit masks, so a long run costs one step and nothing is kept for each
// list item. Offsets are counts of mask bits, and so stay in bounds whatever the levels say.
#include "runs.cuh"

namespace nesting {

DEVICE u32 low_bits(u32 count) { return u32((1ull << count) - 1); }

// A bit for each of `count` entries from `first` whose level is under `limit`.
DEVICE u32 levels_under(const u8* data, Runs table, u32 first, u32 count, u32 limit) {
  if (!limit) return 0;
  if (!table.count) return low_bits(count);
  u32 mask = 0;
  for (u32 r = run_of(table, first), done = 0; done < count; r++) {
    Run run = table.runs[r];
    u32 end = r + 1 < table.count ? Least()(count, table.runs[r + 1].first - first) : count;
    if (run.width) {
      for (u32 i = done; i < end; i++) mask |= u32(unpack(data, run, first + i) < limit) << i;
    } else if (run.base < limit) {
      mask |= low_bits(end) & ~low_bits(done);
    }
    done = end;
  }
  return mask;
}

DEVICE void put_offset(const PlaceSlotsArgs& args, u32 slot, u32 offset) {
  if (args.offset_size == 4) reinterpret_cast<u32*>(args.offsets)[slot] = offset;
  else reinterpret_cast<u64*>(args.offsets)[slot] = offset;
}

}  // namespace nesting

KERNEL(mark_levels, MarkLevelsArgs) {
  u64 word = grid_thread();
  if (word >= args.word_count) return;
  const EncodedPage* pages = args.column.pages;
  const EncodedPage& page = pages[last_at_most(args.column.count, word, [&](u32 i) { return pages[i].first_word; })];
  u32 first = 32 * (word - page.first_word), count = Least()(32u, page.entries - first);
  auto repeats_within = [&](u32 depth) {
    return nesting::levels_under(page.data, page.repetitions, first, count, depth + 1);
  };
  auto is_defined_to = [&](u32 level) { return ~nesting::levels_under(page.data, page.definitions, first, count, level); };

  u32 slots = repeats_within(args.depth) & is_defined_to(args.slot_level);
  u32 valid = slots & is_defined_to(args.valid_level);
  u32 children = args.is_leaf ? valid : repeats_within(args.depth + 1) & is_defined_to(args.valid_level + 1);
  args.words[word] = {slots, valid, children};
  args.counts[word] = __popc(slots) | u64(__popc(children)) << 32;
}

KERNEL(place_slots, PlaceSlotsArgs) {
  u64 index = grid_thread();
  if (index > args.word_count) return;
  u32 first_slot = low_half(args.counts[index]), first_child = high_half(args.counts[index]);
  if (index == args.word_count) {
    if (args.offsets) nesting::put_offset(args, first_slot, first_child);
    return;
  }
  LevelWord word = args.words[index];
  u64 valid = 0;
  u32 slot = first_slot;
  for (u32 rest = word.slots; rest; rest &= rest - 1, slot++) {
    u32 entry = __ffs(rest) - 1, child = first_child + __popc(word.children & nesting::low_bits(entry));
    u64 is_valid = word.valid >> entry & 1;
    valid |= is_valid << (slot - first_slot + first_slot % 32);
    if (args.offsets) nesting::put_offset(args, slot, child);
    if (args.value_slots && is_valid) args.value_slots[child] = slot;
  }
  if (!args.validity) return;
  if (low_half(valid)) atomicOr(args.validity + first_slot / 32, low_half(valid));
  if (high_half(valid)) atomicOr(args.validity + first_slot / 32 + 1, high_half(valid));
}
