// sgmm_prepare: makes both operands of `sgmm_expand`.
//
// The first blocks add up the spans of `sgmm_shrink`, and apply the route's weights. The others pack the second bank of
// each expert in use as the tensor cores take it. Read where it lies, each lane would touch another line of L1.
#include "bank.cuh"

struct Layer {
  uint4* packed;                     // [experts, slices of 16 ranks, strips of 64 columns, 4, 32]
  int first_column, strips;          // of its bank
  int first_matrix, spans, sharing;  // its partial sums are every `sharing`-th matrix from the first
  float scale;
};

struct Args {
  Bank banks[4];
  Layer layers[4];
  const int* order;       // [rows]: pairs, as indices into the route, or -1
  const int* experts;     // [rows / tile]
  const int* used;        // [used_count]: the experts that have a token, then -1
  const float* weights;   // [pairs]
  const float* partials;  // [matrices, rows, rank]
  Element* hidden;        // [layers, rows, rank]: the sum times weight and scale
  Element* plain;         // the same shape, or null: the sum alone
  const Element* others;  // the same shape, or null: the forward pass's `plain`
  float* weight_grads;    // [pairs], with `others`: the sum over layers and ranks of scale * others * sum
  int count, rows, rank, tile, used_count, adding_blocks, packing_blocks;  // the last is for one expert
};

DEVICE void store_four(Element* to, const float (&values)[4], float factor) {
  *reinterpret_cast<uint2*>(to) = {round_pair(values[0] * factor, values[1] * factor),
                                   round_pair(values[2] * factor, values[3] * factor)};
}

// Sixteen lanes take a row, four for each layer.
DEVICE void add_up(const Args& p) {
  int row = (blockIdx.x * THREADS + threadIdx.x) / 16, layer = threadIdx.x / 4 % 4;
  int pair = p.order[row], expert = pair < 0 ? -1 : p.experts[row / p.tile];
  int rank = layer < p.count ? p.banks[layer].rank_of(expert) : 0;
  float weight = expert < 0 ? 0.f : p.weights[pair], weight_grad = 0.f;
  const Layer& own = p.layers[layer];
  await_earlier_kernels();
#pragma unroll 1
  for (int r = threadIdx.x % 4 * 4; r / 16 * 16 < rank; r += 16) {
    auto place_in = [&](int matrix) { return (i64(matrix) * p.rows + row) * p.rank + r; };
    auto other = load<4, true, FRESH>(p.others + place_in(layer), p.others != nullptr);
    float sums[4] = {};
#pragma unroll 8
    for (int span = 0; span < own.spans; span++) {
      auto part = load<4, true, FRESH>(p.partials + place_in(own.first_matrix + span * own.sharing), 1);
#pragma unroll
      for (int k = 0; k < 4; k++) sums[k] += part[k];
    }
    if (p.plain) store_four(p.plain + place_in(layer), sums, 1.f);
#pragma unroll
    for (int k = 0; k < 4; k++) weight_grad += own.scale * other[k] * sums[k], sums[k] = GELU ? gelu(sums[k]) : sums[k];
    store_four(p.hidden + place_in(layer), sums, weight * own.scale);
  }
  weight_grad = sum_lanes<16>(weight_grad);
  if (p.weight_grads && pair >= 0 && threadIdx.x % 16 == 0) p.weight_grads[pair] = weight_grad;
}

// A warp takes a strip. Product j gets each octet's j-th column, and lane (g, t) four ranks of the octet g / 2 + g % 2
// * 4.
DEVICE void pack(const Args& p, int block) {
  int strip = block % p.packing_blocks * (THREADS / 32) + threadIdx.x / 32, layer = 0, lane = threadIdx.x % 32;
  while (layer < p.count && strip >= p.layers[layer].strips) strip -= p.layers[layer++].strips;
  if (layer == p.count) return;
  const Bank& bank = p.banks[layer];
  int column = p.layers[layer].first_column + strip * 64 + lane / 4 % 2 * 32 + lane / 8 * 8;
#pragma unroll 1
  for (int at = block / p.packing_blocks; at < p.used_count; at += (gridDim.x - p.adding_blocks) / p.packing_blocks) {
    int expert = p.used[at], rank = bank.rank_of(expert);
    if (expert < 0) return;
#pragma unroll 1
    for (int slice = 0; slice * 16 < rank; slice++) {
      BankOctet b[4];
#pragma unroll
      for (int i = 0, r = slice * 16 + lane % 4 * 4; i < 4; i++, r++)
        b[i] = load_bank(bank, expert, r, column, r < rank);
      uint4* to = p.layers[layer].packed + packed_strip(bank.rank, p.layers[layer].strips, expert, slice, strip);
#pragma unroll
      for (int j = 0; j < 8; j += 2)
        to[j * 16] = {round_pair(b[0][j], b[1][j]), round_pair(b[2][j], b[3][j]), round_pair(b[0][j + 1], b[1][j + 1]),
                      round_pair(b[2][j + 1], b[3][j + 1])};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sgmm_prepare(const BY_CONST_REFERENCE Args p) {
  let_next_kernel_start();
  if (blockIdx.x < p.adding_blocks) add_up(p);
  else pack(p, blockIdx.x - p.adding_blocks);
}
