// mixture_grouped: each expert's product with the tokens on its list. With UP it is the gated first half, and else the
// second.
//
// A block takes TILE tokens of one expert and COLUMNS rows of its weight, of which with UP every other eight are the
// gate's. Both pass through shared memory, 64 inputs at a time.
#include "mixture.cuh"

constexpr int IN = UP ? HIDDEN : INNER, OUT = UP ? INNER : HIDDEN, STEPS = ceil_div(IN, 64);
constexpr int M = TILE / 16, N = COLUMNS / 16 / WARPS;
constexpr int PASS = THREADS / 8, TOKEN_PASSES = ceil_div(TILE, PASS), STAGE_BYTES = (TILE + COLUMNS) * 128;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES && COLUMNS % PASS == 0 && M && N);

struct Tile {
  int expert, first, count;
};

// The experts' tiles are numbered one after another. Every warp finds its block's for itself.
DEVICE Tile find_tile(const Args& p, int index) {
  Tile tile = {0, 0, 0};
  int counts[ceil_div(EXPERTS, 32)], lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i * 32 < EXPERTS; i++) counts[i] = i * 32 + lane < EXPERTS ? __ldcg(p.counts + i * 32 + lane) : 0;
#pragma unroll
  for (int i = 0; i * 32 < EXPERTS; i++) {
    int own = ceil_div(counts[i], TILE), end = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) end += (lane >= step) * __shfl_sync(ALL_LANES, end, most(lane - step, 0));
    int holder = __popc(__ballot_sync(ALL_LANES, end <= index));
    int first = (index - int(__shfl_sync(ALL_LANES, end - own, holder % 32))) * TILE;
    int count = int(__shfl_sync(ALL_LANES, counts[i], holder % 32)) - first;
    if (index >= 0 && holder < 32) tile = {i * 32 + holder, first, least(count, TILE)};
    index -= __shfl_sync(ALL_LANES, end, 31);
  }
  return tile;
}

// Octet c of row r lies at c ^ r % 8, so that eight rows fill the 32 banks.
DEVICE char* place_in(char* stage, int row, int octet) { return stage + row * 128 + (octet ^ row % 8) * 16; }

extern "C" __global__ void __launch_bounds__(THREADS) mixture_grouped(const BY_CONST_REFERENCE Args p) {
  await_earlier_kernels();
  let_next_kernel_start();
  Tile tile = find_tile(p, blockIdx.y);
  if (!tile.count) return;
  const int* list = p.lists + i64(tile.expert) * p.tokens + tile.first;
  const Element* weights =
      UP ? p.gate_up + i64(tile.expert) * 2 * INNER * HIDDEN : p.down + i64(tile.expert) * HIDDEN * INNER;
  int own_row = threadIdx.x / 8, own_octet = threadIdx.x % 8, first_output = blockIdx.x * COLUMNS / (1 + UP);
  int rows[TOKEN_PASSES];
#pragma unroll
  for (int i = 0; i < TOKEN_PASSES; i++)
    rows[i] = i * PASS + own_row < tile.count ? __ldcg(list + i * PASS + own_row) / (UP ? TOP_K : 1) : -1;

  auto fetch = [&](int step) {
    char* stage = dynamic_shared() + step % STAGES * STAGE_BYTES;
    int column = step * 64 + own_octet * 8;
#pragma unroll
    for (int i = 0, row = own_row; step < STEPS && i < COLUMNS / PASS; i++, row += PASS) {
      int output = first_output + (UP ? row / 16 * 8 + row % 8 : row);
      copy_async(place_in(stage, TILE + row, own_octet),
                 weights + i64(UP ? row / 8 % 2 * INNER + output : output) * IN + column,
                 (OUT * (1 + UP) % COLUMNS == 0 || output < OUT) && (IN % 64 == 0 || column < IN));
    }
#pragma unroll
    for (int i = 0, row = own_row; step < STEPS && i < TOKEN_PASSES; i++, row += PASS)
      if (rows[i] >= 0)  // what lies in other rows reaches only their own sums
        copy_async(place_in(stage, row, own_octet), (UP ? p.normed : p.hidden) + i64(rows[i]) * IN + column,
                   IN % 64 == 0 || column < IN);
    commit_copies();
  };
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) fetch(step);

  int lane = threadIdx.x % 32, first_column = threadIdx.x / 32 * N * 16;
  float sums[M][2 * N][4] = {};
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    char* stage = dynamic_shared() + step % STAGES * STAGE_BYTES;
    u32 b[4][N][4];
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
      load_matrices<false>(b[i / N][i % N], place_in(stage, TILE + first_column + i % N * 16 + lane / 16 * 8 + lane % 8,
                                                     i / N * 2 + lane / 8 % 2));
#pragma unroll
    for (int m = 0; m < M; m++) {
      if (m * 16 >= tile.count) break;
      u32 a[4][4];
#pragma unroll
      for (int k = 0; k < 4; k++) load_matrices<false>(a[k], place_in(stage, m * 16 + lane % 16, k * 2 + lane / 16));
#pragma unroll
      for (int i = 0; i < 8 * N; i++) {
        int k = i / (2 * N), n = i % (2 * N);
        mma(sums[m][n], a[k][0], a[k][1], a[k][2], a[k][3], b[k][n / 2][n % 2 * 2], b[k][n / 2][n % 2 * 2 + 1]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * M; i++) {
    int token = i * 8 + lane / 4;
    if (token >= tile.count) continue;
    Element* to = (UP ? p.hidden : p.outputs) + i64(__ldcg(list + token)) * OUT;
#pragma unroll
    for (int n = 0; n < 2 * N; n += 1 + UP) {
      int output = first_output + (first_column + n * 8) / (1 + UP) + lane % 4 * 2;
      auto value = [&](int j) {
        float own = sums[i / 2][n][i % 2 * 2 + j];
        return UP ? gate<1>(own) * sums[i / 2][n + UP][i % 2 * 2 + j] : own;
      };
      if (output < OUT) *reinterpret_cast<u32*>(to + output) = round_pair(value(0), value(1));
    }
  }
}
