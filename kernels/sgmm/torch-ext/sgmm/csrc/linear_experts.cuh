// The expert warps of `sgmm_linear`. They run beside the warps that stream the base weights:
//   shrink: A x, as jobs of 8 rows of one A by SPLIT_COLUMNS columns, dealt out over the first JOB_BLOCKS blocks
//   expand: delta = B (weight * scale * A x), for the block's own rows, once every job is done
// With GELU, that activation comes between the two, which makes an expert a bottleneck adapter.
// With the memory system saturated a load takes microseconds, so each stage issues all that it can before it waits.
// Most of this code runs once, at the pace of instruction fetches, so every other loop stays rolled.
#pragma once
#include "linear_args.cuh"

constexpr int EXPERT_WARPS = 4, EXPERT_THREADS = 32 * EXPERT_WARPS;
constexpr int PAIRS = TOKENS * WIDTH;  // of a token and one of its slots
constexpr int RANK_GROUPS = RANK / 8;
constexpr int JOBS_PER_EXPERT = LAYERS * RANK_GROUPS * SPLITS;
constexpr int JOB_TOKENS = TOKENS > 32 ? 32 : 16;  // users of one expert that are shrunk at a time
constexpr int B_CHUNK = 16 / sizeof(BANK), B_PITCH = ceil_div(SPAN, 4 * B_CHUNK) * 4 * B_CHUNK + B_CHUNK;

// The experts that some token uses, at most IN_USE, are listed in order. An expert's index there is its place,
// and a term is place * RANK + one of its ranks. TERMS terms are expanded at a time.
struct ExpertShared {
  alignas(16) BANK b[TERMS][B_PITCH];
  float delta[TOKENS][BLOCK_ROWS + 8];
  union {
    alignas(16) u32 hidden[TOKENS][TERMS + 8];
    float shrunk[EXPERT_WARPS][JOB_TOKENS][8];
  };
  u64 users[EXPERTS];  // a bit for each token
  int place[EXPERTS], listed[IN_USE], ranks[LAYERS][IN_USE], count;
  int ids[PAIRS];
  float weights[PAIRS];
  bool complete;
};

DEVICE void sync_expert_warps() { barrier<2, EXPERT_THREADS>(); }

DEVICE void list_experts(const Args& p, ExpertShared& shared, int thread) {
#pragma unroll 1
  for (int expert = thread; expert < EXPERTS; expert += EXPERT_THREADS) shared.users[expert] = 0;
  sync_expert_warps();
#pragma unroll 1
  for (int pair = thread; pair < PAIRS; pair += EXPERT_THREADS) {
    bool present = pair < p.tokens * WIDTH;
    int expert = present ? p.ids[pair] : -1;
    shared.weights[pair] = present ? p.weights[pair] : 0.f;
    shared.ids[pair] = expert = expert < EXPERTS ? expert : -1;
    if (expert >= 0) atomicOr(&shared.users[expert], 1ull << (pair / WIDTH));
  }
  sync_expert_warps();
  if (thread < 32) {
    int count = 0;
#pragma unroll 1
    for (int expert = thread; expert - thread < EXPERTS; expert += 32) {
      bool used = expert < EXPERTS && shared.users[expert];
      u32 votes = __ballot_sync(ALL_LANES, used);
      if (used) shared.listed[shared.place[expert] = count + __popc(votes & ((1u << thread) - 1))] = expert;
      count += __popc(votes);
    }
    if (thread == 0) shared.count = count;
  }
  sync_expert_warps();
#pragma unroll 1
  for (int i = thread; i < LAYERS * IN_USE; i += EXPERT_THREADS) {
    const Layer& layer = p.layers[i / IN_USE];
    int place = i % IN_USE, rank = place < shared.count ? layer.rank : 0;
    shared.ranks[i / IN_USE][place] = rank && layer.ranks ? least(layer.ranks[shared.listed[place]], rank) : rank;
  }
  sync_expert_warps();
}

DEVICE float* partials_of(const Args& p, int layer, int split, int place, int token) {
  return p.partials + i64(((layer * SPLITS + split) * IN_USE + place) * TOKENS + token) * RANK;
}

struct Job {
  int layer, place, split, first_rank;
  int ranks;  // at most 0 if there is nothing to do
  i64 row;    // of the bank, for `first_rank`
  const Stored* a;
  DEVICE int begin() const { return split * SPLIT_COLUMNS; }
  DEVICE int end() const { return least(IN, begin() + SPLIT_COLUMNS); }
};

