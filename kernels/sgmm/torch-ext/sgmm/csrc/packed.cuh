// Quantized base weights, as their libraries store them. packed.py describes the formats, and defines the macros.
#pragma once
#include "common.cuh"

#define TABLE 1
#define FP8 2
#define INT4 3

struct Packed {
  const unsigned char* codes;
  const void* scales;
  const float* values;        // TABLE: of the 16 codes
  const float* scale_values;  // NESTED: of the scales' 256 codes,
  const float* outer_scales;  // their factor for each 256 scales,
  const float* scale_offset;  // and what is then added
  int first_row, stored_rows;
};

// A line is the codes of LINE_ROWS rows, which lie together.
constexpr int LINE_ROWS = FORMAT == INT4 ? 8 : 1;
__host__ __device__ constexpr int line_bytes(int columns) { return columns * LINE_ROWS / (FORMAT == FP8 ? 1 : 2); }
constexpr int LINE_PITCH = line_bytes(STORED_IN);

DEVICE const unsigned char* line_of(const Packed& w, int row) {
  return w.codes + i64(u32(w.first_row + row) / LINE_ROWS) * LINE_PITCH;
}

// A weight's scale as it lies in memory, so that many loads can be in flight.
struct StoredScale {
  u32 bits;
  float outer;
};

DEVICE StoredScale load_scale(const Packed& w, u32 row, u32 column) {
  row += w.first_row;
  u32 at = FORMAT == TABLE ? (row * (IN / 64) + column / 64) / (GROUP_COLUMNS / 64)
           : FORMAT == FP8 ? row / GROUP_ROWS * ceil_div(IN, GROUP_COLUMNS) + column / GROUP_COLUMNS
                           : column / GROUP_COLUMNS * w.stored_rows + row;
  if constexpr (NESTED)
    return {__ldg(static_cast<const unsigned char*>(w.scales) + at), __ldg(w.outer_scales + at / 256)};
  if constexpr (FORMAT != INT4 && sizeof(SCALE) == 2) return {__ldg(static_cast<const u16*>(w.scales) + at)};
  return {__ldg(static_cast<const u32*>(w.scales) + at)};
}

// The bits of the float that multiplies an unpacked code. For INT4, a pair of the scale and the zero instead.
DEVICE u32 finish_scale(const StoredScale& stored, const float* scale_values, float offset) {
  if constexpr (FORMAT == INT4) return stored.bits;
  if constexpr (NESTED) return __float_as_uint(scale_values[stored.bits] * stored.outer + offset);
  return __float_as_uint(unpack(&stored.bits, 0, SCALE{}) * (FORMAT == FP8 ? 256.f : 1.f));
}

// Half `half` of four FP8 codes, over 256. Moving the bits into place leaves only the exponent's bias to correct.
DEVICE u32 fp8_pair(u32 word, int half) {
  constexpr u32 STEP = IS_BF16 ? 16 : 128, TWO_TO_THE_112 = 0x77807780;
  u32 bytes = __byte_perm(word, 0, half ? 0x4342 : 0x4140), pair = bytes * STEP + (bytes & 0x00800080) * (256 - STEP);
  return IS_BF16 ? multiply_pairs(pair, TWO_TO_THE_112) : pair;
}

// Pair `i` of eight INT4 codes, with its scale and zero. A code in the low bits of bf16's 128 adds itself to that.
DEVICE u32 int4_pair(u32 word, int i, u32 scale_and_zero) {
  constexpr u32 ONE = 0x3f803f80, MINUS_136 = 0xc308c308;
  u32 centred = multiply_pairs(mask_and_set(word >> 4 * i, 0x000f000f, 0x43004300), ONE, MINUS_136);
  return multiply_pairs(centred, __byte_perm(scale_and_zero, 0, 0x1010), __byte_perm(scale_and_zero, 0, 0x3232));
}
