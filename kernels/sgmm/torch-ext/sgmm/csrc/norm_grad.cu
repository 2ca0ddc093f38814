// rms_norm_grad: the gradient of x for y = rms_norm(x) * (offset + gain), plus that which x has from elsewhere. A block
// keeps a row in registers.
#include "common.cuh"

struct Args {
  const INPUT* x;       // [rows, pitch], of which the first FEATURES count
  const GAIN* gain;     // [FEATURES]
  const Element* grad;  // [rows, FEATURES]
  const INPUT* other;   // the same shape, or null
  INPUT* x_grad;        // the same shape
  int pitch;
  float eps, offset;
};

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm_grad(const BY_CONST_REFERENCE Args p) {
  constexpr int PASSES = ceil_div(FEATURES, THREADS * 8);
  __shared__ float shares[2][THREADS / 32];
  Pack<INPUT, 8> x[PASSES], other[PASSES];
  Pack<GAIN, 8> gain[PASSES];
  Octet grad[PASSES];
  auto column_of = [](int pass) -> int { return (pass * THREADS + threadIdx.x) * 8; };
  i64 row = i64(blockIdx.x) * FEATURES;
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    int column = column_of(i), left = FEATURES - column;
    x[i] = load<8, ALIGNED>(p.x + i64(blockIdx.x) * p.pitch + column, left);
    grad[i] = load<8, ALIGNED>(p.grad + row + column, left);
    gain[i] = load<8, ALIGNED>(p.gain + column, left);
    other[i] = load<8, ALIGNED>(p.other + row + column, p.other ? left : 0);
  }
  auto inner = [&](int i, int j) { return grad[i][j] * (p.offset + gain[i][j]); };
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 8 * PASSES; i++)
    sums[0] += x[i / 8][i % 8] * x[i / 8][i % 8], sums[1] += x[i / 8][i % 8] * inner(i / 8, i % 8);
#pragma unroll
  for (int i = 0; i < 2; i++)
    if (float sum = sum_lanes(sums[i]); threadIdx.x % 32 == 0) shares[i][threadIdx.x / 32] = sum;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; i++) sums[i] = sum_lanes(threadIdx.x % 32 < THREADS / 32 ? shares[i][threadIdx.x % 32] : 0.f);
  float scale = rsqrtf(sums[0] / FEATURES + p.eps), along = sums[1] / FEATURES * scale * scale;
#pragma unroll
  for (int i = 0; i < PASSES; i++)
    store_values<ALIGNED>(p.x_grad + row + column_of(i), FEATURES - column_of(i),
                          [&](int j) { return other[i][j] + scale * (inner(i, j) - x[i][j] * along); });
}
