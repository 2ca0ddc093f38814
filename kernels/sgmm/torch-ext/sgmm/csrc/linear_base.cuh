// The base product of `sgmm_linear`. Loader warps copy ROWS x STAGE_COLUMNS of W at a time, with those columns of x,
// into a ring of stages. Multiplier warps feed the stages to the tensor cores. Both go through the block's TILES tiles
// of rows in turn. One warp doing both jobs can't issue instructions fast enough to keep up with the memory.
#pragma once
#if FORMAT
#include "linear_packed.cuh"
#else
#include "linear_plain.cuh"
#endif

DEVICE void set_up_stages(BaseShared& shared) {
  if (threadIdx.x < STAGES)
    set_up(shared.filled[threadIdx.x], ARRIVALS), set_up(shared.emptied[threadIdx.x], MULTIPLIERS);
  __syncthreads();
}

DEVICE void run_multipliers(BaseShared& shared) {
  Lane lane;
  Ring ring;
  float squares[SQUARED_TILES][4] = {};
#pragma unroll 1
  for (int tile = 0, tiles = own_tiles(); tile < TILES && tile < tiles; tile++) {
    float products[WARP_TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++, ring.advance()) {
      await_round(shared.filled[ring.stage], ring.parity);
      multiply(shared, shared.stages[ring.stage], lane, products);
      if (NORM && tile == 0) add_squares(shared.stages[ring.stage], lane, squares);
      arrive(shared.emptied[ring.stage]);
    }
    if (TILES == 1) barrier<1, MULTIPLIERS>();  // the sums take the stages' place
#pragma unroll
    for (int i = 0; i < WARP_TILES * 2; i++) {
      int row = lane.row(i) / TILE_SPAN * SPAN + tile * TILE_SPAN + lane.row(i) % TILE_SPAN;
#pragma unroll
      for (int n = 0; n < TOKEN_TILES * 2; n++)
        if (int token = lane.first_token + n / 2 * 8 + 2 * lane.t + n % 2; token < TOKENS)
          shared.sums.products[lane.column_warp][token][row] = products[i / 2][n / 2][i % 2 * 2 + n % 2];
    }
  }
#pragma unroll
  for (int n = 0; n < (NORM ? SQUARED_TILES : 0); n++)
    if (lane.t == lane.g / 2 && lane.squared_token(n) < TOKENS)
      shared.sums.squares[lane.column_warp][lane.squared_token(n)] = lane.g % 2 ? squares[n][1] : squares[n][0];
}
