// mixture_sum: adds each token's results of `mixture_grouped` to the residual. It also empties the experts' lists.
#include "mixture.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) mixture_sum(const BY_CONST_REFERENCE Args p) {
  let_next_kernel_start();
  await_earlier_kernels();
  i64 token = blockIdx.x;
  for (int expert = threadIdx.x; token == 0 && expert < EXPERTS; expert += THREADS) p.counts[expert] = 0;
  float share = SHARED ? sigmoid(to_float(read_fresh(p.logits + token * (EXPERTS + 1) + EXPERTS))) : 0.f;
  for (int at = threadIdx.x * 8; at < HIDDEN; at += THREADS * 8) {
    Octet x = load<8, true, FRESH>(p.x + token * HIDDEN + at, 8),
          shared = load<8, true, FRESH>(p.shared + token * HIDDEN + at, SHARED);
    float sums[8] = {};
#pragma unroll 8
    for (int place = 0; place < TOP_K; place++) {
      Octet output = load<8, true, FRESH>(p.outputs + (token * TOP_K + place) * HIDDEN + at, 8);
      float weight = __ldcg(p.weights + token * TOP_K + place);
#pragma unroll
      for (int j = 0; j < 8; j++) sums[j] += weight * output[j];
    }
    store_values<true>(p.y + token * HIDDEN + at, 8, [&](int j) { return x[j] + sums[j] + share * shared[j]; });
  }
}
