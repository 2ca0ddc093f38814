// The expert warps of `sgmm_linear`. They run beside the warps that stream the base weights, in fp32:
//   shrink: hidden = weight * scale * A x, split into jobs over the first JOB_BLOCKS blocks
//   expand: delta = B hidden, for the block's own rows, once every job is done
#pragma once
#include "linear_args.cuh"

constexpr int EXPERT_THREADS = 32 * EXPERT_WARPS;
constexpr int PAIRS = TOKENS * WIDTH;  // of a token and one of its slots

// A job takes JOB_RANKS rows of one A. With few tokens it serves one pair; with many, all the pairs of one expert.
constexpr int CANDIDATES = BY_EXPERT ? EXPERTS : PAIRS;
constexpr int RANK_GROUPS = ceil_div(RANK, JOB_RANKS);
constexpr int JOBS = LAYERS * CANDIDATES * RANK_GROUPS;
constexpr int PAIRS_AT_ONCE = BY_EXPERT ? JOB_PAIRS : 1;

DEVICE void sync_expert_warps() { barrier<2, EXPERT_THREADS>(); }

DEVICE int expert_of(const Args& p, int pair) {
  int expert = pair < p.tokens * WIDTH ? p.ids[pair] : -1;
  return expert < EXPERTS ? expert : -1;
}

DEVICE int true_rank(const Layer& layer, int expert) {
  if (expert < 0 || !layer.a) return 0;
  return layer.ranks ? least(layer.ranks[expert], layer.rank) : layer.rank;
}

// The candidate's expert, or -1 if no token uses it. A whole warp calls this.
DEVICE int candidate_expert(const Args& p, int candidate, int lane) {
  if constexpr (!BY_EXPERT) return expert_of(p, candidate);
  bool used = false;
  for (int pair = lane; pair < PAIRS; pair += 32) used |= expert_of(p, pair) == candidate;
  return __ballot_sync(ALL_LANES, used) ? candidate : -1;
}

struct Job {
  int layer, candidate, first_rank;
  int ranks;  // at most 0 if there is nothing to do
  const BANK* a;
};

DEVICE Job describe(const Args& p, int job, int lane) {
  int first_rank = job % RANK_GROUPS * JOB_RANKS, candidate = job / RANK_GROUPS % CANDIDATES;
  int index = job / (RANK_GROUPS * CANDIDATES), expert = candidate_expert(p, candidate, lane);
  const Layer& layer = p.layers[index];
  int ranks = least(JOB_RANKS, true_rank(layer, expert) - first_rank);
  return {index, candidate, first_rank, ranks, layer.a + (i64(expert) * layer.rank + first_rank) * IN};
}

// The banks and the route don't depend on the kernel before, so they can be on their way while it runs.
DEVICE void prefetch_banks(const Args& p, int thread) {
  int lane = thread % 32;
  for (int index = blockIdx.x; blockIdx.x < JOB_BLOCKS && index < JOBS; index += JOB_BLOCKS) {
    Job job = describe(p, index, lane);
    constexpr int STEP = 64 / sizeof(BANK);
    for (int i = thread * STEP; i < job.ranks * IN; i += EXPERT_THREADS * STEP) prefetch_to_l2(job.a + i);
  }
  constexpr int SECTOR = least(32 / sizeof(BANK), TILE_OUT), SECTORS = ROWS / SECTOR;
  for (int candidate = thread / 32; candidate < CANDIDATES; candidate += EXPERT_WARPS) {
    int expert = candidate_expert(p, candidate, lane);
    for (int i = lane; i < RANK * SECTORS; i += 32) {
      Row row = locate(i % SECTORS * SECTOR);
      const Layer& layer = p.layers[row.layer];
      if (i / SECTORS < true_rank(layer, expert) && row.index < row.size)
        prefetch_to_l2(layer.b + (i64(expert) * layer.rank + i / SECTORS) * row.size + row.index);
    }
  }
}

// One job's rows of A against the tokens of `pairs`, of which unused ones are -1.
DEVICE void shrink_pairs(const Args& p, const Job& job, const int (&pairs)[PAIRS_AT_ONCE], int thread) {
  __shared__ float partial[EXPERT_WARPS][PAIRS_AT_ONCE][JOB_RANKS];
  float sums[PAIRS_AT_ONCE][JOB_RANKS] = {};
#pragma unroll 1
  for (int start = thread * 8; start < IN; start += JOB_UNROLL * EXPERT_THREADS * 8) {
    Pack<BANK, 8> a[JOB_UNROLL][JOB_RANKS];
    Octet x[JOB_UNROLL][PAIRS_AT_ONCE], gain[JOB_UNROLL];
#pragma unroll
    for (int u = 0; u < JOB_UNROLL; u++) {
      int column = start + u * EXPERT_THREADS * 8, left = IN - column;
#pragma unroll
      for (int r = 0; r < JOB_RANKS; r++) a[u][r] = load<8, IN_ALIGNED>(job.a + r * IN + column, r < job.ranks ? left : 0);
#pragma unroll
      for (int i = 0; i < PAIRS_AT_ONCE; i++)
        x[u][i] = load<8, IN_ALIGNED, FRESH>(p.x + pairs[i] / WIDTH * IN + column, pairs[i] >= 0 ? left : 0);
      if constexpr (NORM) gain[u] = load<8, IN_ALIGNED>(p.gain + column, left);
    }
#pragma unroll
    for (int u = 0; u < JOB_UNROLL; u++)
#pragma unroll
      for (int k = 0; k < 8; k++)
#pragma unroll
        for (int r = 0; r < JOB_RANKS; r++) {
          float factor = NORM ? a[u][r][k] * gain[u][k] : a[u][r][k];
#pragma unroll
          for (int i = 0; i < PAIRS_AT_ONCE; i++) sums[i][r] += factor * x[u][i][k];
        }
  }
  int mine = -1;
#pragma unroll
  for (int i = 0; i < PAIRS_AT_ONCE; i++) {
    if (thread / JOB_RANKS == i) mine = pairs[i];
#pragma unroll
    for (int r = 0; r < JOB_RANKS; r++) {
      float sum = sum_lanes(sums[i][r]);
      if (thread % 32 == 0) partial[thread / 32][i][r] = sum;
    }
  }
  float factor = mine >= 0 ? p.weights[mine] * p.layers[job.layer].scale : 0.f;
  sync_expert_warps();
  if (int r = thread % JOB_RANKS; mine >= 0 && r < job.ranks) {
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < EXPERT_WARPS; warp++) sum += partial[warp][thread / JOB_RANKS][r];
    p.hidden[(job.layer * PAIRS + mine) * RANK + job.first_rank + r] = sum * factor;
  }
  sync_expert_warps();
}

