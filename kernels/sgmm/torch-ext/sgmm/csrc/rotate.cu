// rotate_heads: the norm and the rotary embedding of a training pass's queries and keys; or with GRAD, their gradients.
//
// A head is DIM / 2 pairs. The first ROTARY dimensions turn, and the others are paired to stay as they are. LANES lanes
// take a head, each with up to eight pairs.
#include "common.cuh"

struct Heads {
  const Element* x;     // [tokens, count * DIM], in rows of `pitch`
  const GAIN* gain;     // [DIM], if HEAD_NORM
  const Element* grad;  // with GRAD: [tokens, count, DIM], with these two strides
  Element* y;           // [tokens, count * DIM]
  int count, pitch, grad_pitch, grad_head_pitch;
};

struct Args {
  Heads heads[2];
  const float* angles;  // [tokens, 2, ROTARY / 2]: cosines, and then sines
  int tokens;
  float eps, offset;
};

constexpr int TURNING = ceil_div(ROTARY / 2, 8), LANES = power_of_two_from(TURNING + ceil_div((DIM - ROTARY) / 2, 8));
static_assert(LANES <= 32, "a head must fit a warp");

extern "C" __global__ void __launch_bounds__(THREADS) rotate_heads(const BY_CONST_REFERENCE Args p) {
  int item = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, all = p.heads[0].count + p.heads[1].count;
  int token = item / all, head = item % all, lane = threadIdx.x % LANES;
  const Heads& own = p.heads[head >= p.heads[0].count];
  head -= head >= p.heads[0].count ? p.heads[0].count : 0;
  bool turns = lane < TURNING;
  int pairs = (turns ? ROTARY : DIM - ROTARY) / 2, first = (turns ? lane : lane - TURNING) * 8;
  int left = token < p.tokens ? pairs - first : 0, at[2] = {(turns ? 0 : ROTARY) + first};
  at[1] = at[0] + pairs;

  Octet x[2], grad[2];
  Pack<GAIN, 8> gain[2];
  Pack<float, 8> angles[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    x[i] = load<8, ALIGNED>(own.x + i64(token) * own.pitch + head * DIM + at[i], HEAD_NORM || !GRAD ? left : 0);
    grad[i] = load<8, ALIGNED>(own.grad + i64(token) * own.grad_pitch + i64(head) * own.grad_head_pitch + at[i],
                               GRAD ? left : 0);
    gain[i] = load<8, ALIGNED>(own.gain + at[i], HEAD_NORM ? left : 0);
    angles[i] = load<8, ALIGNED>(p.angles + (i64(token) * 2 + i) * (ROTARY / 2) + first, turns ? left : 0);
  }
  float squares = 0.f, along = 0.f, values[2][8];
#pragma unroll
  for (int i = 0; i < 16; i++) squares += x[i / 8][i % 8] * x[i / 8][i % 8];
  float scale = HEAD_NORM ? rsqrtf(sum_lanes<LANES>(squares) / DIM + p.eps) : 1.f;
#pragma unroll
  for (int j = 0; j < 8; j++) {
    float cosine = turns ? angles[0][j] : 1.f, sine = angles[1][j];
    float low = HEAD_NORM ? scale * (p.offset + gain[0][j]) : 1.f,
          high = HEAD_NORM ? scale * (p.offset + gain[1][j]) : 1.f;
    if constexpr (GRAD) {
      values[0][j] = (grad[0][j] * cosine + grad[1][j] * sine) * low;
      values[1][j] = (grad[1][j] * cosine - grad[0][j] * sine) * high;
      along += values[0][j] * x[0][j] + values[1][j] * x[1][j];
    } else {
      low *= x[0][j], high *= x[1][j];
      values[0][j] = low * cosine - high * sine, values[1][j] = high * cosine + low * sine;
    }
  }
  if constexpr (GRAD && HEAD_NORM) along = sum_lanes<LANES>(along) / DIM * scale * scale;
#pragma unroll
  for (int i = 0; i < 2; i++)
    store_values<ALIGNED>(own.y + (i64(token) * own.count + head) * DIM + at[i], left,
                          [&](int j) { return GRAD && HEAD_NORM ? values[i][j] - x[i][j] * along : values[i][j]; });
}
