// cross_entropy: each row's loss. Its logits are then replaced by that loss's gradient. A block reads a row twice.
#include "common.cuh"

struct Args {
  Element* logits;    // [rows, size]
  const i64* labels;  // [rows]
  float* losses;      // [rows]
  int size;
  float factor, cap;  // a score is factor * logit; if CAPPED, cap * tanh(factor * logit / cap)
};

constexpr int BATCH = 4, WARPS = THREADS / 32;
constexpr float LOG2_E = 1.44269504f;

template <class Use>
DEVICE void each_octet(const Element* row, int size, Use use) {
#pragma unroll 1
  for (int start = threadIdx.x * 8; start < size; start += BATCH * THREADS * 8) {
    Octet octets[BATCH];
#pragma unroll
    for (int u = 0, at = start; u < BATCH; u++, at += THREADS * 8)
      octets[u] = load<8, ALIGNED, FRESH>(row + at, size - at);
#pragma unroll
    for (int u = 0, at = start; u < BATCH; u++, at += THREADS * 8)
      if (at < size) use(octets[u], at);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) cross_entropy(const BY_CONST_REFERENCE Args p) {
  __shared__ float shares[2][WARPS];
  Element* row = p.logits + i64(blockIdx.x) * p.size;
  int label = p.labels[blockIdx.x], lane = threadIdx.x % 32;
  auto score_of = [&](float logit) { return CAPPED ? p.cap * tanhf(logit * (p.factor / p.cap)) : logit * p.factor; };

  float right = score_of(to_float(row[label])), top = LOWEST, sum = 0.f;
  each_octet(row, p.size, [&](const Octet& octet, int at) {
    float scores[8], before = top;
#pragma unroll
    for (int j = 0; j < 8; j++)
      top = fmaxf(top, scores[j] = ALIGNED || at + j < p.size ? score_of(octet[j]) : 2 * LOWEST);
    sum *= power_of_two((before - top) * LOG2_E);
#pragma unroll
    for (int j = 0; j < 8; j++) sum += power_of_two((scores[j] - top) * LOG2_E);
  });
  auto join = [&] {
    float highest = max_lanes(top);
    sum = sum_lanes(sum * power_of_two((top - highest) * LOG2_E)), top = highest;
  };
  join();
  if (lane == 0) shares[0][threadIdx.x / 32] = top, shares[1][threadIdx.x / 32] = sum;
  __syncthreads();
  top = lane < WARPS ? shares[0][lane] : LOWEST, sum = lane < WARPS ? shares[1][lane] : 0.f;
  join();
  if (threadIdx.x == 0) p.losses[blockIdx.x] = top - right + logf(sum);

  float share = 1.f / sum;
  each_octet(row, p.size, [&](const Octet& octet, int at) {
    store_values<ALIGNED>(row + at, p.size - at, [&](int j) {
      float score = score_of(octet[j]), slope = CAPPED ? 1.f - score * score / (p.cap * p.cap) : 1.f;
      return (power_of_two((score - top) * LOG2_E) * share - (at + j == label)) * slope * p.factor;
    });
  });
}
