// rms_norm: y = scalar * (residual + factor * rms_norm(x) * (offset + gain)). A block keeps a row in registers.
#include "common.cuh"

struct Args {
  const INPUT* x;           // [rows, pitch], of which the first FEATURES count
  const GAIN* gain;         // [FEATURES]
  const Element* residual;  // [rows, FEATURES], or null
  const Element* scalar;    // [1], or null
  Element* y;               // [rows, y_pitch]
  int pitch, y_pitch;
  float eps, offset, factor;
};

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const BY_CONST_REFERENCE Args p) {
  constexpr int PASSES = ceil_div(FEATURES, THREADS * 8);
  __shared__ float shares[THREADS / 32];
  let_next_kernel_start();
  Pack<INPUT, 8> x[PASSES];
  Pack<GAIN, 8> gain[PASSES];
  Octet residual[PASSES];
  auto column_of = [](int pass) -> int { return (pass * THREADS + threadIdx.x) * 8; };
#pragma unroll
  for (int i = 0; i < PASSES; i++) gain[i] = load<8, ALIGNED>(p.gain + column_of(i), FEATURES - column_of(i));
  float scalar = p.scalar ? to_float(*p.scalar) : 1.f;
  await_earlier_kernels();
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    int column = column_of(i), left = FEATURES - column;
    x[i] = load<8, ALIGNED, FRESH>(p.x + i64(blockIdx.x) * p.pitch + column, left);
    residual[i] = load<8, ALIGNED, FRESH>(p.residual + i64(blockIdx.x) * FEATURES + column, p.residual ? left : 0);
  }
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 8 * PASSES; i++) squares += x[i / 8][i % 8] * x[i / 8][i % 8];
  squares = sum_lanes(squares);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = sum_lanes(threadIdx.x % 32 < THREADS / 32 ? shares[threadIdx.x % 32] : 0.f);
  float scale = rsqrtf(squares / FEATURES + p.eps) * p.factor;
#pragma unroll
  for (int i = 0; i < PASSES; i++) {
    auto value = [&](int j) { return scalar * (residual[i][j] + x[i][j] * scale * (p.offset + gain[i][j])); };
    store_values<ALIGNED>(p.y + i64(blockIdx.x) * p.y_pitch + column_of(i), FEATURES - column_of(i), value);
  }
}
