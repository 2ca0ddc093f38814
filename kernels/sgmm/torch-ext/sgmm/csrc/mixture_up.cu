// mixture_up: the norm, and the gated first half of each chosen expert. A warp takes one row of the gate and of up.
#include "mixture.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 3) mixture_up(const BY_CONST_REFERENCE Args p) {
  constexpr int BATCH = least(4, ceil_div(HIDDEN, 256));
  __shared__ Chosen chosen;
  __shared__ Octet scaled[HIDDEN / 8];  // x times the gain
  __shared__ float shares[WARPS];
  int token = blockIdx.z, place = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  await_earlier_kernels();
  let_next_kernel_start();  // only now, so that `mixture_down` may read the logits before its own wait

  float squares = 0.f;
  for (int i = threadIdx.x; i < HIDDEN / 8; i += THREADS) {
    Octet x = load<8, true, FRESH>(p.x + i64(token) * HIDDEN + i * 8, 8), gain = load<8, true>(p.gain + i * 8, 8);
    squares += dot(x, x);
#pragma unroll
    for (int k = 0; k < 8; k += 2)
      scaled[i].words[k / 2] = round_pair(x[k] * (p.offset + gain[k]), x[k + 1] * (p.offset + gain[k + 1]));
  }
  squares = sum_lanes(squares);
  if (lane == 0) shares[warp] = squares;
  choose(p, token, chosen);
  float inverse_rms = rsqrtf(sum_lanes(lane < WARPS ? shares[lane] : 0.f) / HIDDEN + p.eps);

#pragma unroll 1
  for (int row = blockIdx.x * WARPS + warp; row < INNER; row += gridDim.x * WARPS) {
    const Element* weights = p.gate_up + (i64(chosen.ids[place]) * 2 * INNER + row) * HIDDEN;
    float sums[2] = {};
#pragma unroll 1
    for (int start = lane * 8; start < HIDDEN; start += BATCH * 256) {
      Octet w[BATCH][2];
#pragma unroll
      for (int i = 0; i < 2 * BATCH; i++) {
        int column = start + i / 2 * 256;
        w[i / 2][i % 2] = load<8, true>(weights + i % 2 * i64(INNER) * HIDDEN + column, HIDDEN - column);
      }
#pragma unroll
      for (int i = 0; i < 2 * BATCH; i++)
        sums[i % 2] += dot(w[i / 2][i % 2], scaled[least(start + i / 2 * 256, HIDDEN - 8) / 8]);
    }
    float value = gate<1>(sum_lanes(sums[0]) * inverse_rms) * sum_lanes(sums[1]) * inverse_rms;
    if (lane == 0) p.hidden[(i64(token) * TOP_K + place) * INNER + row] = to_element(value);
  }
}
