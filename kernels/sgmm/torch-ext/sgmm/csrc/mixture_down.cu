// mixture_down: the second half of the chosen experts, weighted and added to the residual.
//
// A block takes ROWS outputs of one token. Its threads share out the columns of all chosen experts, so no sum crosses
// blocks.
#include "mixture.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2) mixture_down(const BY_CONST_REFERENCE Args p) {
  constexpr int OCTETS = TOP_K * INNER / 8, BATCH = least(4, ceil_div(OCTETS, THREADS));
  __shared__ Chosen chosen;
  __shared__ float shares[WARPS][ROWS];
  let_next_kernel_start();
  int token = blockIdx.y, first = blockIdx.x * ROWS;
  choose(p, token, chosen);

  float sums[ROWS] = {};
#pragma unroll 1
  for (int start = 0; start < OCTETS; start += BATCH * THREADS) {
    Octet w[BATCH][ROWS];
#pragma unroll
    for (int i = 0; i < BATCH * ROWS; i++) {
      int octet = start + i / ROWS * THREADS + threadIdx.x, expert = chosen.ids[least(octet * 8 / INNER, TOP_K - 1)];
      const Element* row = p.down + (i64(expert) * HIDDEN + first + i % ROWS) * INNER;
      w[i / ROWS][i % ROWS] = load<8, true>(row + octet * 8 % INNER, octet < OCTETS);
    }
    await_earlier_kernels();
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int octet = start + u * THREADS + threadIdx.x;
      Octet hidden = load<8, true, FRESH>(p.hidden + (i64(token) * OCTETS + octet) * 8, octet < OCTETS);
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        sums[row] += chosen.weights[least(octet * 8 / INNER, TOP_K - 1)] * dot(w[u][row], hidden);
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++)
    if (float sum = sum_lanes(sums[row]); threadIdx.x % 32 == 0) shares[threadIdx.x / 32][row] = sum;
  __syncthreads();

  if (threadIdx.x >= ROWS) return;
  i64 at = i64(token) * HIDDEN + first + threadIdx.x;
  float sum = to_float(read_fresh(p.x + at));
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) sum += shares[warp][threadIdx.x];
  if constexpr (SHARED)
    sum +=
        sigmoid(to_float(read_fresh(p.logits + token * (EXPERTS + 1) + EXPERTS))) * to_float(read_fresh(p.shared + at));
  p.y[at] = to_element(sum);
}
