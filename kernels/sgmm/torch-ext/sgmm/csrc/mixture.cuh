// What the kernels of a base model's own mixture of experts share. mixture.py defines the macros.
#pragma once
#include "common.cuh"

struct Args {
  const Element* x;        // [tokens, HIDDEN], which is also the residual
  const Element* gain;     // [HIDDEN]
  const Element* logits;   // [tokens, EXPERTS + SHARED]; the last is the shared expert's
  const Element* gate_up;  // [EXPERTS, 2 * INNER, HIDDEN]
  const Element* down;     // [EXPERTS, HIDDEN, INNER]
  const Element* shared;   // [tokens, HIDDEN], if SHARED
  Element* hidden;         // [tokens, TOP_K, INNER]
  Element* y;              // [tokens, HIDDEN]
  // Only for steps of many tokens. A pair is a token with one of its experts.
  Element* normed;   // [tokens, HIDDEN]
  Element* outputs;  // [pairs, HIDDEN]
  float* weights;    // [pairs]
  int* lists;        // [EXPERTS, tokens]: each expert's pairs
  int* counts;       // [EXPERTS], zero before and after
  int tokens;
  float eps, offset;
};

constexpr int WARPS = THREADS / 32;

struct Chosen {
  int ids[TOP_K];
  float weights[TOP_K];
};

// Every block chooses for itself, which is quicker than a launch for that. A tie goes to the lower index.
// It ends with a barrier.
DEVICE void choose(const Args& p, int token, Chosen& chosen) {
  constexpr int OWN = ceil_div(EXPERTS, 32);
  if (threadIdx.x < 32) {
    float keys[OWN], logits[OWN], top = LOWEST, sum = 0.f, own_logit = LOWEST;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      int expert = i * 32 + threadIdx.x;
      logits[i] = expert < EXPERTS ? to_float(read_fresh(p.logits + token * (EXPERTS + SHARED) + expert)) : LOWEST;
      keys[i] = expert < EXPERTS ? fmaxf(logits[i], LOWEST) : 2 * LOWEST;  // NaN becomes LOWEST
    }
#pragma unroll 1
    for (int place = 0; place < TOP_K; place++) {
      float best = 2 * LOWEST, first = -EXPERTS;
#pragma unroll
      for (int i = 0; i < OWN; i++) best = fmaxf(best, keys[i]);
      best = max_lanes(best), top = fmaxf(top, best);
#pragma unroll
      for (int i = OWN - 1; i >= 0; i--) first = keys[i] == best ? -float(i * 32 + threadIdx.x) : first;
      int expert = -max_lanes(first);
#pragma unroll
      for (int i = 0; i < OWN; i++) keys[i] = i * 32 + threadIdx.x == expert ? 2 * LOWEST : keys[i];
      if (threadIdx.x == place) chosen.ids[place] = expert, own_logit = best;
    }
#pragma unroll
    for (int i = 0; i < (NORMALISED ? 1 : OWN); i++) sum += __expf((NORMALISED ? own_logit : logits[i]) - top);
    sum = sum_lanes(sum);
    if (threadIdx.x < TOP_K) chosen.weights[threadIdx.x] = __expf(own_logit - top) / sum;
  }
  __syncthreads();
}

DEVICE float dot(const Octet& a, const Octet& b) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; i++) sum += a[i] * b[i];
  return sum;
}
