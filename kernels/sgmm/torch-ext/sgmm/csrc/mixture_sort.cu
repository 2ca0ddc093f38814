// mixture_sort: for a step of many tokens, each one's norm, and its place in the lists of the experts that it chooses.
// The order of a list varies from run to run, and no result depends on it. A block takes a token.
#include "mixture.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) mixture_sort(const BY_CONST_REFERENCE Args p) {
  __shared__ Chosen chosen;
  __shared__ float shares[WARPS];
  const Element* x = p.x + i64(blockIdx.x) * HIDDEN;
  let_next_kernel_start();
  await_earlier_kernels();

  float squares = 0.f;
  for (int at = threadIdx.x * 8; at < HIDDEN; at += THREADS * 8) {
    Octet octet = load<8, true, FRESH>(x + at, 8);
    squares += dot(octet, octet);
  }
  if (squares = sum_lanes(squares); threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  choose(p, blockIdx.x, chosen);
  if (threadIdx.x < TOP_K) {
    int pair = blockIdx.x * TOP_K + threadIdx.x, expert = chosen.ids[threadIdx.x];
    p.lists[i64(expert) * p.tokens + atomicAdd(p.counts + expert, 1)] = pair;
    p.weights[pair] = chosen.weights[threadIdx.x];
  }
  float scale = rsqrtf(sum_lanes(threadIdx.x % 32 < WARPS ? shares[threadIdx.x % 32] : 0.f) / HIDDEN + p.eps);
  for (int at = threadIdx.x * 8; at < HIDDEN; at += THREADS * 8) {
    Octet octet = load<8, true, FRESH>(x + at, 8), gain = load<8, true>(p.gain + at, 8);
    store_values<true>(p.normed + i64(blockIdx.x) * HIDDEN + at, 8,
                       [&](int j) { return octet[j] * scale * (p.offset + gain[j]); });
  }
}