DEVICE void shrink(const Args& p, const Job& job, int thread) {
  if (job.ranks <= 0) return;
  int pairs[PAIRS_AT_ONCE];
  if constexpr (!BY_EXPERT) {
    pairs[0] = job.candidate;
    shrink_pairs(p, job, pairs, thread);
    return;
  }
  int scanned = 0;
  u32 matches = 0;  // among the last 32 pairs scanned
  while (true) {
#pragma unroll
    for (int i = 0; i < PAIRS_AT_ONCE; i++) {
      for (; !matches && scanned < PAIRS; scanned += 32)
        matches = __ballot_sync(ALL_LANES, expert_of(p, scanned + thread % 32) == job.candidate);
      pairs[i] = matches ? scanned - 32 + __ffs(matches) - 1 : -1;
      matches &= matches - 1;
    }
    if (pairs[0] < 0) return;
    shrink_pairs(p, job, pairs, thread);
  }
}

// Does this block's jobs and waits for the others'. CUDA doesn't promise that those blocks run while this one does,
// so after PATIENCE polls it does every job itself. That writes the same bits, and nothing can hang.
DEVICE void complete_hidden(const Args& p, int thread) {
  __shared__ bool complete;
  bool has_jobs = blockIdx.x < JOB_BLOCKS;
#pragma unroll 1
  for (bool alone = false;; alone = true) {
#pragma unroll 1
    for (int job = alone ? 0 : has_jobs ? blockIdx.x : JOBS; job < JOBS; job += alone ? 1 : JOB_BLOCKS)
      shrink(p, describe(p, job, thread % 32), thread);
    if (alone) return;
    if (thread == 0) {
      if (has_jobs) increment_release(p.counters);
      int polls = 0;
      while (polls < PATIENCE && load_acquire(p.counters) < JOB_BLOCKS) polls++;
      complete = polls < PATIENCE;
    }
    sync_expert_warps();
    if (complete) return;
  }
}

// A thread takes four rows for one token. Where that leaves threads idle, they share its slots and ranks.
DEVICE void expand(const Args& p, float (*delta)[ROWS], int thread) {
  constexpr int QUADS = ROWS / 4, ITEMS = TOKENS * QUADS, PARTS = least(32, most(1, EXPERT_THREADS / ITEMS));
  constexpr int SLOT_PARTS = least(PARTS, power_of_two_from(WIDTH)), RANK_PARTS = PARTS / SLOT_PARTS;
  constexpr int BATCH = least(EXPAND_UNROLL, ceil_div(RANK, RANK_PARTS));
  int part = thread % PARTS;
#pragma unroll 1
  for (int item = thread / PARTS; item < ITEMS; item += EXPERT_THREADS / PARTS) {
    int token = item / QUADS;
    Row row = locate(item % QUADS * 4);
    const Layer& layer = p.layers[row.layer];
    float sums[4] = {};
#pragma unroll 1
    for (int slot = part / RANK_PARTS; slot < WIDTH; slot += SLOT_PARTS) {
      int pair = token * WIDTH + slot, expert = expert_of(p, pair), rank = true_rank(layer, expert);
      const BANK* b = layer.b + i64(expert) * layer.rank * row.size + row.index;
      const float* hidden = p.hidden + (row.layer * PAIRS + pair) * RANK;
#pragma unroll 1
      for (int first = part % RANK_PARTS; first < rank; first += BATCH * RANK_PARTS) {
        Pack<BANK, 4> columns[BATCH];
        float factors[BATCH];
#pragma unroll
        for (int u = 0; u < BATCH; u++) {
          int r = first + u * RANK_PARTS;
          columns[u] = load<4, OUT_ALIGNED>(b + r * row.size, r < rank ? row.size - row.index : 0);
          factors[u] = r < rank ? hidden[r] : 0.f;
        }
#pragma unroll
        for (int u = 0; u < BATCH; u++)
#pragma unroll
          for (int i = 0; i < 4; i++) sums[i] += factors[u] * columns[u][i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float sum = sum_lanes<PARTS>(sums[i]);
      if (part == 0) delta[token][item % QUADS * 4 + i] = sum;
    }
  }
}

DEVICE void run_experts(const Args& p, float (*delta)[ROWS], int thread) {
  prefetch_banks(p, thread);
  await_earlier_kernels();
  complete_hidden(p, thread);
  int passed = thread == 0 ? atomicAdd(p.counters + 1, 1) : -1;
  expand(p, delta, thread);
  if (passed == BLOCKS - 1) p.counters[0] = p.counters[1] = 0;  // no block will poll again
}
