// Finite State Entropy tables (RFC 8878, section 4.1), each built by one warp.
#pragma once

#include "bit_stream.cuh"

namespace compress {

// How to encode one symbol from any state.
struct __align__(4) FseStep {
  static constexpr u32 SHIFT = 10;
  i16 bits_bias;  // (state + bits_bias) >> SHIFT low bits of the state are written
  i16 next_bias;  // the rest of the state, plus this, is an index into `next_states`
};

// A state is the index of a cell plus the number of cells. No symbol gets the format's
// "less than one" share, so cells are spread by a formula.
struct FseTable {
  static constexpr u32 SYMBOLS = 2 * WARP;
  static constexpr u32 MIN_LOG = 5;
  static constexpr u32 MAX_CELLS = 512;

  u32 counts[SYMBOLS];  // the input
  u32 log;              // 0 if there is only one symbol
  u32 last_symbol;
  u16 shares[SYMBOLS];
  u16 starts[SYMBOLS];  // of each symbol's part of `next_states`
  u16 filled[SYMBOLS];
  FseStep steps[SYMBOLS];
  u16 next_states[MAX_CELLS];
  u8 cell_symbols[MAX_CELLS];

  __device__ void build(u32 max_log) {
    share_cells(max_log);
    __syncwarp();
    if (lane_id() == 0)
      for (u32 symbol = 0, start = 0; symbol <= last_symbol; start += shares[symbol++])
        filled[symbol] = starts[symbol] = start;
    __syncwarp();
    derive_steps();
    link_states();
  }

  // The state that a decoder ends in. It is the symbol's lowest, from which a further step would
  // read at least one bit: that is how the end of the Huffman weights is found.
  __device__ u32 first_state(u32 symbol) const { return next_states[starts[symbol]]; }

  __device__ __forceinline__ BitField encode(u32& state, FseStep step) const {
    u32 bits = (state + step.bits_bias) >> FseStep::SHIFT;
    BitField field{state & ((1u << bits) - 1), bits};
    state = next_states[i32(state >> bits) + step.next_bias];
    return field;
  }

  __device__ BitField last_field(u32 state) const { return {state - (1u << log), log}; }

  // Section 4.1.1. One thread calls it.
  __device__ void describe(SerialBits& out) const {
    out.put(log - MIN_LOG, 4);
    u32 left = 1u << log;
    for (u32 symbol = 0; left > 0;) {
      u32 share = shares[symbol++], value = share + 1;
      u32 bits = floor_log2(left + 1) + 1;
      u32 short_values = (1u << bits) - (left + 2);
      if (value < short_values) out.put(value, bits - 1);
      else out.put(value >> (bits - 1) ? value + short_values : value, bits);
      left -= share;
      if (share > 0) continue;
      u32 zeros = 0;
      for (; shares[symbol] == 0; symbol++) zeros++;
      for (; zeros >= 3; zeros -= 3) out.put(3, 2);
      out.put(zeros, 2);
    }
    out.pad();
  }

 private:
  // Rounds each symbol's share, then moves single cells where that costs least until they add up.
  __device__ void share_cells(u32 max_log) {
    u32 low = lane_id(), high = low + WARP;
    u32 low_count = counts[low], high_count = counts[high];
    u32 total = all_reduce(low_count + high_count, Plus());
    u32 low_used = __ballot_sync(ALL_LANES, low_count),
        high_used = __ballot_sync(ALL_LANES, high_count);
    u32 used = __popc(low_used) + __popc(high_used);
    u32 wanted_log =
        Greatest()(Greatest()(floor_log2(total), MIN_LOG + 1) - 1, floor_log2(used) + 2);
    u32 table_log = used == 1 ? 0 : Least()(wanted_log, max_log);

    auto rounded = [&](u32 count) {
      return count ? Greatest()(1u, ((count << table_log) + total / 2) / total) : 0;
    };
    u32 low_share = rounded(low_count), high_share = rounded(high_count);
    i32 spare = (1 << table_log) - i32(all_reduce(low_share + high_share, Plus()));
    while (spare != 0) {
      i32 change = spare > 0 ? 1 : -1;
      auto claim = [&](u32 symbol, u32 count, u32 share) -> u32 {
        if (count == 0 || share + change == 0) return 0;
        u32 count_per_cell = (count << 8) / (2 * share + change);
        return (change > 0 ? count_per_cell + 1 : (1u << 25) - count_per_cell) * SYMBOLS + symbol;
      };
      u32 best = Greatest()(claim(low, low_count, low_share), claim(high, high_count, high_share));
      u32 chosen = all_reduce(best, Greatest()) % SYMBOLS;
      if (chosen == low) low_share += change;
      if (chosen == high) high_share += change;
      spare -= change;
    }
    shares[low] = low_share;
    shares[high] = high_share;
    if (low == 0) {
      log = table_log;
      last_symbol = high_used ? WARP + floor_log2(high_used) : floor_log2(low_used);
    }
  }

  __device__ void derive_steps() {
    for (u32 symbol = lane_id(); symbol <= last_symbol; symbol += WARP) {
      u32 share = shares[symbol];
      if (share == 0) continue;
      u32 most_bits = log - floor_log2(share);
      steps[symbol] = {i16((most_bits << FseStep::SHIFT) - (share << most_bits)),
                       i16(starts[symbol] - share)};
    }
  }

  // Spreads the symbols over the cells, then lists each symbol's cells in ascending order.
  __device__ void link_states() {
    u32 cells = 1u << log, stride = cells / 2 + cells / 8 + 3;
    for (u32 i = lane_id(); i < cells; i += WARP)
      cell_symbols[i * stride & (cells - 1)] =
          last_at_most(last_symbol + 1, i, [&](u32 symbol) { return starts[symbol]; });
    __syncwarp();
    for (u32 first = 0; first < cells; first += WARP) {
      u32 cell = first + lane_id();
      u32 symbol = cell < cells ? cell_symbols[cell] : SYMBOLS;
      u32 peers = __match_any_sync(ALL_LANES, symbol);
      u32 rank = __popc(peers & lanes_below());
      if (cell < cells) next_states[filled[symbol] + rank] = cells + cell;
      __syncwarp();
      if (cell < cells && rank == 0) filled[symbol] += __popc(peers);
      __syncwarp();
    }
  }
};

}  // namespace compress
