// What the loaders and multipliers of `sgmm_linear` share, whichever way the weights are stored.
#pragma once
#include "linear_args.cuh"

constexpr int TILE_SPAN = ROWS / SPANS;  // a tile has this many rows of each span
constexpr int PANELS = ceil_div(IN, STAGE_COLUMNS);
constexpr int WARP_TILES = ROWS / 16 / ROW_WARPS, TOKEN_TILES = ceil_div(TOKENS, 8) / TOKEN_WARPS;
constexpr int SQUARED_TILES = ceil_div(TOKEN_TILES, ROW_WARPS);

struct Sums {
  float products[COLUMN_WARPS][TOKENS][BLOCK_ROWS + 4], squares[COLUMN_WARPS][TOKENS];
};
template <class Stage>
struct Stages {
#if TILES == 1
  union {
    Stage stages[STAGES];
    Sums sums;
  };
#else
  Stage stages[STAGES];
  Sums sums;
#endif
  Signal filled[STAGES], emptied[STAGES];
};

struct Ring {
  int stage = 0;
  u32 parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

DEVICE int own_tiles() { return least(TILES, ceil_div(own_span(0).rows(), TILE_SPAN)); }

// Where a multiplier stands.
struct Lane {
  int row_warp = threadIdx.x / 32 % ROW_WARPS, column_warp = TOKEN_WARPS > 1 ? 0 : threadIdx.x / 32 / ROW_WARPS;
  int first_token = TOKEN_WARPS > 1 ? threadIdx.x / 32 / ROW_WARPS * TOKEN_TILES * 8 : 0;
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  DEVICE int row(int i) const { return row_warp * WARP_TILES * 16 + i * 8 + g; }
  DEVICE int squared_token(int i) const { return (i * ROW_WARPS + row_warp) * 8 + g; }
};
