// sgmm_expand: adds weight * scale * B (A x) to the base layers' outputs in a large step, with the gate or the
// residual.
//
// A block takes 64 outputs and a stretch of tokens, 16 at a time for each warp. It stages 16 ranks of B for eight of
// the stretch's experts at a time, one for each warp. Where that is all of them, they stay for the whole stretch.
#include "bank.cuh"

struct Layer {
  const Element* base;       // [tokens, size], in rows of `pitch`
  const Element* bias;       // [size], or null: the part of `base` that `gains` don't act on
  const float* gains;        // [experts, B's features], or null: an expert's addition to the factor on W x
  const float* biases;       // the same shape, or null
  int size, pitch, b_first;  // its columns of B start at `b_first`
  float scale;
};

struct Args {
  Bank b[4];
  Layer layers[4];
  const Element* hidden;    // [layers, SPLITS, tokens * width, rank], from `sgmm_shrink`
  const int* ids;           // [tokens, width]
  const float* weights;     // [tokens, width]
  const int* listed;        // [stretches, listed_count]: the experts that a stretch uses, then -1
  const Element* residual;  // [tokens, outputs], or null
  Element* y;               // [tokens, outputs]
  int tokens, outputs, width, rank, listed_count, stretch;
  float factor;
};

constexpr int WARPS = THREADS / 32, PLACES = 2;  // of a token's route, that are in registers at a time

// One expert's B as the tensor cores take it. Product j has the columns 8n + j, so that lane (g, t) ends up with the 16
// adjacent columns from 16t, of the tokens g and g + 8.
struct Staged {
  uint4 products[4][32];  // for each lane, two products of two words
};

struct Outputs {
  float sums[8][4];
  DEVICE float& at(int half, int column) { return sums[column % 8][half * 2 + column / 8]; }
};

// A lane's part of a matrix.
struct Part {
  Octet octets[2][2];
  DEVICE float at(int half, int column) const { return octets[half][column / 8][column % 8]; }
};
DEVICE int token_of(int first, int half) { return first + half * 8 + threadIdx.x % 32 / 4; }
DEVICE int column_of(int octet) { return threadIdx.x % 4 * 16 + octet * 8; }

// `from` has `pitch` columns in all, and `left` from there on.
DEVICE Part load_part(const Args& p, const Element* from, int pitch, int first, int left) {
  Part part;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int token = token_of(first, i / 2), column = column_of(i % 2);
    part.octets[i / 2][i % 2] =
        load<8, ALIGNED, FRESH>(from + i64(token) * pitch + column, token < p.tokens ? left - column : 0);
  }
  return part;
}

// Eight listed experts of one layer. Lane i knows the i-th, counting around.
struct Round {
  int expert, rank;
  DEVICE Round(const Args& p, int layer, int start) {
    int entry = start + threadIdx.x % WARPS;
    expert = entry < p.listed_count ? p.listed[blockIdx.y * p.listed_count + entry] : -1;
    rank = p.b[layer].rank_of(expert);
  }
  DEVICE int expert_at(int i) const { return __shfl_sync(ALL_LANES, expert, i); }
  DEVICE int rank_at(int i) const { return __shfl_sync(ALL_LANES, rank, i); }
};

DEVICE void stage(const Bank& bank, Staged* staged, const Round& round, int column, int first_rank) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, expert = round.expert_at(warp), rank = round.rank_at(warp);
  BankOctet b[4];
#pragma unroll
  for (int i = 0, r = first_rank + lane % 4 * 4; i < 4; i++, r++)
    b[i] = load_bank(bank, expert, r, column + lane / 4 * 8, r < rank);
#pragma unroll
  for (int j = 0; j < 8; j += 2)
    staged[warp].products[j / 2][lane] = {round_pair(b[0][j], b[1][j]), round_pair(b[2][j], b[3][j]),
                                          round_pair(b[0][j + 1], b[1][j + 1]), round_pair(b[2][j + 1], b[3][j + 1])};
}

// For two tokens and PLACES of their experts: four ranks of weight * scale * A x.
struct Hidden {
  int ids[2][PLACES];
  uint2 values[2][PLACES];
};

DEVICE Hidden load_hidden(const Args& p, int layer, int first, int first_place, int first_rank) {
  Hidden hidden;
  Pack<Element, 4> parts[2 * PLACES][SPLITS];
  float weights[2 * PLACES];
#pragma unroll
  for (int i = 0; i < 2 * PLACES; i++) {
    int token = token_of(first, i / PLACES), place = first_place + i % PLACES, pair = token * p.width + place;
    bool exists = token < p.tokens && place < p.width;
    hidden.ids[i / PLACES][i % PLACES] = exists ? p.ids[pair] : -1;
    weights[i] = exists ? p.weights[pair] * p.layers[layer].scale : 0.f;
#pragma unroll
    for (int split = 0; split < SPLITS; split++) {
      i64 row = i64(layer * SPLITS + split) * p.tokens * p.width + pair;
      parts[i][split] = load<4, true, FRESH>(p.hidden + row * p.rank + first_rank + threadIdx.x % 4 * 4, exists);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * PLACES; i++) {
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < 4; k++) {
#pragma unroll
      for (int split = 0; split < SPLITS; split++) sums[k] += parts[i][split][k];
      sums[k] = (GELU ? gelu(sums[k]) : sums[k]) * weights[i];
    }
    hidden.values[i / PLACES][i % PLACES] = {round_pair(sums[0], sums[1]), round_pair(sums[2], sums[3])};
  }
  return hidden;
}