DEVICE Job describe(const Args& p, const ExpertShared& shared, int index) {
  int first_rank = index / SPLITS % RANK_GROUPS * 8, place = index / JOBS_PER_EXPERT;
  int layer = index / (SPLITS * RANK_GROUPS) % LAYERS;
  i64 row = i64(shared.listed[place]) * p.layers[layer].rank + first_rank;
  const Stored* a = p.layers[layer].a + (BITS ? 0 : row * IN);
  return {layer, place, index % SPLITS, first_rank, least(8, shared.ranks[layer][place] - first_rank), row, a};
}

// The index of the n-th set bit, or -1.
DEVICE int nth_bit(u64 bits, int n) {
  int index = 0;
#pragma unroll
  for (int width = TOKENS / 2; width; width /= 2)
    if (int below = __popc(u32(bits >> index) & u32((1ull << width) - 1)); below <= n) n -= below, index += width;
  return n == 0 && bits >> index & 1 ? index : -1;
}

// Eight values from `column` of the job's row `g`.
DEVICE auto load_a(const Args& p, const Job& job, int g, int column, int count) {
#if BITS
  return load_codes<IN_ALIGNED>(job.a, p.scales[job.layer][0], job.row + g, IN, column, count);
#else
  return load<8, IN_ALIGNED>(job.a + g * IN + column, count);
#endif
}

// One job, for the first JOB_TOKENS tokens in `users`. The warps share out its columns.
DEVICE void shrink(const Args& p, ExpertShared& shared, const Job& job, u64 users, int thread) {
  constexpr int OCTETS = TOKENS > 8 ? JOB_TOKENS / 8 : 1, BATCH = least(JOB_UNROLL, SPLIT_COLUMNS / EXPERT_THREADS);
  int g = thread % 32 / 4, t = thread % 4, tokens[OCTETS];
#pragma unroll
  for (int i = 0; i < OCTETS; i++) tokens[i] = nth_bit(users, i * 8 + g);
  float sums[JOB_TOKENS / 16][4] = {};
#pragma unroll 1
  for (int start = job.begin(); start < job.end(); start += BATCH * EXPERT_THREADS) {
    decltype(load_a(p, job, 0, 0, 0)) a[BATCH];
    Octet x[BATCH][JOB_TOKENS / 8] = {}, gain[BATCH];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int column = start + (thread / 32 * BATCH + u) * 32 + t * 8, left = job.end() - column;
      a[u] = load_a(p, job, g, column, g < job.ranks ? left : 0);
      if constexpr (NORM) gain[u] = load<8, IN_ALIGNED>(p.gain + column, left);
#pragma unroll
      for (int i = 0; i < OCTETS; i++)
        x[u][i] = load<8, IN_ALIGNED, FRESH>(p.x + tokens[i] * IN + column, tokens[i] >= 0 ? left : 0);
    }
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      u32 pairs[4];
#pragma unroll
      for (int k = 0; k < 8; k += 2)
        pairs[k / 2] =
            NORM ? round_pair(a[u][k] * gain[u][k], a[u][k + 1] * gain[u][k + 1]) : round_pair(a[u][k], a[u][k + 1]);
#pragma unroll
      for (int i = 0; i < JOB_TOKENS / 8; i++) {
        const u32 *near = x[u][i / 2 * 2].words + i % 2 * 2, *far = x[u][i / 2 * 2 + 1].words + i % 2 * 2;
        mma(sums[i / 2], near[0], far[0], near[1], far[1], pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < JOB_TOKENS / 4; i++)
    shared.shrunk[thread / 32][i / 2 * 8 + g][2 * t + i % 2] = sums[i / 4][i % 4];
  sync_expert_warps();
#pragma unroll
  for (int user = thread / 8; user < JOB_TOKENS; user += 16) {
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < EXPERT_WARPS; warp++) sum += shared.shrunk[warp][user][thread % 8];
    if (int token = nth_bit(users, user); token >= 0)
      partials_of(p, job.layer, job.split, job.place, token)[job.first_rank + thread % 8] = sum;
  }
  sync_expert_warps();
}

// Does this block's jobs and waits for the others'. CUDA doesn't promise that those blocks run while this one does,
// so after PATIENCE polls it does every job itself. That writes the same bits, and nothing can hang.
DEVICE void complete_jobs(const Args& p, ExpertShared& shared, int thread) {
  int jobs = shared.count * JOBS_PER_EXPERT, owners = least(jobs, JOB_BLOCKS);
  bool is_owner = blockIdx.x < owners;
#pragma unroll 1
  for (bool alone = false;; alone = true) {
#pragma unroll 1
    for (int index = alone ? 0 : is_owner ? blockIdx.x : jobs; index < jobs; index += alone ? 1 : JOB_BLOCKS) {
      Job job = describe(p, shared, index);
#pragma unroll 1
      for (u64 users = job.ranks > 0 ? shared.users[shared.listed[job.place]] : 0; users;) {
        shrink(p, shared, job, users, thread);
        int next = TOKENS > JOB_TOKENS ? nth_bit(users, JOB_TOKENS) : -1;
        users = next < 0 ? 0 : users >> next << next;
      }
    }
    if (alone) return;
    if (thread == 0) {
      if (is_owner) increment_release(p.counters);
      int polls = 0;
#pragma unroll 1
      while (polls < PATIENCE && load_acquire(p.counters) < owners) polls++;
      shared.complete = polls < PATIENCE;
    }
    sync_expert_warps();
    if (shared.complete) return;
  }
}

