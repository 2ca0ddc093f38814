// delta = B (weight * scale * A x), for the block's own rows, once every job is done. With GELU, that activation comes
// between the two factors, which makes an expert a bottleneck adapter.
#pragma once
#include "linear_experts.cuh"

DEVICE float join_splits(const Pack<float, 4> (&parts)[SPLITS], int i) {
  float sum = 0.f;
#pragma unroll
  for (int split = 0; split < SPLITS; split++) sum += parts[split][i];
  return GELU ? gelu(sum) : sum;
}

#if BY_TOKEN
// Where few tokens share an expert, a product of all tokens by all terms is mostly zeros. So a thread takes one token
// and 16 bytes of outputs, and reads just that token's rows of B.
DEVICE void prepare_to_expand(const Args&, ExpertShared&, int) {}

DEVICE void expand(const Args& p, ExpertShared& shared, int thread) {
  constexpr int CHUNKS = BLOCK_ROWS / B_CHUNK, BATCH = 16;
#pragma unroll 1
  for (int item = thread; item < TOKENS * CHUNKS; item += EXPERT_THREADS) {
    int token = item / CHUNKS, row = item % CHUNKS * B_CHUNK;
    Span span = own_span(row / SPAN);
    const Layer& layer = p.layers[span.layer];
    float sums[B_CHUNK] = {};
#pragma unroll 1
    for (int pair = token * WIDTH; pair < (token + 1) * WIDTH; pair++) {
      int expert = shared.ids[pair];
      if (expert < 0) continue;
      int place = shared.place[expert], rank = shared.ranks[span.layer][place];
      const BANK* rows =
          layer.b + i64(expert) * layer.rank * layer.b_features + layer.b_first + span.first + row % SPAN;
#pragma unroll 1
      for (int first = 0; first < rank; first += BATCH) {
        Pack<BANK, B_CHUNK> b[BATCH];
        Pack<float, 4> parts[BATCH / 4][SPLITS];
#pragma unroll
        for (int u = 0; u < BATCH; u++) {
          int r = first + u;
          b[u] = load<B_CHUNK, OUT_ALIGNED>(rows + r * layer.b_features, r < rank ? span.rows() - row % SPAN : 0);
#pragma unroll
          for (int split = 0; split < (u % 4 ? 0 : SPLITS); split++)
            parts[u / 4][split] =
                load<4, true, FRESH>(partials_of(p, span.layer, split, place, token) + r, r < rank ? 4 : 0);
        }
#pragma unroll
        for (int u = 0; u < BATCH; u++) {
          float hidden = join_splits(parts[u / 4], u % 4) * shared.weights[pair] * layer.scale;
#pragma unroll
          for (int k = 0; k < B_CHUNK; k++) sums[k] = fmaf(hidden, b[u][k], sums[k]);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < B_CHUNK; k++) shared.delta[token][row + k] = sums[k];
  }
  sync_expert_warps();
}
#else
// Adds up the splits of A x into `hidden`, for TERMS terms from `first_term`.
DEVICE void gather_hidden(const Args& p, ExpertShared& shared, int layer, int first_term, int thread) {
  constexpr int BATCH = least(ceil_div(PAIRS * RANK / 4, EXPERT_THREADS), most(1, 16 / SPLITS));
  int quads = shared.rank() / 4, items = PAIRS * quads;
#pragma unroll 4
  for (int i = thread; i < sizeof shared.hidden / 16; i += EXPERT_THREADS)
    reinterpret_cast<uint4*>(shared.hidden)[i] = {};
  sync_expert_warps();
#pragma unroll 1
  for (int start = thread; start < items; start += BATCH * EXPERT_THREADS) {
    Pack<float, 4> parts[BATCH][SPLITS];
    int terms[BATCH];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int item = start + u * EXPERT_THREADS, pair = item / quads, r = item % quads * 4;
      int expert = item < items ? shared.ids[pair] : -1, place = expert >= 0 ? shared.place[expert] : 0;
      int term = place * shared.rank() + r - first_term;
      terms[u] = expert >= 0 && r < shared.ranks[layer][place] && term < TERMS ? term : -1;
#pragma unroll
      for (int split = 0; split < SPLITS; split++)
        parts[u][split] =
            load<4, true, FRESH>(partials_of(p, layer, split, place, pair / WIDTH) + r, terms[u] >= 0 ? 4 : 0);
    }
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++) {
      int u = i / 4, pair = (start + u * EXPERT_THREADS) / quads;
      float sum = join_splits(parts[u], i % 4);
      if (terms[u] >= 0)
        shared.hidden[pair / WIDTH][terms[u] + i % 4] =
            round_to_tf32(sum * shared.weights[pair] * p.layers[layer].scale);
    }
  }
}

