// route: the router for one token a row. A block takes a row, and its warps share out the experts.
#include "common.cuh"

struct Args {
  const Element* x;     // [rows, IN]
  const float* weight;  // [EXPERTS, IN]
  const float* bias;    // [EXPERTS]
  const bool* routed;   // [rows]: the route of any other row is left as it is
  int* ids;             // [rows, width]
  float* weights;       // [rows, width]
  int width;
  float eps;
};

DEVICE float score(const Args& p, int expert, int lane) {
  constexpr int UNROLL = 4;
  float product = 0.f, squares = 0.f;
#pragma unroll 1
  for (int start = lane * 8; start < IN; start += UNROLL * 256) {
    Pack<float, 8> w[UNROLL];
    Octet x[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      int column = start + u * 256;
      w[u] = load<8, ALIGNED>(p.weight + i64(expert) * IN + column, IN - column);
      x[u] = load<8, ALIGNED, FRESH>(p.x + i64(blockIdx.x) * IN + column, IN - column);
    }
#pragma unroll
    for (int i = 0; i < UNROLL * 8; i++) {
      float value = x[i / 8][i % 8];
      product += value * w[i / 8][i % 8];
      squares += value * value;
    }
  }
  return sum_lanes(product) * rsqrtf(sum_lanes(squares) / IN + p.eps) + p.bias[expert];
}

extern "C" __global__ void __launch_bounds__(THREADS) route(const BY_CONST_REFERENCE Args p) {
  __shared__ float logits[EXPERTS];
  await_earlier_kernels();
  if (!p.routed[blockIdx.x]) return;
  for (int expert = threadIdx.x / 32; expert < EXPERTS; expert += THREADS / 32) {
    float logit = score(p, expert, threadIdx.x % 32);
    if (threadIdx.x % 32 == 0) logits[expert] = fmaxf(logit, LOWEST);  // NaN becomes LOWEST, so the order is total
  }
  __syncthreads();

  // Each expert finds its place by counting those ahead of it; a tie goes to the lower index.
  __shared__ int best[TOP_K];
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    int place = 0;
    for (int other = 0; other < EXPERTS; other++)
      place += logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert);
    if (SHARED_EXPERT && expert == 0) place = least(place, TOP_K - 1);
    else if (SHARED_EXPERT && logits[0] < logits[expert] && place == TOP_K - 1) continue;  // expert 0 takes that place
    if (place < TOP_K) best[place] = expert;
  }
  __syncthreads();

  for (int column = threadIdx.x; column < TOP_K; column += THREADS) {
    float top = logits[best[0]], sum = 0.f;
    for (int i = 0; i < (TOP_K == 1 ? EXPERTS : TOP_K); i++) sum += expf(logits[TOP_K == 1 ? i : best[i]] - top);
    bool unused = ABSTAINS && best[column] == EXPERTS - 1;  // the last score is then that of no expert
    p.ids[blockIdx.x * p.width + column] = unused ? -1 : best[column];
    p.weights[blockIdx.x * p.width + column] = unused ? 0.f : expf(logits[best[column]] - top) / sum;
  }
}
