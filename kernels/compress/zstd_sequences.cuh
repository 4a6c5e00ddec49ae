// The sequences section of a zstd block (RFC 8878, section 3.1.1.3.2).
#pragma once

#include "fse.cuh"
#include "parse.cuh"

namespace compress {

// In the order in which their tables are described.
enum Field : u32 { LITERALS_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };

// A number as a symbol for its range, and its place in that range.
struct Coded {
  u32 symbol;
  BitField extra;
};

// Every range of the format starts at a multiple of its size.
DEVICE Coded in_ranges(u32 value, u32 bits, u32 symbol_bias) {
  return {symbol_bias + (value >> bits), {value & ((1u << bits) - 1), bits}};
}

DEVICE Coded by_magnitude(u32 value, u32 symbol_bias) {
  return in_ranges(value, floor_log2(value), symbol_bias + floor_log2(value) - 1);
}

DEVICE Coded code_literals_length(u32 length) {
  if (length < 16) return in_ranges(length, 0, 0);
  if (length < 24) return in_ranges(length, 1, 8);
  if (length < 32) return in_ranges(length, 2, 14);
  if (length < 48) return in_ranges(length, 3, 18);
  if (length < 64) return in_ranges(length, 4, 21);
  return by_magnitude(length, 19);
}

DEVICE Coded code_match_length(u32 length) {
  u32 excess = length - 3;
  if (excess < 32) return in_ranges(excess, 0, 0);
  if (excess < 40) return in_ranges(excess, 1, 16);
  if (excess < 48) return in_ranges(excess, 2, 26);
  if (excess < 64) return in_ranges(excess, 3, 32);
  if (excess < 96) return in_ranges(excess, 4, 36);
  if (excess < 128) return in_ranges(excess, 5, 39);
  return by_magnitude(excess, 36);
}

// Uses the two repeat offsets that follow from the two sequences before, so that neither other
// blocks nor a serial pass are needed to know them.
DEVICE Coded code_offset(const Parse& parse, u32 index, Sequence sequence) {
  u32 last = index >= 1 ? parse.record(index - 1).offset : 0;
  u32 before_last = index >= 2 ? parse.record(index - 2).offset : 0;
  u32 value = sequence.offset + 3;
  if (sequence.offset == last) {
    if (sequence.literals) value = 1;
  } else if (sequence.offset == before_last) {
    value = sequence.literals ? 2 : 1;
  }
  return by_magnitude(value, 0);
}

struct CodedSequence {
  Coded fields[FIELDS];
};

DEVICE CodedSequence code_sequence(const Parse& parse, u32 index) {
  Sequence sequence = parse.sequence(index);
  return {{code_literals_length(sequence.literals), code_offset(parse, index, sequence),
           code_match_length(sequence.length)}};
}

// Lives in shared memory. All threads call `write` together.
class SequencesSection {
  static constexpr u32 ITEMS = 2, TILE = ITEMS * ZSTD_THREADS;
  static constexpr u32 MAX_SEQUENCE_BITS = (9 + 16) + (8 + MAX_REGION_LOG) + (9 + 16);
  static_assert(ITEMS * MAX_SEQUENCE_BITS <= BitStream::THREAD_BITS);
  static_assert(COMPRESS_BLOCK_SIZE / MIN_MATCH < 0x7F00, "the count takes at most two bytes");
  static constexpr u32 ONE_SYMBOL = 1, DESCRIBED_TABLE = 2;

 public:
  __device__ void write(BitStream& stream, const Parse& parse) {
    u32 count = parse.match_count();
    build_tables(parse, count);
    if (count < 128) stream.put(count, 8);
    else stream.put((128 + (count >> 8)) | (count & 255) << 8, 16);
    u32 modes = 0;
    for (u32 field = 0; field < FIELDS; field++)
      modes |= (tables[field].log ? DESCRIBED_TABLE : ONE_SYMBOL) << (6 - 2 * field);
    stream.put(modes, 8);
    for (u32 field = 0; field < FIELDS; field++)
      stream.put_bytes(descriptions[field], description_sizes[field]);

    for (u32 done = 0; done < count; done += TILE)
      write_tile(stream, parse, count - done, done == 0);
    for (u32 field = FIELDS; field-- > 0;) {
      BitField state = tables[field].last_field(states[field]);
      stream.put(state.value, state.bits);
    }
    stream.put_end_mark();
  }

