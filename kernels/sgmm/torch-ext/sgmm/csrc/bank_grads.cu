// sgmm_bank_grads: for each expert, the sum over its tokens of the outer product of a row of `hidden` with one of `x`.
// That is the gradient of A, for the layer's input, and of B, for the gradient of its output.
//
// A job is SHARING layers with the same `x`. A block takes an expert, 16 ranks, and some columns of a job. TOKEN_WARPS
// warps share out the tokens for each 64 of those. The blocks for the same columns run together, so that the second
// read of a token comes from L2.
#include "common.cuh"

struct Layer {
  const Element* x;  // [tokens, features], in rows of `pitch`
  BANK* grads;       // [experts, rank, features]
  int pitch, features, rank;
};

struct Args {
  Layer layers[4];
  const Element* hidden;  // [layers, rows, rank], from `sgmm_shrink`
  const int* order;       // [rows]: pairs, as indices into the route, or -1
  const int* starts;      // [experts + 1]: each one's first row, a multiple of 16
  int rows, rank;
};

constexpr int WARPS = THREADS / 32, COLUMNS = WARPS / TOKEN_WARPS * 64;

DEVICE u32 side_by_side(u32 a, u32 b, int half) { return __byte_perm(a, b, half ? 0x7632 : 0x5410); }

extern "C" __global__ void __launch_bounds__(THREADS) sgmm_bank_grads(const BY_CONST_REFERENCE Args p) {
  __shared__ float shares[WARPS][32][33];
  int job = 0, first_column = blockIdx.y * COLUMNS, expert = blockIdx.x, first_rank = blockIdx.z * 16;
  while (first_column >= p.layers[job * SHARING].features)
    first_column -= ceil_div(p.layers[job++ * SHARING].features, COLUMNS) * COLUMNS;
  const Layer* layers = p.layers + job * SHARING;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, end = p.starts[expert + 1];
  int column = first_column + warp / TOKEN_WARPS * 64 + g * 8, left = layers[0].features - column;

  // Of 16 tokens, lane (g, t) reads four, from 4t: their columns from 8g, and their ranks 2g and 2g + 1.
  auto pairs_at = [&](int row) { return load<4, true>(reinterpret_cast<const float*>(p.order) + row, row < end); };
  int start = p.starts[expert] + warp % TOKEN_WARPS * BATCH * 16;
  Pack<float, 4> pairs[BATCH];
#pragma unroll
  for (int u = 0; u < BATCH; u++) pairs[u] = pairs_at(start + u * 16 + 4 * t);
  float sums[SHARING][8][4] = {};
#pragma unroll 1
  for (; start < end; start += TOKEN_WARPS * BATCH * 16) {
    Octet x[BATCH][4];
    u32 h[BATCH][SHARING][4];
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++) {
      int row = start + i / 4 * 16 + 4 * t + i % 4, pair = row < end ? int(pairs[i / 4].words[i % 4]) : -1;
      x[i / 4][i % 4] =
          load<8, ALIGNED, FRESH>(layers[0].x + i64(pair / WIDTH) * layers[0].pitch + column, pair < 0 ? 0 : left);
#pragma unroll
      for (int layer = 0; layer < SHARING; layer++) {
        const Element* from = p.hidden + (i64(job * SHARING + layer) * p.rows + row) * p.rank + first_rank + 2 * g;
        h[i / 4][layer][i % 4] = pair >= 0 && first_rank < layers[layer].rank ? *reinterpret_cast<const u32*>(from) : 0;
      }
    }
#pragma unroll
    for (int u = 0; u < BATCH; u++) pairs[u] = pairs_at(start + (TOKEN_WARPS * BATCH + u) * 16 + 4 * t);
#pragma unroll
    for (int i = 0; i < BATCH * 8; i++) {
      int u = i / 8, j = i % 8;
      u32 near = side_by_side(x[u][0].words[j / 2], x[u][1].words[j / 2], j % 2);
      u32 far = side_by_side(x[u][2].words[j / 2], x[u][3].words[j / 2], j % 2);
#pragma unroll
      for (int layer = 0; layer < SHARING; layer++) {
        const u32(&own)[4] = h[u][layer];
        mma(sums[layer][j], side_by_side(own[0], own[1], 0), side_by_side(own[0], own[1], 1),
            side_by_side(own[2], own[3], 0), side_by_side(own[2], own[3], 1), near, far);
      }
    }
  }

  // Product j has the columns 8n + j, and its rows g and g + 8 are the ranks 2g and 2g + 1.
#pragma unroll
  for (int layer = 0; layer < SHARING; layer++) {
    if (layer) __syncthreads();
#pragma unroll
    for (int i = 0; i < 32; i++) shares[warp][i][lane] = sums[layer][i / 4][i % 4];
    __syncthreads();
    const Layer& own = layers[layer];
    for (int i = threadIdx.x; i < 2 * COLUMNS; i += THREADS) {
      int r = i / (COLUMNS / 8), octet = i % (COLUMNS / 8), at = first_column + octet * 8;
      BANK* to = own.grads + (i64(expert) * own.rank + first_rank + r) * own.features + at;
      store_values<ALIGNED>(to, first_rank + r < own.rank ? own.features - at : 0, [&](int j) {
        float sum = 0.f;
#pragma unroll
        for (int other = 0; other < TOKEN_WARPS; other++)
          sum += shares[octet / 8 * TOKEN_WARPS + other][j * 4 + r % 2 * 2 + octet % 2][r / 2 * 4 + octet % 8 / 2];
        return sum;
      });
    }
  }
}