#if BITS
// Expands a span's rows of B, for TERMS terms from `first_term`. A row's codes are too few for a 16-byte copy.
DEVICE void stage_b(const Args& p, ExpertShared& shared, const Span& span, int first_term, int thread) {
  constexpr int CHUNKS = SPAN / 8, ITEMS = TERMS * CHUNKS, BATCH = least(ceil_div(ITEMS, EXPERT_THREADS), 6);
  const Layer& layer = p.layers[span.layer];
#pragma unroll 1
  for (int start = thread; start < ITEMS; start += BATCH * EXPERT_THREADS) {
    Codes b[BATCH];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int i = start + u * EXPERT_THREADS, term = first_term + i / CHUNKS, row = i % CHUNKS * 8;
      int place = least(term / shared.rank(), IN_USE - 1), r = term - place * shared.rank();
      int count = i < ITEMS && r < shared.ranks[span.layer][place] ? span.rows() - row : 0;
      b[u] = load_codes<OUT_ALIGNED>(layer.b, p.scales[span.layer][1], i64(shared.listed[place]) * layer.rank + r,
                                     layer.b_features, layer.b_first + span.first + row, count);
    }
#pragma unroll
    for (int u = 0; u < BATCH; u++)
      if (int i = start + u * EXPERT_THREADS; i < ITEMS)
#pragma unroll
        for (int k = 0; k < 8; k++) shared.b[i / CHUNKS][i % CHUNKS * 8 + k] = b[u][k];
  }
}
#else
// Starts to copy a span's rows of B, for TERMS terms from `first_term`.
DEVICE void stage_b(const Args& p, ExpertShared& shared, const Span& span, int first_term, int thread) {
  constexpr int CHUNKS = SPAN / B_CHUNK;
  const Layer& layer = p.layers[span.layer];
#pragma unroll 4
  for (int i = thread; i < TERMS * CHUNKS; i += EXPERT_THREADS) {
    int term = first_term + i / CHUNKS, row = i % CHUNKS * B_CHUNK;
    int place = least(term / shared.rank(), IN_USE - 1), r = term - place * shared.rank();
    const BANK* b =
        layer.b + (i64(shared.listed[place]) * layer.rank + r) * layer.b_features + layer.b_first + span.first + row;
    stage_chunk<OUT_ALIGNED>(&shared.b[i / CHUNKS][row], b,
                             r < shared.ranks[span.layer][place] ? span.rows() - row : 0);
  }
  commit_copies();
}
#endif

// Each warp takes every fourth strip of eight rows, STRIPS of them at a time. Lane t has terms 2t and 2t + 1 of eight.
DEVICE void multiply_b(ExpertShared& shared, int span_index, bool add, int thread) {
  constexpr int TOKEN_TILES = ceil_div(TOKENS, 16), STRIDE = EXPERT_WARPS * 8,
                STRIPS = least(3, ceil_div(SPAN, STRIDE));
  int g = thread % 32 / 4, t = thread % 4;
#pragma unroll 1
  for (int row = thread / 32 * 8; row < SPAN; row += STRIPS * STRIDE) {
    float sums[STRIPS][TOKEN_TILES][4] = {};
    auto exchange = [&](bool reads) {
#pragma unroll
      for (int u = 0; u < STRIPS; u++)
#pragma unroll
        for (int i = 0; i < TOKEN_TILES * 4; i++)
          if (int token = i / 2 * 8 + g; token < TOKENS && row + u * STRIDE < SPAN) {
            float& entry = shared.delta[token][span_index * SPAN + row + u * STRIDE + 2 * t + i % 2];
            reads ? sums[u][i / 4][i % 4] = entry : entry = sums[u][i / 4][i % 4];
          }
    };
    if (add) exchange(true);  // so the bits don't depend on TERMS
#pragma unroll 4
    for (int term = 2 * t; term - 2 * t < TERMS; term += 8) {
      u32 b[STRIPS][2];
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; i++)
        b[i / 2][i % 2] = round_to_tf32(to_float(shared.b[term + i % 2][least(row + i / 2 * STRIDE, SPAN - 8) + g]));
#pragma unroll
      for (int m = 0; m < TOKEN_TILES; m++) {
        uint2 near = *reinterpret_cast<const uint2*>(&shared.hidden[least(m * 16 + g, TOKENS - 1)][term]);
        uint2 far = TOKENS > 8 ? *reinterpret_cast<const uint2*>(&shared.hidden[m * 16 + g + 8][term]) : near;
#pragma unroll
        for (int u = 0; u < STRIPS; u++) mma_tf32(sums[u][m], near.x, far.x, near.y, far.y, b[u][0], b[u][1]);
      }
    }
    exchange(false);
  }
}

DEVICE void prepare_to_expand(const Args& p, ExpertShared& shared, int thread) {
  stage_b(p, shared, own_span(0), 0, thread);
}

DEVICE void expand(const Args& p, ExpertShared& shared, int thread) {
#pragma unroll 1
  for (int turn = 0; turn < SPANS * most(1, ceil_div(shared.count * shared.rank(), TERMS)); turn++) {
    int span_index = turn % SPANS, first_term = turn / SPANS * TERMS;
    if (turn) stage_b(p, shared, own_span(span_index), first_term, thread);
    gather_hidden(p, shared, own_span(span_index).layer, first_term, thread);
    await_copies<0>();
    sync_expert_warps();
    multiply_b(shared, span_index, first_term > 0, thread);
    sync_expert_warps();
  }
}
#endif
