// sgmm_shrink: A x for every pair of a token and one of its experts, in a large step.
//
// The pairs come sorted by expert, in tiles that each have one. A block takes a tile, 16 rows of that expert's A in one
// layer, and one split of the columns, which its warps share out.
#include "bank.cuh"

struct Args {
  Bank a[4];
  const Element* x;    // [tokens, features]
  const int* order;    // [tiles, TILE]: pairs, as indices into the route, then -1
  const int* experts;  // [tiles]; -1 for a tile without one
  Element* hidden;     // [layers, splits, pairs, rank]; zero from an expert's true rank to the next multiple of 16
  int width, pairs, rank, splits;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) sgmm_shrink(const BY_CONST_REFERENCE Args p) {
  constexpr int WARPS = THREADS / 32, TILE = 16 * TOKEN_TILES, PASS = WARPS * BATCH * 32;
  __shared__ float shares[WARPS][TILE][17];
  let_next_kernel_start();
  const int* order = p.order + blockIdx.x * TILE;
  const Bank& a = p.a[blockIdx.z / p.splits];
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first_rank = blockIdx.y * 16;
  int pairs[TILE / 8];
#pragma unroll
  for (int i = 0; i < TILE / 8; i++) pairs[i] = order[i * 8 + g];
  int expert = p.experts[blockIdx.x], rank = a.rank_of(expert);
  if (first_rank >= rank) return;
  const Element* rows[TILE / 8];
#pragma unroll
  for (int i = 0; i < TILE / 8; i++) rows[i] = p.x + i64(most(pairs[i], 0) / p.width) * a.features;

  // A lane reads eight adjacent columns of both operands, which permutes the sum's terms alike.
  float sums[TOKEN_TILES][2][4] = {};
#pragma unroll 1
  for (int start = blockIdx.z % p.splits * PASS + warp * BATCH * 32; start < a.features; start += p.splits * PASS) {
    BankOctet factors[BATCH][2];
    Octet x[BATCH][TILE / 8];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int column = start + u * 32 + t * 8;
#pragma unroll
      for (int n = 0, r = first_rank + g; n < 2; n++, r += 8) factors[u][n] = load_bank(a, expert, r, column, r < rank);
#pragma unroll
      for (int i = 0; i < TILE / 8; i++)
        x[u][i] = load<8, ALIGNED>(rows[i] + column, pairs[i] < 0 ? 0 : a.features - column);
    }
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++) {
      int u = i / 4, n = i / 2 % 2, k = i % 2 * 2;
      const BankOctet& f = factors[u][n];
      u32 low = round_pair(f[2 * k], f[2 * k + 1]), high = round_pair(f[2 * k + 2], f[2 * k + 3]);
#pragma unroll
      for (int m = 0; m < TOKEN_TILES; m++) {
        const u32 *near = x[u][2 * m].words + k, *far = x[u][2 * m + 1].words + k;
        mma(sums[m][n], near[0], far[0], near[1], far[1], low, high);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < TOKEN_TILES * 8; i++)
    shares[warp][i / 8 * 16 + i % 4 / 2 * 8 + g][i / 4 % 2 * 8 + 2 * t + i % 2] = sums[i / 8][i / 4 % 2][i % 4];
  __syncthreads();

  for (int i = threadIdx.x; i < TILE * 16; i += THREADS) {
    int pair = order[i / 16];
    if (pair < 0) continue;
    float sum = 0.f;
#pragma unroll
    for (int other = 0; other < WARPS; other++) sum += shares[other][i / 16][i % 16];
    p.hidden[(i64(blockIdx.z) * p.pairs + pair) * p.rank + first_rank + i % 16] = to_element(sum);
  }
}