 private:
  __device__ void build_tables(const Parse& parse, u32 count) {
    if (threadIdx.x < FIELDS * FseTable::SYMBOLS)
      tables[threadIdx.x / FseTable::SYMBOLS].counts[threadIdx.x % FseTable::SYMBOLS] = 0;
    __syncthreads();
    for (u32 index = threadIdx.x; index < count; index += ZSTD_THREADS) {
      CodedSequence coded = code_sequence(parse, index);
#pragma unroll
      for (u32 field = 0; field < FIELDS; field++)
        atomicAdd(&tables[field].counts[coded.fields[field].symbol], 1u);
    }
    __syncthreads();
    if (u32 field = warp_id(); field < FIELDS) {
      FseTable& table = tables[field];
      table.build(field == OFFSET ? 8 : 9);
      if (lane_id() == 0) {
        SerialBits out{descriptions[field]};
        if (table.log) table.describe(out);
        else out.put(table.last_symbol, 8);
        description_sizes[field] = out.size;
      }
    }
    __syncthreads();
  }

  // Writes the last of the `left` sequences that remain, in reverse.
  __device__ __forceinline__ void write_tile(BitStream& stream, const Parse& parse, u32 left,
                                             bool is_first) {
    CodedSequence coded[ITEMS] = {};
#pragma unroll
    for (u32 i = 0, item = threadIdx.x * ITEMS; i < ITEMS; i++, item++) {
      if (item >= left) continue;
      coded[i] = code_sequence(parse, left - 1 - item);
#pragma unroll
      for (u32 field = 0; field < FIELDS; field++) {
        u32 symbol = coded[i].fields[field].symbol;
        steps[field][item] = tables[field].steps[symbol];
        if (is_first && item == 0)
          states[field] = tables[field].first_state(symbol), state_bits[field][0] = 0;
      }
    }
    __syncthreads();
    if (threadIdx.x < FIELDS) run_state(threadIdx.x, is_first, Least()(left, TILE));
    __syncthreads();

    auto for_each_field = [&](auto use) {
#pragma unroll
      for (u32 i = 0, item = threadIdx.x * ITEMS; i < ITEMS; i++, item++) {
        if (item >= left) continue;
        use(state_field(OFFSET, item));
        use(state_field(MATCH_LENGTH, item));
        use(state_field(LITERALS_LENGTH, item));
        use(coded[i].fields[LITERALS_LENGTH].extra);
        use(coded[i].fields[MATCH_LENGTH].extra);
        use(coded[i].fields[OFFSET].extra);
      }
    };
    u32 bits = 0;
    for_each_field([&](BitField field) { bits += field.bits; });
    stream.append(bits, [&](BitStream::Writer& writer) {
      for_each_field([&](BitField field) { writer.put(field); });
    });
  }

  // The one serial part: each state depends on the one before. The next step is fetched ahead.
  __device__ __forceinline__ void run_state(u32 field, u32 first, u32 end) {
    u32 state = states[field];
    FseStep step = steps[field][first];
#pragma unroll 4
    for (u32 item = first; item < end; item++) {
      FseStep next = steps[field][item + 1];
      BitField written = tables[field].encode(state, step);
      state_bits[field][item] = written.value << 4 | written.bits;
      step = next;
    }
    states[field] = state;
  }

  __device__ __forceinline__ BitField state_field(u32 field, u32 item) const {
    u32 packed = state_bits[field][item];
    return {packed >> 4, packed & 15};
  }

  FseTable tables[FIELDS];
  u8 descriptions[FIELDS][2 * FseTable::SYMBOLS];
  u32 description_sizes[FIELDS];
  u32 states[FIELDS];
  FseStep steps[FIELDS][TILE + 1];
  u16 state_bits[FIELDS][TILE + 2];  // padded, so that the fields fall in different banks
};

}  // namespace compress
