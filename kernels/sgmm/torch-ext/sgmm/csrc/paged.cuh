// What the attention kernels share: the paged cache, and the norm and rotation of a head. attend.py defines the macros.
#pragma once
#include "common.cuh"

struct Args {
  Element* qkv;   // [tokens, QKV]
  Element* keys;  // [KEY_HEADS, capacity, DIM], in pages of PAGE tokens
  Element* values;
  Element* const* home;       // [1], or null: where the keys, and after them the values, lie by now
  const int* pages;           // the pages of all sequences, each in order
  const int* first_pages;     // [tokens]: where those of the token's sequence start in `pages`
  const int* indices;         // [tokens]: how many tokens come before it in its sequence
  const i64* positions;       // [tokens]
  const int* tiles;           // their number, then each tile's first token and its length
  const int* rows;            // null for all tokens; else the number of those that `attend` takes, and then each
  const u64* hidden;          // [tokens], in a step of trees: bit k hides the key k + 1 places before the token
  const float* frequency;     // [ROTARY / 2], or two such rows
  const bool* second_row;     // [tokens], or null: which tokens take the second
  const Element* query_gain;  // [DIM], if HEAD_NORM
  const Element* key_gain;
  Element* out;     // [tokens, QUERY_HEADS * DIM]
  float* partials;  // [rows, QUERY_HEADS, SPLITS, DIM + 2]
  int* counters;    // [tokens, gridDim.x], zero before and after
  int capacity, window;
  float scale, cap, rotary_scale, eps, gain_offset, boost, boost_period;
};

// A token comes as its query heads, each followed by its gates if GATED, and then CACHED_PARTS sets of key heads. With
// 2 those are keys and values, with 1 both are made of the same, and with 0 another layer has cached them already.
constexpr int WARPS = THREADS / 32, QUERY_PITCH = GATED ? 2 * DIM : DIM;
constexpr int QKV = QUERY_HEADS * QUERY_PITCH + CACHED_PARTS * KEY_HEADS * DIM;
DEVICE int key_column(int key_head) { return QUERY_HEADS * QUERY_PITCH + key_head * DIM; }
DEVICE int value_column(int key_head) { return key_column(key_head) + (CACHED_PARTS - 1) * KEY_HEADS * DIM; }
static_assert(PAGE % 16 == 0, "an aligned group of 16 keys must lie in one page");

DEVICE Args at_home(Args p) {
  if (p.home) p.keys = *p.home, p.values = p.keys + i64(KEY_HEADS) * p.capacity * DIM;
  return p;
}

// Where a sequence's token lies in the keys and in the values, given its page.
DEVICE i64 offset_of(const Args& p, int key_head, int page, int index) {
  return (i64(key_head) * p.capacity + page * PAGE + u32(index) % PAGE) * DIM;
}

DEVICE float score_of(const Args& p, float product) {
  return CAPPED ? p.cap * tanhf(product * (p.scale / p.cap)) : product * p.scale;
}

// `query` points to a dimension of a query head.
DEVICE float gated(float value, const Element* query) {
  return GATED ? value * sigmoid(to_float(read_fresh(query + DIM))) : value;
}

// `attend` and `store_tokens` must give the same bits, so the compiler has no choice of what to fuse.
// A warp holds a head as DIM / 2 pairs. The first ROTARY dimensions turn; the others are paired to stay as they are.
constexpr int TURNS = ceil_div(DIM / 2, 32);
DEVICE int pair_of(int turn) { return threadIdx.x % 32 + turn * 32; }
DEVICE int low_of(int pair) { return pair < ROTARY / 2 ? pair : pair + ROTARY / 2; }
DEVICE int high_of(int pair) { return pair + (pair < ROTARY / 2 ? ROTARY : DIM) / 2; }

struct Angles {
  float cosine[TURNS], sine[TURNS];
  float boost;  // the factor on the queries, which grows with the position
};

DEVICE Angles angles_of(const Args& p, int token) {
  constexpr double TWO_PI = 6.283185307179586;
  Angles angles;
  angles.boost = BOOSTED ? 1.f + p.boost * logf(1.f + floorf(p.positions[token] / p.boost_period)) : 1.f;
  const float* frequency = p.frequency + (p.second_row && p.second_row[token] ? ROTARY / 2 : 0);
#pragma unroll
  for (int i = 0; i < TURNS; i++) {
    angles.cosine[i] = 1.f, angles.sine[i] = 0.f;
    if (pair_of(i) < ROTARY / 2) {
      double angle = float(p.positions[token]) * frequency[pair_of(i)];  // rounded as PyTorch does
      float small_angle = angle - rint(angle * (1 / TWO_PI)) * TWO_PI;
      angles.sine[i] = __sinf(small_angle) * p.rotary_scale, angles.cosine[i] = __cosf(small_angle) * p.rotary_scale;
    }
  }
  return angles;
}

struct Head {
  float low[TURNS], high[TURNS];
};

DEVICE Head load_head(const Element* from) {
  Head head = {};
#pragma unroll
  for (int i = 0; i < TURNS; i++)
    if (int pair = pair_of(i); pair < DIM / 2)
      head.low[i] = to_float(read_fresh(from + low_of(pair))),
      head.high[i] = to_float(read_fresh(from + high_of(pair)));
  return head;
}

DEVICE float inverse_rms_of(const Args& p, const Head& head) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < TURNS; i++) squares = fmaf(head.low[i], head.low[i], fmaf(head.high[i], head.high[i], squares));
  return rsqrtf(sum_lanes(squares) / DIM + p.eps);
}

DEVICE void store_rotated(const Args& p, const Head& head, const Element* gain, const Angles& angles, float factor,
                          Element* to) {
  if constexpr (HEAD_NORM) factor *= inverse_rms_of(p, head);
#pragma unroll
  for (int i = 0; i < TURNS; i++)
    if (int pair = pair_of(i); pair < DIM / 2) {
      float low = head.low[i] * factor, high = head.high[i] * factor;
      if constexpr (HEAD_NORM)
        low *= p.gain_offset + to_float(gain[low_of(pair)]), high *= p.gain_offset + to_float(gain[high_of(pair)]);
      to[low_of(pair)] = to_element(fmaf(low, angles.cosine[i], -high * angles.sine[i]));
      to[high_of(pair)] = to_element(fmaf(high, angles.cosine[i], low * angles.sine[i]));
    }
}

DEVICE void store_scaled(const Head& head, float factor, Element* to) {
#pragma unroll
  for (int i = 0; i < TURNS; i++)
    if (int pair = pair_of(i); pair < DIM / 2)
      to[low_of(pair)] = to_element(head.low[i] * factor), to[high_of(pair)] = to_element(head.high[i] * factor);
}

DEVICE void store_value(const Args& p, const Head& head, Element* to) {
  store_scaled(head, VALUE_NORM ? inverse_rms_of(p, head) : 1.f, to);
}
