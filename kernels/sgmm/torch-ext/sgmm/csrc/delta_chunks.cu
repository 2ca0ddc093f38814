// gated_delta_chunks: `gated_delta` for steps with prompts, in the chunked form of arXiv 2412.06464.
//
// A block takes one value head of one sequence, 16 tokens at a time. A thread does one channel of the convolution. Each
// of the first warps keeps 16 values' rows of the state, as the sums of tensor cores in TF32. With k normalised, a
// decay g up to each token, and a strength b, the tokens' changes u to the state S solve
//   u[t] = b[t] (v[t] - g[t] S k[t] - sum over s < t of g[t] / g[s] (k[t] . k[s]) u[s]).
#include "delta.cuh"

constexpr int WARPS = THREADS / 32, STATE_WARPS = ceil_div(VALUE_DIM, 16), EIGHTS = KEY_DIM / 8;
constexpr int ROW = ceil_div(CHANNELS + 8, 32) * 32 + 8;  // eight rows then fill the 32 banks in pairs
static_assert(THREADS >= CHANNELS && WARPS > STATE_WARPS && WARPS >= 6);

struct Shared {
  alignas(16) float mixed[16][ROW];  // queries, keys and values
  float dots[3][16][17];             // of queries with queries, queries with keys, and keys with keys
  alignas(16) float solution[16][24], reading[16][24];
  float strength[16], log_decay[16], key_scale[16], recalling[16], querying[16], lasting[16];
  float out[16][STATE_WARPS * 16 + 4];
};

DEVICE float2 pair_at(const float* from) { return *reinterpret_cast<const float2*>(from); }

// c += a b, where `a` is laid out as sums are. So the terms t and t + 4 stand for the columns 2t and 2t + 1.
DEVICE void multiply(float (&c)[4], const float (&a)[4], float2 b) {
  mma_tf32(c, round_to_tf32(a[0]), round_to_tf32(a[2]), round_to_tf32(a[1]), round_to_tf32(a[3]), __float_as_uint(b.x),
           __float_as_uint(b.y));
}
DEVICE float rounded(float value) { return __uint_as_float(round_to_tf32(value) & ~0x1fffu); }

DEVICE void find_dots(Shared& shared, int kind, int n) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float sums[4] = {};
#pragma unroll
  for (int k = 0; k < EIGHTS; k++) {
    const float* left = &shared.mixed[g][kind / 2 * KEY_DIM + k * 8 + 2 * t];
    float2 near = pair_at(left), far = pair_at(left + 8 * ROW);
    multiply(sums, {near.x, near.y, far.x, far.y}, pair_at(&shared.mixed[n * 8 + g][!!kind * KEY_DIM + k * 8 + 2 * t]));
  }
#pragma unroll
  for (int i = 0; i < 4; i++) shared.dots[kind][g + i / 2 * 8][n * 8 + 2 * t + i % 2] = sums[i];
}

// One warp. Lane s works out column s of both matrices.
DEVICE void solve(Shared& shared) {
  int s = threadIdx.x % 16;
  float key_scale = rsqrtf(shared.dots[2][s][s] + 1e-6f), own = shared.log_decay[s];
  float query_scale = rsqrtf((shared.dots[0][s][s] + 1e-6f) * KEY_DIM);
  __syncwarp();
  if (threadIdx.x % 32 < 16) {
    shared.key_scale[s] = key_scale, shared.dots[0][0][s] = query_scale;
    shared.recalling[s] = key_scale * expf(own), shared.querying[s] = query_scale * expf(own);
    shared.lasting[s] = key_scale * expf(shared.log_decay[15] - own);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0, t = threadIdx.x % 32 / 16; i < 8; i++, t += 2) {
    float factor = s <= t ? key_scale * __expf(shared.log_decay[t] - own) : 0.f;
    shared.reading[t][s] = rounded(shared.dots[1][t][s] * shared.dots[0][0][t] * factor);
    shared.dots[2][t][s] *= shared.key_scale[t] * factor;
  }
  __syncwarp();
  float column[16];
#pragma unroll
  for (int t = 0; t < 16; t++) {
    float sum = t == s;
#pragma unroll
    for (int before = 0; before < t; before++) sum -= shared.dots[2][t][before] * column[before];
    column[t] = shared.strength[t] * sum;
    if (threadIdx.x % 32 < 16) shared.solution[t][s] = rounded(column[t]);
  }
}

