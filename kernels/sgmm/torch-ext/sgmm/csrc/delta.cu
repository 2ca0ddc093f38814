// gated_delta: the mixer of Gated DeltaNet, for one new token of each sequence: a short convolution, the update of a
// recurrent state, and a gated norm of what the query reads from that state.
//
// A block takes one value head of one token. Four lanes share a value's row of the state.
#include "delta.cuh"

constexpr int PASSES = ceil_div(CHANNELS, THREADS), QUADS = KEY_DIM / 16;
static_assert(THREADS == 4 * VALUE_DIM && KEY_DIM % 16 == 0);

struct Shared {
  alignas(16) float mixed[CHANNELS];
  float squares[THREADS / 32];
};

DEVICE int column_in(int head, int pass) { return column_of(head, least(pass * THREADS + threadIdx.x, CHANNELS - 1)); }

struct Inputs {
  Element channels[PASSES], gate, strength, decay;
};

DEVICE Inputs load_inputs(const Args& p, int token, int head) {
  const Element* x = p.x + i64(token) * PITCH;
  Inputs inputs;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) inputs.channels[pass] = read_fresh(x + column_in(head, pass));
  inputs.gate = read_fresh(x + GATES + head * VALUE_DIM + threadIdx.x / 4);
  inputs.strength = read_fresh(x + GATES + VALUES + head);
  inputs.decay = read_fresh(x + GATES + VALUES + VALUE_HEADS + head);
  return inputs;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_delta(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
  let_next_kernel_start();
  int token = blockIdx.x / VALUE_HEADS, head = blockIdx.x % VALUE_HEADS;
  int value = threadIdx.x / 4, column = threadIdx.x % 4 * 4;
  i64 own = i64(p.states[token]) * VALUE_HEADS + head;
  bool continues = p.indices[token] > 0;
  float* matrix = p.matrices + (own * VALUE_DIM + value) * KEY_DIM + column;
  Element* history = p.histories + own * CHANNELS * TAPS;
  float state[QUADS][4], window[PASSES][TAPS], taps[PASSES][TAPS];
#pragma unroll
  for (int i = 0; i < QUADS; i++) {
    Pack<float, 4> quad = load<4, true>(matrix + i * 16, continues);
#pragma unroll
    for (int j = 0; j < 4; j++) state[i][j] = quad[j];
  }
#pragma unroll
  for (int i = 0; i < PASSES * TAPS; i++) {
    int channel = i / TAPS * THREADS + threadIdx.x;
    window[i / TAPS][i % TAPS] = continues && channel < CHANNELS ? to_float(history[channel * TAPS + i % TAPS]) : 0.f;
    taps[i / TAPS][i % TAPS] = to_float(p.taps[column_in(head, i / TAPS) * TAPS + i % TAPS]);
  }
  float rate = expf(p.log_rate[head]), bias = p.bias[head], gain = to_float(p.gain[value]);
  await_earlier_kernels();

  Inputs inputs = load_inputs(p, token, head);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    float sum = 0.f;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      window[pass][tap] = tap + 1 < TAPS ? window[pass][(tap + 1) % TAPS] : to_float(inputs.channels[pass]);
      sum += window[pass][tap] * taps[pass][tap];
    }
    if (int channel = pass * THREADS + threadIdx.x; channel < CHANNELS) shared.mixed[channel] = gate<1>(sum);
  }
  __syncthreads();

  float key[QUADS][4], qq = 0.f, kk = 0.f, qk = 0.f, read = 0.f, recalled = 0.f;
#pragma unroll
  for (int i = 0; i < QUADS; i++) {
    Pack<float, 4> q = load<4, true>(shared.mixed + i * 16 + column, 4);
    Pack<float, 4> k = load<4, true>(shared.mixed + KEY_DIM + i * 16 + column, 4);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      key[i][j] = k[j], qq += q[j] * q[j], kk += k[j] * k[j], qk += q[j] * k[j];
      read += q[j] * state[i][j], recalled += k[j] * state[i][j];
    }
  }
  float key_scale = rsqrtf(sum_lanes<4>(kk) + 1e-6f), query_scale = rsqrtf((sum_lanes<4>(qq) + 1e-6f) * KEY_DIM);
  float decay = expf(log_decay_of(rate, to_float(inputs.decay) + bias));
  float error = shared.mixed[2 * KEY_DIM + value] - decay * key_scale * sum_lanes<4>(recalled);
  float change = sigmoid(to_float(inputs.strength)) * error * key_scale;
  float out = query_scale * (decay * sum_lanes<4>(read) + change * sum_lanes<4>(qk));
#pragma unroll
  for (int i = 0; i < 4 * QUADS; i++) state[i / 4][i % 4] = decay * state[i / 4][i % 4] + change * key[i / 4][i % 4];

  float squares = sum_lanes(out * out) / 4;
  if (threadIdx.x % 32 == 0) shared.squares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = sum_lanes(threadIdx.x % 32 < THREADS / 32 ? shared.squares[threadIdx.x % 32] : 0.f);
  out *= rsqrtf(squares / VALUE_DIM + p.eps) * gain * gate<1>(to_float(inputs.gate));
  if (column == 0) p.out[i64(token) * VALUES + head * VALUE_DIM + value] = to_element(out);

#pragma unroll
  for (int i = 0; i < QUADS; i++)
    *reinterpret_cast<uint4*>(matrix + i * 16) = {__float_as_uint(state[i][0]), __float_as_uint(state[i][1]),
                                                  __float_as_uint(state[i][2]), __float_as_uint(state[i][3])};
#pragma unroll
  for (int i = 0; i < PASSES * TAPS; i++)
    if (int channel = i / TAPS * THREADS + threadIdx.x; channel < CHANNELS)
      history[channel * TAPS + i % TAPS] = to_element(window[i / TAPS][i % TAPS]);
}
