// Banks of BITS-bit signed codes, with one bf16 scale for each group of 64 along a row. Two 4-bit codes share a byte,
// the first in its low half, and every row starts a new byte.
#pragma once
#include "common.cuh"

constexpr int GROUP = 64;

// Eight adjacent values. They stay packed until used, as a `Pack`'s do.
struct Codes {
  alignas(8) u32 words[2];
  Bf16 scale;
  DEVICE float operator[](int i) const {
    int code = int(words[i * BITS / 32] << (32 - BITS - i * BITS % 32)) >> (32 - BITS);
    return float(code) * to_float(scale);
  }
};

// Like `load<8>`, from `column` of a row, which is a multiple of 8.
template <bool VECTORS>
DEVICE Codes load_codes(const unsigned char* codes, const Bf16* scales, i64 row, int features, int column, int count) {
  Codes loaded = {};
  const unsigned char* from = codes + row * ceil_div(features * BITS, 8) + column * BITS / 8;
  if (count > 0) loaded.scale = scales[row * ceil_div(features, GROUP) + column / GROUP];
  if constexpr (!VECTORS) {
#pragma unroll
    for (int i = 0; i < BITS; i++)
      if (i * 8 / BITS < count) loaded.words[i / 4] |= u32(from[i]) << (i % 4 * 8);
  } else if constexpr (BITS == 8) {
    if (count > 0) *reinterpret_cast<uint2*>(loaded.words) = *reinterpret_cast<const uint2*>(from);
  } else {
    if (count > 0) loaded.words[0] = *reinterpret_cast<const u32*>(from);
  }
  return loaded;
}
