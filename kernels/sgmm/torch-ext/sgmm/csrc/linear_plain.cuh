// Stages of 16-bit weights: how all loaders fill each one together, and how it is multiplied.
#pragma once
#include "linear_ring.cuh"

constexpr int ROW_LOADERS = least(STAGE_COLUMNS / 8, LOADERS), PASS_ROWS = LOADERS / ROW_LOADERS;
static_assert(TILE_SPAN % PASS_ROWS == 0 && TILE_SPAN % 8 == 0 && STAGE_COLUMNS % (32 * COLUMN_WARPS) == 0);

constexpr int PITCH = STAGE_COLUMNS + 32;  // 64 bytes of each of two rows then fill the 32 banks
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
      const Element* from = p.x + (row * IN + first_column + column);
      if (whole && p.tokens == TOKENS)
        stage_rows<TOKENS, IN_ALIGNED>(&stage.x[row][column], from, row, TOKENS, STAGE_COLUMNS);
      else stage_rows<TOKENS, false>(&stage.x[row][column], from, row, p.tokens - row, columns - column);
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
