// sgmm_expand: adds the product of `sgmm_prepare`'s two results to the base layers' outputs, with the gate or the
// residual. The bank is B in a large step, and A in a backward pass, where SUMMED layers add up to one output.
//
// The tokens come in bundles of 16, sorted so that a bundle uses few experts. A warp takes a bundle and goes through
// its experts, 64 columns at a time. A block's warps take the same columns, so they find a bank's part in L1.
#include "bank.cuh"

struct Layer {
  const Element* base;  // [tokens, size], in rows of `pitch`; unless SUMMED
  Element* y;           // in rows of `y_pitch`. It may be `base`. With GLU it may be null
  const Element* bias;  // [size], or null: the part of `base` that `gains` don't act on
  const float* gains;   // [experts, the bank's features], or null: an expert's addition to the factor on W x
  const float* biases;  // the same shape, or null
  int size, pitch, y_pitch, b_first;  // its columns of the bank start at `b_first`
};

struct Args {
  Bank banks[4];  // whose values are the packed ones
  int strips[4];
  Layer layers[4];
  const Element* hidden;    // [layers, rows, rank], from `sgmm_prepare`
  const int* ids;           // [tokens, width]
  const float* weights;     // [tokens, width]
  const int* bundles;       // [bundles, 16]: tokens, then -1; null if they are in order, and no layer has experts
  const int* listed;        // [bundles, entries]: the experts that a bundle uses, then -1
  const int* listed_rows;   // [bundles, entries, 16]: each token's row of `hidden` for that expert, or -1
  const Element* residual;  // [tokens, the layers' sizes together], or null
  Element* gated;           // [tokens, size], with GLU
  int tokens, outputs, width, rank, rows, entries, span;
  float factor;
};

// Lane (g, t) has the tokens g and g + 8 of its bundle. Of 64 columns, it has the octets t and t + 4.
struct Bundle {
  int index, tokens[2];
};
DEVICE int column_of(int octet) { return octet * 32 + threadIdx.x % 4 * 8; }

struct Part {
  Octet octets[2][2];
  DEVICE float at(int half, int column) const { return octets[half][column / 8][column % 8]; }
};
// Product j has each octet's j-th column.
struct Outputs {
  float sums[8][4];
  DEVICE float& at(int half, int column) { return sums[column % 8][half * 2 + column / 8]; }
};

// `from` has `pitch` columns in all, and `left` from there on.
DEVICE Part load_part(const Bundle& bundle, const Element* from, int pitch, int left) {
  Part part;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int token = bundle.tokens[i / 2], column = column_of(i % 2);
    part.octets[i / 2][i % 2] =
        load<8, ALIGNED, FRESH>(from + i64(token) * pitch + column, token < 0 ? 0 : left - column);
  }
  return part;
}

template <class Values>
DEVICE void store_part(const Bundle& bundle, Element* to, int pitch, int left, Values value) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int token = bundle.tokens[i / 2], column = column_of(i % 2);
    store_values<ALIGNED>(to + i64(token) * pitch + column, token < 0 ? 0 : left - column,
                          [&](int j) { return value(i / 2, i % 2 * 8 + j); });
  }
}

struct Hidden {
  Pack<Element, 4> halves[2];
};
struct Strip {
  uint4 parts[4];
};

// One of the experts that a bundle uses, or -1, and the rows of `hidden` for this lane's tokens.
struct Entry {
  int expert, rows[2];
};

DEVICE Entry entry_of(const Args& p, const Bundle& bundle, int own) {
  if (own >= p.entries) return {-1, {-1, -1}};
  const int* rows = p.listed_rows + (bundle.index * p.entries + own) * 16 + threadIdx.x % 32 / 4;
  return {p.listed[bundle.index * p.entries + own], {rows[0], rows[8]}};
}

