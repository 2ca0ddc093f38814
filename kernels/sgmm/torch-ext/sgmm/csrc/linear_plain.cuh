// Stages of 16-bit weights: how all loaders fill each one together, and how it is multiplied.
#pragma once
#include "linear_ring.cuh"

constexpr int ROW_LOADERS = least(STAGE_COLUMNS / 8, LOADERS), PASS_ROWS = LOADERS / ROW_LOADERS;
static_assert(TILE_SPAN % PASS_ROWS == 0 && TILE_SPAN % 8 == 0 && STAGE_COLUMNS % (32 * COLUMN_WARPS) == 0);

// 64 bytes of each of two rows then fill the 32 banks, or 16 of each of eight.
constexpr int PITCH = STAGE_COLUMNS + (REPEATABLE ? 8 : 32);
struct alignas(16) Stage {
  Element w[ROWS][PITCH], x[TOKENS + NORM][PITCH];  // the last row of x is the gain
};
using BaseShared = Stages<Stage>;
constexpr int ARRIVALS = LOADERS;  // that fill a stage

// Copies this thread's share of COUNT rows by STAGE_COLUMNS. `from` and `to` are its first row and column; from there
// `rows` rows and `columns` columns exist. If WHOLE, all do.
template <int COUNT, bool WHOLE>
DEVICE void stage_rows(Element* to, const Element* from, int first_row, int rows, int columns) {
  constexpr int UNROLL = WHOLE ? COUNT : 1;
#pragma unroll UNROLL
  for (int row = 0; row < COUNT; row += PASS_ROWS)
#pragma unroll
    for (int column = 0; column < STAGE_COLUMNS; column += ROW_LOADERS * 8)
      if (COUNT % PASS_ROWS == 0 || first_row + row < COUNT)
        stage_chunk<IN_ALIGNED>(to + row * PITCH + column, from + row * IN + column,
                                WHOLE        ? 8
                                : row < rows ? columns - column
                                             : 0);
}

DEVICE void run_loaders(const Args& p, BaseShared& shared) {
  int row = (threadIdx.x - MULTIPLIERS) / ROW_LOADERS, column = (threadIdx.x - MULTIPLIERS) % ROW_LOADERS * 8;
  int steps = own_tiles() * PANELS, span_rows = own_span(0).rows();
  const Element* weights[SPANS];
#pragma unroll
  for (int i = 0; i < SPANS; i++)
    weights[i] = p.layers[own_span(i).layer].weight + i64(own_span(i).first + row) * IN + column;

  // The first stages get their weights before the kernel ahead has ended, and their x after.
  int ahead = least(STAGES, steps);
  Ring ring;
#pragma unroll 1
  for (int turn = 0; turn < ahead + steps; turn++) {
    if (turn == ahead) await_earlier_kernels(), ring = {};
    u32 step = turn < ahead ? turn : turn - ahead;
    int first_row = step / PANELS * TILE_SPAN, first_column = step % PANELS * STAGE_COLUMNS;
    int rows = span_rows - first_row, columns = IN - first_column;
    bool whole = IN_ALIGNED && columns >= STAGE_COLUMNS;
    Stage& stage = shared.stages[ring.stage];
    if (step >= ahead) await_round(shared.emptied[ring.stage], ring.parity ^ 1);
    if (turn < ahead || step >= ahead) {
#pragma unroll
      for (int i = 0; i < SPANS; i++) {
        Element* to = &stage.w[i * TILE_SPAN + row][column];
        const Element* from = weights[i] + (first_row * IN + first_column);
        if (whole && rows >= TILE_SPAN) stage_rows<TILE_SPAN, IN_ALIGNED>(to, from, row, TILE_SPAN, STAGE_COLUMNS);
        else stage_rows<TILE_SPAN, false>(to, from, row, rows - row, columns - column);
      }
    }
    if (turn >= ahead) {
      const Element* from = own_x(p) + (row * IN + first_column + column);
      if (whole && own_tokens(p) == TOKENS)
        stage_rows<TOKENS, IN_ALIGNED>(&stage.x[row][column], from, row, TOKENS, STAGE_COLUMNS);
      else stage_rows<TOKENS, false>(&stage.x[row][column], from, row, own_tokens(p) - row, columns - column);
      if constexpr (NORM)
        stage_rows<1, false>(&stage.x[TOKENS][column], p.gain + first_column + column, row, 1, columns - column);
      IN_ALIGNED ? arrive_after_copies(shared.filled[ring.stage]) : arrive(shared.filled[ring.stage]);
    }
    ring.advance();
  }
  commit_copies();
  await_copies<0>();
}

