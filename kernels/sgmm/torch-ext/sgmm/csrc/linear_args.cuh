// The arguments of `sgmm_linear`, and the part of the output that a block owns. linear.py defines the macros.
#pragma once
#include "common.cuh"

struct Layer {
  const Element* weight;  // [out, IN]
  const Element* bias;    // [out], or null
  const BANK* a;          // [EXPERTS, rank, IN], or null for a layer without experts
  const BANK* b;          // [EXPERTS, rank, out]
  const int* ranks;       // [EXPERTS]: true ranks, or null if all are `rank`
  int rank;
  float scale;
};

struct Args {
  Layer layers[3];
  const Element* x;         // [tokens, IN]
  const Element* gain;      // [IN], if NORM
  const Element* residual;  // [tokens, OUT], if RESIDUAL
  Element* y;               // [tokens, OUT]
  const int* ids;           // [tokens, WIDTH]
  const float* weights;     // [tokens, WIDTH]
  float* hidden;            // [LAYERS, TOKENS * WIDTH, RANK]
  int* counters;            // [2], zero before and after
  int tokens;
  float eps;
};

constexpr int OUT = GLU ? OUT0 : OUT0 + OUT1 + OUT2;
constexpr int TILE_OUT = GLU ? ROWS / 2 : ROWS;  // a GLU tile holds the same rows of both layers
constexpr int BLOCKS = GLU ? ceil_div(OUT0, TILE_OUT) : ceil_div(OUT0, ROWS) + ceil_div(OUT1, ROWS) + ceil_div(OUT2, ROWS);

struct Row {
  int layer, index;
  int size;    // of the layer's output
  int column;  // of y
};

// Where row `i` of this block's tile lies. `index` may pass `size` in a layer's last tile.
DEVICE Row locate(int i) {
  int block = blockIdx.x;
  if constexpr (GLU) {
    int index = block * TILE_OUT + i % TILE_OUT;
    return {i / TILE_OUT, index, OUT0, index};
  }
  constexpr int END0 = ceil_div(OUT0, ROWS), END1 = END0 + ceil_div(OUT1, ROWS);
  int layer = (OUT1 && block >= END0) + (OUT2 && block >= END1);
  int index = (block - (layer == 0 ? 0 : layer == 1 ? END0 : END1)) * ROWS + i;
  return {layer, index, layer == 0 ? OUT0 : layer == 1 ? OUT1 : OUT2, index + (layer > 0) * OUT0 + (layer > 1) * OUT1};
}