DEVICE Hidden load_hidden(const Args& p, int layer, const Entry& entry, int first_rank, bool wanted) {
  Hidden hidden;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const Element* from = p.hidden + (i64(layer) * p.rows + entry.rows[i]) * p.rank + first_rank + threadIdx.x % 4 * 4;
    hidden.halves[i] = load<4, true, FRESH>(from, wanted && entry.rows[i] >= 0);
  }
  return hidden;
}

DEVICE Strip load_strip(const Args& p, int layer, int expert, int first_rank, int column) {
  const uint4* from = static_cast<const uint4*>(p.banks[layer].values);
  from += packed_strip(p.banks[layer].rank, p.strips[layer], expert, first_rank / 16, column / 64);
  return {{from[0], from[32], from[64], from[96]}};
}

DEVICE void multiply(Outputs& out, const Hidden& hidden, const Strip& strip) {
  const u32 *near = hidden.halves[0].words, *far = hidden.halves[1].words;
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const uint4& b = strip.parts[j / 2];
    mma(out.sums[j], near[0], far[0], near[1], far[1], j % 2 ? b.z : b.x, j % 2 ? b.w : b.y);
  }
}

// A warp loads the first 16 ranks of HELD experts together. It keeps the first round's `hidden` for all its columns.
struct Round {
  int experts[HELD];  // -1 if this layer has none there
  Hidden hidden[HELD];
  bool has_more_ranks, has_more_experts;
};

struct Entries {
  Entry entries[HELD + 1];
};

DEVICE Entries entries_from(const Args& p, const Bundle& bundle, int first) {
  Entries own;
#pragma unroll
  for (int i = 0; i <= HELD; i++) own.entries[i] = entry_of(p, bundle, first + i);
  return own;
}

DEVICE Round load_round(const Args& p, const Entries& own, int layer) {
  Round round = {};
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    int rank = p.banks[layer].rank_of(own.entries[i].expert);
    round.experts[i] = rank > 0 ? own.entries[i].expert : -1;
    round.hidden[i] = load_hidden(p, layer, own.entries[i], 0, rank > 0);
    round.has_more_ranks |= rank > 16;
  }
  round.has_more_experts = own.entries[HELD].expert >= 0;
  return round;
}

DEVICE void add_round(const Args& p, const Round& round, int layer, int column, Outputs& out) {
  Strip strips[HELD] = {};
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (round.experts[i] >= 0) strips[i] = load_strip(p, layer, round.experts[i], 0, column);
#pragma unroll
  for (int i = 0; i < HELD; i++) multiply(out, round.hidden[i], strips[i]);
}

// Ranks past the first 16 go expert by expert: in rounds they would need more registers than there are.
DEVICE void add_experts(const Args& p, const Bundle& bundle, Round round, int layer, int column, Outputs& out) {
  add_round(p, round, layer, column, out);
  bool has_more_ranks = round.has_more_ranks;
#pragma unroll 1
  for (int first = HELD; round.has_more_experts; first += HELD) {
    round = load_round(p, entries_from(p, bundle, first), layer);
    add_round(p, round, layer, column, out);
    has_more_ranks |= round.has_more_ranks;
  }
#pragma unroll 1
  for (int own = 0; has_more_ranks; own++) {
    Entry entry = entry_of(p, bundle, own);
    if (entry.expert < 0) break;
#pragma unroll 1
    for (int first = 16, rank = p.banks[layer].rank_of(entry.expert); first < rank; first += 16)
      multiply(out, load_hidden(p, layer, entry, first, true), load_strip(p, layer, entry.expert, first, column));
  }
}

