// What the expert warps of `sgmm_linear` share. Beside the warps that stream the base weights, they list the route's
// experts (here), compute A x (linear_shrink.cuh), and multiply it by B (linear_expand.cuh).
// With the memory system saturated a load takes microseconds, so each stage issues all that it can before it waits.
// Most of this code runs once, at the pace of instruction fetches, so every other loop stays rolled.
#pragma once
#include "linear_args.cuh"

constexpr int EXPERT_WARPS = 4, EXPERT_THREADS = 32 * EXPERT_WARPS;
constexpr int PAIRS = TOKENS * WIDTH;              // of a token and one of its experts
constexpr int JOB_TOKENS = TOKENS > 32 ? 32 : 16;  // users of one expert that are shrunk at a time
constexpr int B_CHUNK = 16 / sizeof(BANK), B_PITCH = ceil_div(SPAN, 4 * B_CHUNK) * 4 * B_CHUNK + B_CHUNK;

// The experts that some token uses, at most IN_USE, are listed in order. An expert's index there is its place,
// and a term is place * rank() + one of its ranks. TERMS terms are expanded at a time.
struct ExpertShared {
  alignas(16) BANK b[TERMS][B_PITCH];
  float delta[TOKENS][BLOCK_ROWS + 8];
  union {
    alignas(16) u32 hidden[TOKENS][TERMS + 8];
    float shrunk[EXPERT_WARPS][JOB_TOKENS][8];
  };
  u64 users[EXPERTS];  // a bit for each token
  int place[EXPERTS], listed[IN_USE], ranks[LAYERS][IN_USE], count, widest;
  int ids[PAIRS];
  float weights[PAIRS];
  bool complete;
  // A multiple of 8 that covers the listed experts' ranks. A pool's slots are often far wider than their LoRAs.
  DEVICE int rank() const { return RAGGED ? widest : RANK; }
  DEVICE int jobs_per_expert() const { return LAYERS * (rank() / 8) * SPLITS; }
};

DEVICE void sync_expert_warps() { barrier<2, EXPERT_THREADS>(); }

DEVICE void list_experts(const Args& p, ExpertShared& shared, int thread) {
#pragma unroll 1
  for (int expert = thread; expert < EXPERTS; expert += EXPERT_THREADS) shared.users[expert] = 0;
  sync_expert_warps();
#pragma unroll 1
  for (int pair = thread; pair < PAIRS; pair += EXPERT_THREADS) {
    bool present = pair < own_tokens(p) * WIDTH;
    int expert = present ? p.ids[first_token() * WIDTH + pair] : -1;
    shared.weights[pair] = present ? p.weights[first_token() * WIDTH + pair] : 0.f;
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
    if (RAGGED && thread == 0) shared.widest = 8;
  }
  sync_expert_warps();
#pragma unroll 1
  for (int i = thread; i < LAYERS * IN_USE; i += EXPERT_THREADS) {
    const Layer& layer = p.layers[i / IN_USE];
    int place = i % IN_USE, rank = place < shared.count ? layer.rank : 0;
    shared.ranks[i / IN_USE][place] = rank && layer.ranks ? least(layer.ranks[shared.listed[place]], rank) : rank;
    if constexpr (RAGGED) atomicMax(&shared.widest, ceil_div(shared.ranks[i / IN_USE][place], 8) * 8);
  }
  sync_expert_warps();
}

DEVICE float* partials_of(const Args& p, int layer, int split, int place, int token) {
  return p.partials +
         (first_token() * LAYERS * SPLITS * IN_USE + ((layer * SPLITS + split) * IN_USE + place) * TOKENS + token) *
             RANK;
}
