// sgmm_expand: adds scale * B hidden to the base layers' outputs in a large step, with the gate or the residual.
//
// A warp takes TILE consecutive tokens and 64 outputs, and goes through the experts that any of those tokens uses.
// The warps of a block have the same outputs, so they find each other's rows of B in L1.
#include "bank.cuh"

struct Args {
  Bank b[3];
  const Element* base[3];   // [tokens, that layer's features]
  const Element* hidden;    // [layers, pairs, rank], from `sgmm_shrink`
  const int* listed;        // [tiles, listed_count]: the experts that a tile uses, then -1
  const int* pair_of;       // [tiles, listed_count, TILE]: each token's pair with a listed expert, or -1
  const Element* residual;  // [tokens, outputs], or null
  Element* y;               // [tokens, outputs]
  int tokens, outputs, pairs, rank, listed_count;
  float scales[3];
};

// Lane (g, t) holds the tokens 8i + g. Product j has the columns 8n + j, so a lane's 16 columns from 16t are adjacent.
struct Outputs {
  float sums[TOKEN_TILES][8][4] = {};
  DEVICE float& at(int i, int column) { return sums[i / 2][column % 8][i % 2 * 2 + column / 8]; }
};

// Adds ranks `first` to `first + 16` of BATCH listed experts. Lane i knows the expert and rank of the i-th from
// `entry`.
DEVICE void add_experts(const Args& p, Outputs& out, int layer, int column, i64 entry, int next, int own_expert,
                        int own_rank, int first) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, ranks[BATCH], pairs[BATCH][TILE / 8];
  BankOctet b[BATCH][4];
  Pack<Element, 4> hidden[BATCH][TILE / 8];
#pragma unroll
  for (int u = 0; u < BATCH; u++) {
    int expert = __shfl_sync(ALL_LANES, own_expert, next + u);
    ranks[u] = __shfl_sync(ALL_LANES, own_rank, next + u);
#pragma unroll
    for (int i = 0; i < TILE / 8; i++)
      pairs[u][i] = first < ranks[u] ? p.pair_of[(entry + next + u) * TILE + i * 8 + g] : -1;
#pragma unroll
    for (int i = 0, r = first + 4 * t; i < 4; i++, r++)
      b[u][i] = load_bank(p.b[layer], expert, r, column + 8 * g, r < ranks[u]);
  }
#pragma unroll
  for (int u = 0; u < BATCH; u++)
#pragma unroll
    for (int i = 0; i < TILE / 8; i++)
      hidden[u][i] =
          load<4, true>(p.hidden + (i64(layer) * p.pairs + pairs[u][i]) * p.rank + first + 4 * t, pairs[u][i] >= 0);
#pragma unroll
  for (int u = 0; u < BATCH; u++) {
    if (first >= ranks[u]) continue;
#pragma unroll
    for (int j = 0; j < 8; j++) {
      u32 low = round_pair(b[u][0][j], b[u][1][j]), high = round_pair(b[u][2][j], b[u][3][j]);
#pragma unroll
      for (int m = 0; m < TOKEN_TILES; m++) {
        const u32 *near = hidden[u][2 * m].words, *far = hidden[u][2 * m + 1].words;
        mma(out.sums[m][j], near[0], far[0], near[1], far[1], low, high);
      }
    }
  }
}

// This lane's part of a matrix with `pitch` columns, of which `left` exist from `from` on.
struct Part {
  Octet octets[TILE / 8][2];
  DEVICE float at(int i, int column) const { return octets[i][column / 8][column % 8]; }
};
DEVICE int token_of(int tile, int i) { return tile * TILE + i * 8 + threadIdx.x % 32 / 4; }
DEVICE int column_of(int half) { return threadIdx.x % 4 * 16 + half * 8; }

DEVICE Part load_part(const Args& p, const Element* from, int pitch, int tile, int left) {
  Part part;
#pragma unroll
  for (int i = 0; i < TILE / 4; i++)
    part.octets[i / 2][i % 2] = load<8, ALIGNED, FRESH>(from + i64(token_of(tile, i / 2)) * pitch + column_of(i % 2),
                                                        token_of(tile, i / 2) < p.tokens ? left - column_of(i % 2) : 0);
  return part;
}

DEVICE Outputs layer_outputs(const Args& p, int layer, int tile, int column) {
  Outputs out;
  int features = p.b[layer].features;
  Part base = load_part(p, p.base[layer] + column, features, tile, features - column);
#pragma unroll 1
  for (int start = 0; start < p.listed_count; start += 32) {
    i64 entry = i64(tile) * p.listed_count + start;
    int expert = start + threadIdx.x % 32 < p.listed_count ? p.listed[entry + threadIdx.x % 32] : -1;
    int rank = p.b[layer].rank_of(expert), widest = max_lanes(rank);
    int count = __popc(__ballot_sync(ALL_LANES, expert >= 0));
#pragma unroll 1
    for (int first = 0; first < widest; first += 16)
#pragma unroll 1
      for (int next = 0; next < count; next += BATCH)
        add_experts(p, out, layer, column, entry, next, expert, rank, first);
    if (count < 32) break;
  }
#pragma unroll
  for (int i = 0; i < 2 * TILE; i++)
    out.at(i / 16, i % 16) = out.at(i / 16, i % 16) * p.scales[layer] + base.at(i / 16, i % 16);
  return out;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) sgmm_expand(const BY_CONST_REFERENCE Args p) {
  int tile = blockIdx.y * (THREADS / 32) + threadIdx.x / 32, layer = 0, column = blockIdx.x * 64, first_output = 0;
  if (tile * TILE >= p.tokens) return;
  while (!GLU && column >= p.b[layer].features)
    column -= ceil_div(p.b[layer].features, 64) * 64, first_output += p.b[layer++].features;
  int left = p.b[layer].features - column;

  Outputs out = layer_outputs(p, layer, tile, column);
  Part other = {};
  if constexpr (GLU) {
#pragma unroll
    for (int i = 0; i < TILE; i++)
      other.octets[i / 8][i / 4 % 2].words[i % 4] =
          round_pair(gate(out.at(i / 8, i % 8 * 2)), gate(out.at(i / 8, i % 8 * 2 + 1)));
    out = layer_outputs(p, 1, tile, column);
  } else if (p.residual) {
    other = load_part(p, p.residual + first_output + column, p.outputs, tile, left);
  }
#pragma unroll
  for (int i = 0; i < TILE / 4; i++) {
    int token = token_of(tile, i / 2);
    auto value = [&](int j) {
      int at = i % 2 * 8 + j;
      return GLU ? out.at(i / 2, at) * other.at(i / 2, at) : out.at(i / 2, at) + other.at(i / 2, at);
    };
    Octet octet;
#pragma unroll
    for (int k = 0; k < 4; k++) octet.words[k] = round_pair(value(2 * k), value(2 * k + 1));
    store<ALIGNED>(p.y + i64(token) * p.outputs + first_output + column + column_of(i % 2), octet,
                   token < p.tokens ? left - column_of(i % 2) : 0);
  }
}