DEVICE void prepare_to_multiply(const Args&, BaseShared&) {}

// A lane reads eight adjacent columns of both operands, which permutes the sum's terms alike.
constexpr int SLICES = STAGE_COLUMNS / 32 / COLUMN_WARPS;
DEVICE int column_of(const Lane& lane, int slice) {
  return (slice * COLUMN_WARPS + lane.column_warp) * 32 + lane.t * 8;
}

#if REPEATABLE
// One warp adds up all of an output's terms, 16 at a time and in their order. cuBLAS does the same in large products.
static_assert(COLUMN_WARPS == 1 && !NORM);
DEVICE void multiply(const BaseShared&, const Stage& stage, const Lane& lane,
                     float (&products)[WARP_TILES][TOKEN_TILES][4]) {
  int own = threadIdx.x % 32;
  constexpr int BATCH = least(STAGE_COLUMNS / 32, 2 * WARP_TILES + TOKEN_TILES <= 4 ? 4 : 2);
#pragma unroll 2
  for (int start = 0; start < STAGE_COLUMNS; start += 32 * BATCH) {
    u32 w[2 * BATCH][WARP_TILES][4], x[BATCH][TOKEN_TILES][4];
#pragma unroll
    for (int i = 0; i < 2 * BATCH * WARP_TILES; i++)
      load_matrices<false>(
          w[i / WARP_TILES][i % WARP_TILES],
          &stage.w[lane.row(i % WARP_TILES * 2) - lane.g + own % 16][start + i / WARP_TILES * 16 + own / 16 * 8]);
#pragma unroll
    for (int i = 0; i < BATCH * TOKEN_TILES; i++)
      load_matrices<false>(x[i / TOKEN_TILES][i % TOKEN_TILES],
                           &stage.x[least(lane.first_token + i % TOKEN_TILES * 8 + own % 8, TOKENS - 1)]
                                   [start + i / TOKEN_TILES * 32 + own / 8 * 8]);
#pragma unroll
    for (int k = 0; k < 2 * BATCH; k++)
#pragma unroll
      for (int i = 0; i < WARP_TILES * TOKEN_TILES; i++) {
        const u32 *a = w[k][i % WARP_TILES], *b = x[k / 2][i / WARP_TILES] + k % 2 * 2;
        mma(products[i % WARP_TILES][i / WARP_TILES], a[0], a[1], a[2], a[3], b[0], b[1]);
      }
  }
}
#else
DEVICE void multiply(const BaseShared&, const Stage& stage, const Lane& lane,
                     float (&products)[WARP_TILES][TOKEN_TILES][4]) {
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    int column = column_of(lane, slice);
    Octet w[WARP_TILES * 2], gain = load<8, true>(&stage.x[TOKENS + NORM - 1][column], NORM ? 8 : 0);
#pragma unroll
    for (int i = 0; i < WARP_TILES * 2; i++) {
      w[i] = load<8, true>(&stage.w[lane.row(i)][column], 8);
#pragma unroll
      for (int k = 0; k < (NORM ? 4 : 0); k++) {
        u32& pair = w[i].words[k];
        pair = GAIN_OFFSET ? multiply_pairs(pair, gain.words[k], pair) : multiply_pairs(pair, gain.words[k]);
      }
    }
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++) {
      Octet x = load<8, true>(&stage.x[least(n * 8 + lane.g, TOKENS - 1)][column], 8);
#pragma unroll
      for (int k = 0; k < 4; k += 2)
#pragma unroll
        for (int m = 0; m < WARP_TILES; m++)
          mma(products[m][n], w[2 * m].words[k], w[2 * m + 1].words[k], w[2 * m].words[k + 1],
              w[2 * m + 1].words[k + 1], x.words[k], x.words[k + 1]);
    }
  }
}

#endif

// The squares of x are the diagonal of x x^T.
DEVICE void add_squares(const Stage& stage, const Lane& lane, float (&squares)[SQUARED_TILES][4]) {
#pragma unroll
  for (int i = 0; i < SLICES * SQUARED_TILES; i++) {
    int n = i % SQUARED_TILES;
    Octet x = load<8, true>(&stage.x[least(lane.squared_token(n), TOKENS - 1)][column_of(lane, i / SQUARED_TILES)], 8);
#pragma unroll
    for (int k = 0; k < 4; k += 2) mma(squares[n], x.words[k], 0, x.words[k + 1], 0, x.words[k], x.words[k + 1]);
  }
}