DEVICE void add_vectors(const Args& p, const Bundle& bundle, int layer, int column, const Part& base, Outputs& out) {
  const Layer& own = p.layers[layer];
#pragma unroll 1
  for (int place = 0; place < p.width; place++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int token = bundle.tokens[i / 2], from = column + column_of(i % 2), pair = token * p.width + place;
      int expert = token < 0 ? -1 : p.ids[pair], left = expert < 0 ? 0 : own.size - from;
      i64 at = i64(expert) * p.banks[layer].features + own.b_first + from;
      auto gains = load<8, ALIGNED>(own.gains + at, own.gains ? left : 0);
      auto biases = load<8, ALIGNED>(own.biases + at, own.biases ? left : 0);
      Octet bias = load<8, ALIGNED>(own.bias + from, own.bias ? left : 0);
      float weight = expert < 0 ? 0.f : p.weights[pair];
#pragma unroll
      for (int j = 0, at = i % 2 * 8; j < 8; j++, at++)
        out.at(i / 2, at) += weight * (gains[j] * (base.at(i / 2, at) - bias[j]) + biases[j]);
    }
}

DEVICE Part load_base(const Args& p, const Bundle& bundle, int layer, int column) {
  const Layer& own = p.layers[layer];
  return load_part(bundle, own.base + column, own.pitch, !SUMMED ? own.size - column : 0);
}

DEVICE Outputs outputs_of(const Args& p, const Bundle& bundle, const Round* held, int layer, int column,
                          const Part& base) {
  Outputs out = {};
#pragma unroll
  for (int i = 0; i < most(1, SUMMED); i++) add_experts(p, bundle, held[i], layer + i, column, out);
#pragma unroll
  for (int i = 0; i < 32; i++) out.at(i / 16, i % 16) += base.at(i / 16, i % 16);
  if constexpr (VECTORS_TOO) add_vectors(p, bundle, layer, column, base, out);
  return out;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT / THREADS) sgmm_expand(const BY_CONST_REFERENCE Args p) {
  int layer = 0, start = blockIdx.x * p.span, first_output = 0;
  while (start >= p.layers[layer].size)
    start -= ceil_div(p.layers[layer].size, p.span) * p.span, first_output += p.layers[layer++].size;
  Bundle bundle = {int(blockIdx.y * (THREADS / 32) + threadIdx.x / 32)};
  if (bundle.index * 16 >= p.tokens) return;
#pragma unroll
  for (int i = 0, at = bundle.index * 16 + threadIdx.x % 32 / 4; i < 2; i++, at += 8)
    bundle.tokens[i] = p.bundles ? p.bundles[at] : at < p.tokens ? at : -1;
  Entries entries = entries_from(p, bundle, 0);
  await_earlier_kernels();
  let_next_kernel_start();

  const Layer& own = p.layers[layer];
  Round held[GLU ? 2 : most(1, SUMMED)];
#pragma unroll
  for (int i = 0; i < sizeof held / sizeof *held; i++) held[i] = load_round(p, entries, layer + i);
#pragma unroll 1
  for (int column = start; column < least(start + p.span, own.size); column += 64) {
    int left = own.size - column;
    Part base = load_base(p, bundle, layer, column);
    Part other = SUMMED ? Part{}
                 : GLU  ? load_base(p, bundle, 1, column)
                        : load_part(bundle, p.residual + first_output + column, p.outputs, p.residual ? left : 0);
    Outputs out = outputs_of(p, bundle, held, layer, column, base);
    auto output = [&](int half, int at) { return out.at(half, at); };
    if constexpr (GLU) {
      if (own.y) store_part(bundle, own.y + column, own.y_pitch, left, output);
#pragma unroll
      for (int i = 0; i < 16; i++)
        base.octets[i / 8][i / 4 % 2].words[i % 4] =
            round_pair(gate<GLU>(out.at(i / 8, i % 8 * 2)), gate<GLU>(out.at(i / 8, i % 8 * 2 + 1)));
      out = outputs_of(p, bundle, held + 1, 1, column, other);
      if (own.y) store_part(bundle, p.layers[1].y + column, p.layers[1].y_pitch, left, output);
      store_part(bundle, p.gated + column, own.size, left,
                 [&](int half, int at) { return out.at(half, at) * base.at(half, at); });
    } else {
      store_part(bundle, own.y + column, own.y_pitch, left,
                 [&](int half, int at) { return out.at(half, at) * p.factor + other.at(half, at); });
    }
  }
}
