// find_likeliest: each row's eight likeliest tokens, nearly. A block takes a row.
//
// Of the tokens that are equal modulo 4096, only the likeliest counts. One pass over the row is then enough.
#include "keys.cuh"

struct Args {
  const float* logits;  // [rows, pitch], of which `size` count
  int* tokens;          // [rows, 8]; -1 where there is none
  float* chances;       // [rows, 8]
  int size, pitch;
};

extern "C" __global__ void __launch_bounds__(THREADS) find_likeliest(const BY_CONST_REFERENCE Args p) {
  __shared__ u64 keys[THREADS / 32];
  __shared__ float sums[THREADS / 32];
  float logits[4] = {LOWEST, LOWEST, LOWEST, LOWEST};
  int tokens[4] = {-1, -1, -1, -1};
  each_of_row<ALIGNED>(p.logits + i64(blockIdx.x) * p.pitch, p.size, [&](float logit, int at, int own) {
    if (logit > logits[own]) logits[own] = logit, tokens[own] = at;
  });
  u64 found = 0, last = ~0ull;
#pragma unroll 1
  for (int place = 0; place < 8; place++) {
    u64 best = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (u64 key = key_of(logits[i], ~tokens[i]); key < last && key > best) best = key;
    last = highest_of_block(best, keys);
    found = threadIdx.x % 32 == place ? last : found;
  }
  float top = logit_of(highest_of_lanes(found)), sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; i++) sum += __expf(logits[i] - top);
  if (sum = sum_lanes(sum); threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = sum_lanes(threadIdx.x % 32 < THREADS / 32 ? sums[threadIdx.x % 32] : 0.f);
  if (threadIdx.x >= 8) return;
  float chance = __expf(logit_of(found) - top) / sum;
  bool exists = u32(found) && chance > 0.f;
  p.tokens[blockIdx.x * 8 + threadIdx.x] = exists ? ~u32(found) : -1;
  p.chances[blockIdx.x * 8 + threadIdx.x] = exists ? chance : 0.f;
}
