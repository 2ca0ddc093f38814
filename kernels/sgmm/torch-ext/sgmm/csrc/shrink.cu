// sgmm_shrink: a bank's product with a row of `x`, for every pair of a token and one of its experts. That is A x in a
// large step, and B dy in a backward pass.
//
// The pairs come sorted by expert, in tiles that each have one. A job is SHARING layers with the same `x`. A block
// takes a tile, 16 ranks, and a span of a job's columns, which its warps share out. `sgmm_prepare` adds up the spans.
#include "bank.cuh"

struct Source {
  const Element* x;  // [tokens, the bank's features], in rows of `pitch`
  int pitch;
};

struct Args {
  Bank banks[4];
  Source sources[4];
  const int* order;    // [tiles, TILE]: pairs, as indices into the route, then -1
  const int* experts;  // [tiles]; -1 for a tile without one
  float* partials;     // [gridDim.y, SHARING, tiles * TILE, rank]; zero from a true rank to the next multiple of 16
  int width, rank, span;
};

constexpr int WARPS = THREADS / 32, TILE = 16 * TOKEN_TILES;
DEVICE int spans_of(const Args& p, int job) { return ceil_div(p.banks[job * SHARING].features, p.span); }
DEVICE i64 place_of(const Args& p, int matrix, int row) {
  return ((i64(matrix) * gridDim.x + blockIdx.x) * TILE + row) * p.rank;
}

extern "C" __global__ void __launch_bounds__(THREADS) sgmm_shrink(const BY_CONST_REFERENCE Args p) {
  __shared__ float shares[WARPS][TILE][17];
  await_earlier_kernels();
  let_next_kernel_start();  // only now, so that `sgmm_prepare` can pack without waiting
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first_rank = blockIdx.z * 16;
  int expert = p.experts[blockIdx.x], job = 0, span = blockIdx.y, ranks[SHARING], widest = 0;
  int tokens[TILE / 8];
#pragma unroll
  for (int i = 0; i < TILE / 8; i++) {
    int pair = p.order[blockIdx.x * TILE + i * 8 + g];
    tokens[i] = pair < 0 ? -1 : pair / p.width;
  }
  while (span >= spans_of(p, job)) span -= spans_of(p, job++);
  const Bank* banks = p.banks + job * SHARING;
#pragma unroll
  for (int layer = 0; layer < SHARING; layer++) widest = most(widest, ranks[layer] = banks[layer].rank_of(expert));
  if (first_rank >= widest) return;
  int features = banks[0].features, end = least(features, (span + 1) * p.span);
  const Source& source = p.sources[job * SHARING];

  // A lane reads eight adjacent columns of both operands, which permutes the sum's terms alike.
  float sums[SHARING][TOKEN_TILES][2][4] = {};
#pragma unroll 1
  for (int start = span * p.span + warp * BATCH * 32; start < end; start += WARPS * BATCH * 32) {
    BankOctet factors[BATCH][SHARING][2];
    Octet x[BATCH][TILE / 8];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int column = start + u * 32 + t * 8;
#pragma unroll
      for (int i = 0; i < TILE / 8; i++)
        x[u][i] = load<8, ALIGNED, FRESH>(source.x + i64(tokens[i]) * source.pitch + column,
                                          tokens[i] < 0 ? 0 : features - column);
#pragma unroll
      for (int i = 0; i < 2 * SHARING; i++) {
        int r = first_rank + i % 2 * 8 + g;
        factors[u][i / 2][i % 2] = load_bank(banks[i / 2], expert, r, column, r < ranks[i / 2]);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH * SHARING * 4; i++) {
      int u = i / (4 * SHARING), layer = i / 4 % SHARING, n = i / 2 % 2, k = i % 2 * 2;
      u32 low = pair_at(factors[u][layer][n], k), high = pair_at(factors[u][layer][n], k + 1);
#pragma unroll
      for (int m = 0; m < TOKEN_TILES; m++) {
        const u32 *near = x[u][2 * m].words + k, *far = x[u][2 * m + 1].words + k;
        mma(sums[layer][m][n], near[0], far[0], near[1], far[1], low, high);
      }
    }
  }
#pragma unroll
  for (int layer = 0; layer < SHARING; layer++) {
    if (layer) __syncthreads();
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * 8; i++)
      shares[warp][i / 8 * 16 + i % 4 / 2 * 8 + g][i / 4 % 2 * 8 + 2 * t + i % 2] =
          sums[layer][i / 8][i / 4 % 2][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * 16; i += THREADS) {
      float sum = 0.f;
#pragma unroll
      for (int other = 0; other < WARPS; other++) sum += shares[other][i / 16][i % 16];
      p.partials[place_of(p, blockIdx.y * SHARING + layer, i / 16) + first_rank + i % 16] = sum;
    }
  }
}