DEVICE void multiply(Outputs& out, const Staged* staged, const Round& round, const Hidden& hidden, int first_rank) {
#pragma unroll
  for (int entry = 0; entry < WARPS; entry++) {
    int expert = round.expert_at(entry), rank = round.rank_at(entry);
    uint2 own[2] = {};
    bool used = false;
#pragma unroll
    for (int i = 0; i < 2 * PLACES; i++)
      if (hidden.ids[i / PLACES][i % PLACES] == expert)
        own[i / PLACES] = hidden.values[i / PLACES][i % PLACES], used = true;
    if (!__ballot_sync(ALL_LANES, used && first_rank < rank)) continue;
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      uint4 b = staged[entry].products[j / 2][threadIdx.x % 32];
      mma(out.sums[j], own[0].x, own[1].x, own[0].y, own[1].y, b.x, b.y);
      mma(out.sums[j + 1], own[0].x, own[1].x, own[0].y, own[1].y, b.z, b.w);
    }
  }
}

// One layer of the block.
struct Span {
  int layer, column;
  Staged* staged;
  Round round;    // the first
  bool resident;  // whether that one's first 16 ranks are all that there is

  DEVICE Span(const Args& p, int layer, int column, Staged* staged)
      : layer(layer), column(column), staged(staged), round(p, layer, 0) {
    resident = Round(p, layer, WARPS).expert_at(0) < 0 && max_lanes(round.rank) <= 16;
    stage(p.b[layer], staged, round, p.layers[layer].b_first + column, 0);
  }

  DEVICE void add(const Args& p, Outputs& out, const Round& round, int first, int first_rank) const {
#pragma unroll 1
    for (int place = 0; place < p.width; place += PLACES)
      multiply(out, staged, round, load_hidden(p, layer, first, place, first_rank), first_rank);
  }

  DEVICE void add_vectors(const Args& p, Outputs& out, const Part& base, int first) const {
    const Layer& own = p.layers[layer];
#pragma unroll 1
    for (int place = 0; place < p.width; place++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int token = token_of(first, i / 2), from = column + column_of(i % 2), pair = token * p.width + place;
        int expert = token < p.tokens ? p.ids[pair] : -1, left = expert < 0 ? 0 : own.size - from;
        i64 at = i64(expert) * p.b[layer].features + own.b_first + from;
        auto gains = load<8, ALIGNED>(own.gains + at, own.gains ? left : 0);
        auto biases = load<8, ALIGNED>(own.biases + at, own.biases ? left : 0);
        Octet bias = load<8, ALIGNED>(own.bias + from, own.bias ? left : 0);
        float weight = expert < 0 ? 0.f : p.weights[pair];
#pragma unroll
        for (int j = 0, at = i % 2 * 8; j < 8; j++, at++)
          out.at(i / 2, at) += weight * (gains[j] * (base.at(i / 2, at) - bias[j]) + biases[j]);
      }
  }

  // For the 16 tokens from `first`. `fresh` says that the constructor's B is still staged.
  DEVICE Outputs outputs(const Args& p, int first, bool fresh) const {
    const Layer& own = p.layers[layer];
    Part base = load_part(p, own.base + column, own.pitch, first, own.size - column);
    Outputs out = {};
    if (resident) add(p, out, round, first, 0);
#pragma unroll 1
    for (int start = 0; !resident; start += WARPS) {
      Round next = start ? Round(p, layer, start) : round;
      if (next.expert_at(0) < 0) break;
#pragma unroll 1
      for (int first_rank = 0, widest = max_lanes(next.rank); first_rank < widest; first_rank += 16) {
        if (!fresh || start || first_rank) {
          __syncthreads();
          stage(p.b[layer], staged, next, own.b_first + column, first_rank);
          __syncthreads();
        }
        add(p, out, next, first, first_rank);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) out.at(i / 16, i % 16) += base.at(i / 16, i % 16);
    if constexpr (VECTORS_TOO) add_vectors(p, out, base, first);
    return out;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) sgmm_expand(const BY_CONST_REFERENCE Args p) {
  __shared__ Staged staged[1 + !!GLU][WARPS];
  int layer = 0, column = blockIdx.x * 64, first_output = 0;
  while (!GLU && column >= p.layers[layer].size)
    column -= ceil_div(p.layers[layer].size, 64) * 64, first_output += p.layers[layer++].size;
  int left = p.layers[layer].size - column, begin = blockIdx.y * p.stretch, end = least(begin + p.stretch, p.tokens);
  Span span(p, layer, column, staged[0]), up = GLU ? Span(p, 1, column, staged[!!GLU]) : span;
  __syncthreads();
  await_earlier_kernels();

#pragma unroll 1
  for (int start = begin; start < end; start += 16 * WARPS) {
    int first = start + threadIdx.x / 32 * 16;
    Part other = {};
    if (!GLU && p.residual) other = load_part(p, p.residual + first_output + column, p.outputs, first, left);
    Outputs out = span.outputs(p, first, start == begin);
    if constexpr (GLU) {
#pragma unroll
      for (int i = 0; i < 16; i++)
        other.octets[i / 8][i / 4 % 2].words[i % 4] =
            round_pair(gate<GLU>(out.at(i / 8, i % 8 * 2)), gate<GLU>(out.at(i / 8, i % 8 * 2 + 1)));
      out = up.outputs(p, first, start == begin);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      auto value = [&](int j) {
        int at = i % 2 * 8 + j;
        return GLU ? out.at(i / 2, at) * other.at(i / 2, at) : out.at(i / 2, at) * p.factor + other.at(i / 2, at);
      };
      Octet octet;
#pragma unroll
      for (int k = 0; k < 4; k++) octet.words[k] = round_pair(value(2 * k), value(2 * k + 1));
      int token = token_of(first, i / 2);
      store<ALIGNED>(p.y + i64(token) * p.outputs + first_output + column + column_of(i % 2), octet,
                     token < p.tokens ? left - column_of(i % 2) : 0);
    }
  }
}