// The state's warps. `sums` has what the keys and the queries read from the state.
DEVICE void update(Shared& shared, float (&state)[EIGHTS][4], float (&sums)[2][2][4]) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first_value = threadIdx.x / 32 * 16;
  float changes[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) {
    int token = i / 4 * 8 + 2 * t + i % 2, value = first_value + g + i % 4 / 2 * 8;
    float wanted = value < VALUE_DIM ? shared.mixed[token][2 * KEY_DIM + value] : 0.f;
    sums[0][i / 4][i % 4] = wanted - shared.recalling[token] * sums[0][i / 4][i % 4];
    sums[1][i / 4][i % 4] *= shared.querying[token];
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
    multiply(changes[i / 2], sums[0][i % 2], pair_at(&shared.solution[i / 2 * 8 + g][i % 2 * 8 + 2 * t]));
#pragma unroll
  for (int i = 0; i < 4; i++)
    multiply(sums[1][i / 2], changes[i % 2], pair_at(&shared.reading[i / 2 * 8 + g][i % 2 * 8 + 2 * t]));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    int token = i / 4 * 8 + 2 * t + i % 2;
    shared.out[token][first_value + g + i % 4 / 2 * 8] = sums[1][i / 4][i % 4];
    changes[i / 4][i % 4] *= shared.lasting[token];
  }
  float decay = expf(shared.log_decay[15]);
#pragma unroll
  for (int n = 0; n < EIGHTS; n++) {
#pragma unroll
    for (int i = 0; i < 4; i++) state[n][i] *= decay;
#pragma unroll
    for (int k = 0; k < 2; k++) {
      const float* keys = &shared.mixed[k * 8 + 2 * t][KEY_DIM + n * 8 + g];
      multiply(state[n], changes[k], {keys[0], keys[ROW]});
    }
  }
}

// Sixteen lanes take a token, each with eight values.
DEVICE void write_out(const Args& p, const Shared& shared, Element* out, const Octet& gates, const Octet& gain,
                      int left) {
  int token = threadIdx.x / 16, first = threadIdx.x % 16 * 8;
  float values[8], squares = 0.f;
#pragma unroll
  for (int j = 0; j < 8; j++)
    values[j] = first < VALUE_DIM ? shared.out[token][first + j] : 0.f, squares += values[j] * values[j];
  float scale = rsqrtf(sum_lanes<16>(squares) / VALUE_DIM + p.eps);
  store_values<true>(out + i64(token) * VALUES + first, token < left ? VALUE_DIM - first : 0,
                     [&](int j) { return values[j] * scale * gain[j] * gate<1>(gates[j]); });
}

DEVICE void run_head(const Args& p, Shared& shared, int first, int count, int head) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, channel = least(threadIdx.x, CHANNELS - 1);
  int column = column_of(head, channel), own_value = threadIdx.x % 16 * 8;
  i64 own = i64(p.states[first]) * VALUE_HEADS + head;
  bool continues = p.indices[first] > 0;
  Element* history = p.histories + (own * CHANNELS + channel) * TAPS;
  float* matrix = p.matrices + (own * VALUE_DIM + warp * 16 + lane / 4) * KEY_DIM + lane % 4 * 2;
  auto has_row = [&](int half) { return warp * 16 + lane / 4 + half * 8 < VALUE_DIM; };
  float state[EIGHTS][4], window[TAPS], taps[TAPS];
