// The arguments of `sgmm_linear`, and the part of the output that a block owns. linear.py defines the macros.
#pragma once
#include "common.cuh"
#if FORMAT
#include "packed.cuh"
#endif

// BANK is the type of an expert's values: in memory, or for quantized banks once they are expanded.
#if BITS
#include "quantized.cuh"
using Stored = unsigned char;
#else
using Stored = BANK;
#endif

struct Layer {
  const Element* weight;  // [out, IN]; or if GIVEN its finished product, [tokens, out]
  const BIAS* bias;       // [out], or null
  const Stored* a;        // [EXPERTS, rank, IN], or null for a layer without experts
  const Stored* b;        // [EXPERTS, rank, b_features], whose columns from `b_first` are this layer's
  const int* ranks;       // [EXPERTS]: true ranks, or null if all are `rank`
  const float* gains;     // [EXPERTS, b_features], or null: an expert's addition to the factor on W x
  const float* biases;    // the same shape, or null
  int rank, b_first, b_features;
  float scale;
};

struct Args {
  Layer layers[4];
  const Element* x;         // [tokens, IN]
  const Element* gain;      // [IN], if NORM; with GAIN_OFFSET the gain is 1 more
  const Element* residual;  // [tokens, OUT], if RESIDUAL
  Element* y;               // [tokens, OUT]
  const int* ids;           // [tokens, WIDTH]
  const float* weights;     // [tokens, WIDTH]
  float* partials;          // of A x: [LAYERS, SPLITS, IN_USE, TOKENS, RANK], RANK being a multiple of 8
  int* counters;            // [2], zero before and after. Each chunk has its own, and its own `partials`
  int tokens;
  float eps, factor;
#if BITS || FORMAT
  const Bf16* scales[4][2];  // of each layer's A and B
#endif
#if FORMAT
  Packed packed[4];  // in place of each layer's `weight`
#endif
};

// A row of the grid takes a chunk of TOKENS tokens.
DEVICE i64 first_token() { return CHUNKED ? blockIdx.y * TOKENS : 0; }
DEVICE int own_tokens(const Args& p) { return CHUNKED ? least(TOKENS, p.tokens - first_token()) : p.tokens; }
DEVICE const Element* own_x(const Args& p) { return p.x + first_token() * IN; }
DEVICE int* own_counters(const Args& p) { return p.counters + first_token() / TOKENS * 2; }

// A block's threads are these, in this order, then the expert warps.
constexpr int MULTIPLIERS = 32 * ROW_WARPS * COLUMN_WARPS * TOKEN_WARPS, LOADERS = 32 * LOADER_WARPS;

// A block owns SPAN adjacent outputs of one layer; with GLU, the same ones of both.
constexpr int BLOCK_ROWS = TILES * ROWS, SPANS = GLU ? 2 : 1, SPAN = BLOCK_ROWS / SPANS;
constexpr int OUT = GLU ? OUT0 : OUT0 + OUT1 + OUT2 + OUT3;
constexpr int END0 = ceil_div(OUT0, SPAN), END1 = END0 + ceil_div(OUT1, SPAN), END2 = END1 + ceil_div(OUT2, SPAN);
constexpr int BLOCKS = GLU ? END0 : END2 + ceil_div(OUT3, SPAN);

struct Span {
  int layer, first;
  int size;                                         // of the layer's output
  int column;                                       // of y, for `first`
  DEVICE int rows() const { return size - first; }  // less than SPAN in a layer's last block
};

DEVICE Span own_span(int index) {
  int block = blockIdx.x;
  if constexpr (GLU) return {index, block * SPAN, OUT0, block * SPAN};
  if (OUT3 && block >= END2) return {3, (block - END2) * SPAN, OUT3, (block - END2) * SPAN + OUT0 + OUT1 + OUT2};
  int layer = (OUT1 && block >= END0) + (OUT2 && block >= END1);
  int first = (block - (layer == 0 ? 0 : layer == 1 ? END0 : END1)) * SPAN;
  return {layer, first, layer == 0 ? OUT0 : layer == 1 ? OUT1 : OUT2, first + (layer > 0) * OUT0 + (layer > 1) * OUT1};
}
