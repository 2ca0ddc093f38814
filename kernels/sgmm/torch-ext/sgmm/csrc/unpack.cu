// unpack: a quantized weight in 16 bits, for cuBLAS. A thread writes eight adjacent values at a time.
#include "packed.cuh"

struct Args {
  Packed w;
  Element* y;  // [rows, IN]
  int rows;
};

// The words that hold eight values from `column`.
DEVICE uint4 load_codes(const Packed& w, u32 row, u32 column) {
  const u32* line = reinterpret_cast<const u32*>(line_of(w, row));
  if constexpr (FORMAT == TABLE) return {line[column / 8]};
  if constexpr (FORMAT == FP8) {
    uint2 words = reinterpret_cast<const uint2*>(line)[column / 8];
    return {words.x, words.y};
  }
  line += column / 128 * 128 + row % 8 * 16 + column % 128 / 32;
  return {line[0], line[4], line[8], line[12]};
}

extern "C" __global__ void __launch_bounds__(THREADS) unpack_weight(const BY_CONST_REFERENCE Args p) {
  u32 column = (blockIdx.y * THREADS + threadIdx.x) * 8, own_column = least(column, IN - 8);
  u32 value = FORMAT == TABLE ? __float_as_uint(p.w.values[threadIdx.x % 16]) : 0;
  float offset = NESTED ? *p.w.scale_offset : 0.f;
  uint4 codes[ROWS];
  StoredScale scales[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    u32 row = least(blockIdx.x * ROWS + i, p.rows - 1);
    codes[i] = load_codes(p.w, row, own_column), scales[i] = load_scale(p.w, row, own_column);
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    u32 words[4] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
    u32 scale = finish_scale(scales[i], p.w.scale_values, offset);
    auto scaled = [&](float low, float high) {
      return round_pair(low * __uint_as_float(scale), high * __uint_as_float(scale));
    };
    auto looked_up = [&](int shift) { return __uint_as_float(__shfl_sync(ALL_LANES, value, words[0] >> shift & 15)); };
    Octet y;
#pragma unroll
    for (int k = 0; k < 4; k++) {
      if constexpr (FORMAT == TABLE) {
        float first = looked_up(8 * k + 4);
        y.words[k] = scaled(first, looked_up(8 * k));
      } else if constexpr (FORMAT == FP8) {
        u32 pair = fp8_pair(words[k / 2], k % 2);
        y.words[k] = scaled(unpack(&pair, 0, Element{}), unpack(&pair, 1, Element{}));
      } else {
        y.words[k] = int4_pair(words[k], column / 8 % 4, scale);
      }
    }
    if (int row = blockIdx.x * ROWS + i; row < p.rows) store<true>(p.y + i64(row) * IN + column, y, IN - int(column));
  }
}
