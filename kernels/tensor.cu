// Decoded values into a tensor. The conversions give the same bits as src/load/convert.rs.
#include "window.cuh"
#include "abi/tensor.h"

namespace tensor {

template <class To, class From>
DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// To the nearest, and to the even one of two. `shift` is 1 to 31.
DEVICE u32 shift_rounding(u32 bits, u32 shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

DEVICE float from_half(u32 bits) {
  u32 sign = (bits & 0x8000) << 16, exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 0) return same_bits<float>(sign | same_bits<u32>(float(fraction) * 0x1p-24f));
  return same_bits<float>(sign | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
}

DEVICE u32 to_half(float value) {
  u32 bits = same_bits<u32>(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  u32 exponent = size >> 23, fraction = size & 0x7fffff;
  if (size > 0x7f800000) return sign | 0x7e00 | fraction >> 13;
  if (exponent > 142) return sign | 0x7c00;
  if (exponent > 112) return sign | shift_rounding(size - (112u << 23), 13);
  if (exponent > 101) return sign | shift_rounding(fraction | 0x800000, 126 - exponent);
  return sign;
}

DEVICE u32 to_bfloat(float value) {
  u32 bits = same_bits<u32>(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : shift_rounding(bits, 16);
}

DEVICE double read_float(u64 bits, NumberType type) {
  if (type.size == 8) return same_bits<double>(bits);
  return type.size == 4 ? same_bits<float>(u32(bits)) : from_half(u32(bits));
}

template <class Number>
DEVICE u64 write_float(Number value, NumberType type) {
  if (type.size == 8) return same_bits<u64>(double(value));
  if (type.size == 4) return same_bits<u32>(float(value));
  return type.kind == NUMBER_BFLOAT ? to_bfloat(float(value)) : to_half(float(value));
}

// Replaces `bits`, unless it returns false. No file holds bfloat16, so that is never converted from.
DEVICE bool convert(u64& bits, NumberType from, NumberType to) {
  if (from.kind == to.kind && from.size == to.size) return true;
  bool is_to_float = to.kind >= NUMBER_FLOAT, is_negative = false;
  if (from.kind == NUMBER_FLOAT) {
    double value = read_float(bits, from);
    if (is_to_float) {
      bits = write_float(value, to);
      return true;
    }
    if (!(value >= -0x1p63 && value < 0x1p64)) return false;
    is_negative = value < 0;
    bits = is_negative ? u64(i64(value)) : u64(value);
    if (value != (is_negative ? double(i64(bits)) : double(bits))) return false;
  } else if (from.kind == NUMBER_SIGNED) {
    bits = sign_extend(bits, from.size);
    is_negative = i64(bits) < 0;
  }
  if (is_to_float) {
    bits = is_negative ? write_float(i64(bits), to) : write_float(bits, to);
    return true;
  }
  u64 greatest = ~0ull >> (64 - 8 * to.size + (to.kind == NUMBER_SIGNED));
  return is_negative ? to.kind == NUMBER_SIGNED && ~bits <= greatest : bits <= greatest;
}

DEVICE void store(u8* at, u64 bits, u32 size) {
  switch (size) {
    case 1: *at = u8(bits); break;
    case 2: *reinterpret_cast<u16*>(at) = u16(bits); break;
    case 4: *reinterpret_cast<u32*>(at) = u32(bits); break;
    default: *reinterpret_cast<u64*>(at) = bits;
  }
}

}  // namespace tensor

// Where a thread writes depends on the arguments alone, never on what a file holds.
KERNEL(place_elements, PlaceElementsArgs) {
  u64 i = grid_thread();
  if (i >= args.count) return;
  u64 value = i + (args.skipped ? *args.skipped : 0), element = args.first + i * args.stride;
  u64 bits = load_unsigned(args.values + value * args.from.size, args.from.size);
  if (tensor::convert(bits, args.from, args.to)) {
    tensor::store(args.tensor + element * args.to.size, bits, args.to.size);
  } else {
    atomicMin(args.misfit, element);
  }
}