#pragma unroll
  for (int i = 0; i < 2 * EIGHTS; i++) {
    float2 two = continues && has_row(i % 2) ? pair_at(matrix + i % 2 * 8 * KEY_DIM + i / 2 * 8) : float2{0.f, 0.f};
    state[i / 2][i % 2 * 2] = two.x, state[i / 2][i % 2 * 2 + 1] = two.y;
  }
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
    window[tap] = continues ? to_float(history[tap]) : 0.f, taps[tap] = to_float(p.taps[column * TAPS + tap]);
  float rate = expf(p.log_rate[head]), bias = p.bias[head];
  Octet gain = load<8, false>(p.gain + own_value, VALUE_DIM - own_value);

  Element inputs[16], strength, pace;
  auto load_inputs = [&](int start) {
    const Element* x = p.x + i64(first) * PITCH;
#pragma unroll
    for (int t = 0; t < 16; t++) inputs[t] = x[i64(least(start + t, count - 1)) * PITCH + column];
    x += i64(least(start + lane % 16, count - 1)) * PITCH + GATES + VALUES + head;
    strength = x[0], pace = x[VALUE_HEADS];
  };
  load_inputs(0);
#pragma unroll 1
  for (int start = 0, left = count; left > 0; start += 16, left -= 16) {
#pragma unroll
    for (int t = 0; t < 16; t++) {
      float sum = 0.f;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        if (t < left) window[tap] = tap + 1 < TAPS ? window[(tap + 1) % TAPS] : to_float(inputs[t]);
        sum += window[tap] * taps[tap];
      }
      if (threadIdx.x < CHANNELS) shared.mixed[t][channel] = rounded(gate<1>(sum));
    }
    if (warp == WARPS - 1) {  // a token past the end changes nothing
      float log_decay = lane % 16 < left ? log_decay_of(rate, to_float(pace) + bias) : 0.f;
#pragma unroll
      for (int step = 1; step < 16; step *= 2) {
        float before = __uint_as_float(__shfl_sync(ALL_LANES, __float_as_uint(log_decay), most(lane - step, 0)));
        log_decay += lane >= step ? before : 0.f;
      }
      if (lane < 16)
        shared.log_decay[lane] = log_decay, shared.strength[lane] = lane < left ? sigmoid(to_float(strength)) : 0.f;
    }
    const Element* own_gates =
        p.x + i64(first + start + threadIdx.x / 16) * PITCH + GATES + head * VALUE_DIM + own_value;
    Octet gates = load<8, PITCH % 8 == 0>(own_gates, threadIdx.x / 16 < least(left, 16) ? VALUE_DIM - own_value : 0);
    load_inputs(start + 16);
    __syncthreads();

    if (warp >= WARPS - 6) find_dots(shared, (WARPS - 1 - warp) / 2, warp % 2);
    __syncthreads();

    float sums[2][2][4] = {};
    if (warp == WARPS - 1) solve(shared);
    if (warp < STATE_WARPS) {
#pragma unroll
      for (int i = 0; i < 4 * EIGHTS; i++)
        multiply(sums[i % 4 / 2][i % 2], state[i / 4],
                 pair_at(&shared.mixed[i % 2 * 8 + lane / 4][(i % 4 < 2) * KEY_DIM + i / 4 * 8 + lane % 4 * 2]));
    }
    __syncthreads();
    if (warp < STATE_WARPS) update(shared, state, sums);
    __syncthreads();
    if (threadIdx.x < 256)
      write_out(p, shared, p.out + i64(first + start) * VALUES + head * VALUE_DIM, gates, gain, left);
  }

#pragma unroll
  for (int i = 0; i < 2 * EIGHTS; i++)
    if (has_row(i % 2))
      *reinterpret_cast<float2*>(matrix + i % 2 * 8 * KEY_DIM + i / 2 * 8) = {state[i / 2][i % 2 * 2],
                                                                              state[i / 2][i % 2 * 2 + 1]};
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
    if (threadIdx.x < CHANNELS) history[tap] = to_element(window[tap]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_delta_chunks(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
#pragma unroll 1
  for (int item = blockIdx.x; item < p.runs[0] * VALUE_HEADS; item += gridDim.x)
    run_head(p, shared, p.runs[1 + item / VALUE_HEADS * 2], p.runs[2 + item / VALUE_HEADS * 2], item % VALUE_HEADS);
}