// Adds up the splits of A x into `hidden`, for TERMS terms from `first_term`.
DEVICE void gather_hidden(const Args& p, ExpertShared& shared, int layer, int first_term, int thread) {
  constexpr int QUADS = RANK / 4, ITEMS = PAIRS * QUADS;
  constexpr int BATCH = least(ceil_div(ITEMS, EXPERT_THREADS), most(1, 16 / SPLITS));
#pragma unroll 4
  for (int i = thread; i < sizeof shared.hidden / 16; i += EXPERT_THREADS)
    reinterpret_cast<uint4*>(shared.hidden)[i] = {};
  sync_expert_warps();
#pragma unroll 1
  for (int start = thread; start < ITEMS; start += BATCH * EXPERT_THREADS) {
    Pack<float, 4> parts[BATCH][SPLITS];
    int terms[BATCH];
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int item = start + u * EXPERT_THREADS, pair = item / QUADS, r = item % QUADS * 4;
      int expert = item < ITEMS ? shared.ids[pair] : -1, place = expert >= 0 ? shared.place[expert] : 0;
      int term = place * RANK + r - first_term;
      terms[u] = expert >= 0 && r < shared.ranks[layer][place] && term < TERMS ? term : -1;
#pragma unroll
      for (int split = 0; split < SPLITS; split++)
        parts[u][split] =
            load<4, true, FRESH>(partials_of(p, layer, split, place, pair / WIDTH) + r, terms[u] >= 0 ? 4 : 0);
    }
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++) {
      int u = i / 4, pair = (start + u * EXPERT_THREADS) / QUADS;
      float sum = 0.f;
#pragma unroll
      for (int split = 0; split < SPLITS; split++) sum += parts[u][split][i % 4];
      if constexpr (GELU) sum *= 0.5f * (1.f + erff(sum * 0.70710678f));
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
      int place = least(term / RANK, IN_USE - 1), r = term - place * RANK;
      int count = i < ITEMS && r < shared.ranks[span.layer][place] ? span.rows() - row : 0;
      b[u] = load_codes<OUT_ALIGNED>(layer.b, p.scales[span.layer][1], i64(shared.listed[place]) * layer.rank + r,
                                     span.size, span.first + row, count);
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
    int term = first_term + i / CHUNKS, place = least(term / RANK, IN_USE - 1), r = term - place * RANK,
        row = i % CHUNKS * B_CHUNK;
    const BANK* b = layer.b + (i64(shared.listed[place]) * layer.rank + r) * span.size + span.first + row;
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
#pragma unroll
    for (int u = 0; u < STRIPS; u++)
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 4; i++)
        if (int token = i / 2 * 8 + g; token < TOKENS && row + u * STRIDE < SPAN) {
          float& entry = shared.delta[token][span_index * SPAN + row + u * STRIDE + 2 * t + i % 2];
          entry = (add ? entry : 0.f) + sums[u][i / 4][i % 4];
        }
  }
}

DEVICE void run_experts(const Args& p, ExpertShared& shared, int thread) {
  list_experts(p, shared, thread);
  stage_b(p, shared, own_span(0), 0, thread);
  await_earlier_kernels();
  complete_jobs(p, shared, thread);
  int passed = thread == 0 ? atomicAdd(p.counters + 1, 1) : -1;
#pragma unroll 1
  for (int turn = 0; turn < SPANS * most(1, ceil_div(shared.count * RANK, TERMS)); turn++) {
    int span_index = turn % SPANS, first_term = turn / SPANS * TERMS;
    if (turn) stage_b(p, shared, own_span(span_index), first_term, thread);
    gather_hidden(p, shared, own_span(span_index).layer, first_term, thread);
    await_copies<0>();
    sync_expert_warps();
    multiply_b(shared, span_index, first_term > 0, thread);
    sync_expert_warps();
  }
  if (passed == BLOCKS - 1) p.counters[0] = p.counters[1] = 0;  // no block will poll again
}
