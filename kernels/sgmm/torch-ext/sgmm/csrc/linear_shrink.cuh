// A x, as jobs of 8 rows of one A by SPLIT_COLUMNS columns, dealt out over the first JOB_BLOCKS blocks.
#pragma once
#include "linear_experts.cuh"

struct Job {
  int layer, place, split, first_rank;
  int ranks;  // at most 0 if there is nothing to do
  i64 row;    // of the bank, for `first_rank`
  const Stored* a;
  DEVICE int begin() const { return split * SPLIT_COLUMNS; }
  DEVICE int end() const { return least(IN, begin() + SPLIT_COLUMNS); }
};

DEVICE Job describe(const Args& p, const ExpertShared& shared, int index) {
  int groups = shared.rank() / 8, first_rank = index / SPLITS % groups * 8, place = index / shared.jobs_per_expert();
  int layer = index / (SPLITS * groups) % LAYERS;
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

// One job, for the first JOB_TOKENS tokens in `users`. The warps share out its columns; if REPEATABLE, in the same way
// for any BATCH.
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
      int slice = REPEATABLE ? u * EXPERT_WARPS + thread / 32 : thread / 32 * BATCH + u;
      int column = start + slice * 32 + t * 8, left = job.end() - column;
      a[u] = load_a(p, job, g, column, g < job.ranks ? left : 0);
      if constexpr (NORM) gain[u] = load<8, IN_ALIGNED>(p.gain + column, left);
#pragma unroll
      for (int i = 0; i < OCTETS; i++)
        x[u][i] = load<8, IN_ALIGNED, FRESH>(own_x(p) + tokens[i] * IN + column, tokens[i] >= 0 ? left : 0);
    }
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      u32 pairs[4];
      auto factor = [&](int k) { return NORM ? a[u][k] * (GAIN_OFFSET ? 1.f + gain[u][k] : gain[u][k]) : a[u][k]; };
#pragma unroll
      for (int k = 0; k < 8; k += 2) pairs[k / 2] = round_pair(factor(k), factor(k + 1));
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
  int jobs = shared.count * shared.jobs_per_expert(), owners = least(jobs, JOB_BLOCKS);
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
      if (is_owner) increment_release(own_counters(p));
      int polls = 0;
#pragma unroll 1
      while (polls < PATIENCE && load_acquire(own_counters(p)) < owners) polls++;
      shared.complete = polls < PATIENCE;
    }
    sync_expert_warps();
    if (shared.complete) return;
  }
}
