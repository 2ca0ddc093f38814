// sgmm_linear: up to four linear layers that share an input, each with its routed experts, in one launch.
//
// There is about one block for each multiprocessor, so that the experts' share is needed only at the very end. Its
// warps have three roles: loaders and multipliers stream the base weights (linear_base.cuh), while expert warps work
// out that share (linear_experts.cuh). The multipliers then add both up and write the result. An RMS norm of the input
// costs no pass of its own: the gain goes into W and A, and 1 / rms into the result.
//
// If REPEATABLE, a token's bits depend on no other token and on no tiling. Many tokens can then have their base
// products GIVEN, from a library that adds in the same order.
#include "linear_args.cuh"
#if BASE
#include "linear_base.cuh"
#endif
#if WIDTH
#include "linear_expand.cuh"
#include "linear_shrink.cuh"
#endif

struct Shared {
#if BASE
  BaseShared base;
#endif
#if WIDTH
  ExpertShared experts;
#endif
#if GIVEN
  alignas(16) Element given[TOKENS][BLOCK_ROWS];
#endif
  float bias[BLOCK_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py must allow for the whole of Shared");

#if WIDTH
DEVICE void run_experts(const Args& p, ExpertShared& shared, int thread) {
  list_experts(p, shared, thread);
  prepare_to_expand(p, shared, thread);
  await_earlier_kernels();
  complete_jobs(p, shared, thread);
  int passed = thread == 0 ? atomicAdd(own_counters(p) + 1, 1) : -1;
  expand(p, shared, thread);
  if (passed == BLOCKS - 1) own_counters(p)[0] = own_counters(p)[1] = 0;  // no block will poll again
}
#endif

DEVICE float layer_output(const Args& p, const Shared& shared, int token, int row) {
  float sum = 0.f, squares = 0.f, bias = shared.bias[row];
#if BASE
#pragma unroll
  for (int warp = 0; warp < COLUMN_WARPS; warp++) {
    sum += shared.base.sums.products[warp][token][row];
    if constexpr (NORM) squares += shared.base.sums.squares[warp][token];
  }
#endif
#if GIVEN
  sum = to_float(shared.given[token][row]);
#else
  if constexpr (REPEATABLE) sum = to_float(to_element(sum + bias));
#endif
  [[maybe_unused]] float product = REPEATABLE ? sum - bias : sum;
  bias = REPEATABLE ? 0.f : bias;
#if WIDTH
  sum += shared.experts.delta[token][row];
#endif
#if WIDTH && VECTORS_TOO
  Span span = own_span(row / SPAN);
  const Layer& layer = p.layers[span.layer];
  float gain = 0.f;
#pragma unroll 2
  for (int pair = token * WIDTH; pair < (token + 1) * WIDTH; pair++) {
    int expert = shared.experts.ids[pair];
    i64 at = i64(most(expert, 0)) * layer.b_features + layer.b_first + span.first + least(row % SPAN, span.rows() - 1);
    float weight = expert < 0 ? 0.f : shared.experts.weights[pair];
    gain = fmaf(weight, layer.gains ? __ldg(layer.gains + at) : 0.f, gain);
    bias = fmaf(weight, layer.biases ? __ldg(layer.biases + at) : 0.f, bias);
  }
  sum = fmaf(gain, product, sum);
#endif
  return (NORM ? sum * rsqrtf(squares / IN + p.eps) : sum) + bias;
}

// A multiplier thread writes every MULTIPLIERS-th of the block's outputs.
constexpr int OUTPUTS = ceil_div(TOKENS * SPAN, MULTIPLIERS);
struct Residuals {
  Element of[RESIDUAL ? OUTPUTS : 1];
};

DEVICE void stage_bias(const Args& p, Shared& shared) {
#pragma unroll 1
  for (int i = threadIdx.x; i < BLOCK_ROWS; i += MULTIPLIERS) {
    Span span = own_span(i / SPAN);
    const BIAS* bias = p.layers[span.layer].bias;
    shared.bias[i] = bias && i % SPAN < span.rows() ? to_float(bias[span.first + i % SPAN]) : 0.f;
  }
}

#if GIVEN
DEVICE void stage_given(const Args& p, Shared& shared) {
#pragma unroll 4
  for (int i = threadIdx.x * 8; i < TOKENS * BLOCK_ROWS; i += MULTIPLIERS * 8) {
    int token = i / BLOCK_ROWS, row = i % SPAN;
    Span span = own_span(i % BLOCK_ROWS / SPAN);
    const Element* from = p.layers[span.layer].weight + (first_token() + token) * span.size + span.first + row;
    stage_chunk<OUT_ALIGNED>(&shared.given[0][0] + i, from, token < own_tokens(p) ? span.rows() - row : 0);
  }
  commit_copies();
  await_copies<0>();
}
#endif

DEVICE Residuals load_residuals(const Args& p) {
  Span span = own_span(0);
  Residuals residuals = {};
#pragma unroll
  for (int n = 0; n < (RESIDUAL ? OUTPUTS : 0); n++) {
    int i = threadIdx.x + n * MULTIPLIERS, token = least(i / SPAN, own_tokens(p) - 1),
        row = least(i % SPAN, span.rows() - 1);
    residuals.of[n] = read_fresh(p.residual + (first_token() + token) * OUT + span.column + row);
  }
  return residuals;
}

DEVICE void write_outputs(const Args& p, const Shared& shared, const Residuals& residuals) {
  Span span = own_span(0);
  constexpr int UNROLL = RESIDUAL ? OUTPUTS : 4;
#pragma unroll UNROLL
  for (int n = 0; n < OUTPUTS; n++) {
    int i = threadIdx.x + n * MULTIPLIERS, token = least(i / SPAN, TOKENS - 1), row = i % SPAN;
    float value = layer_output(p, shared, token, row);
    if constexpr (GLU) value = gate<GLU>(value) * layer_output(p, shared, token, SPAN + row);
    if (i / SPAN < own_tokens(p) && row < span.rows())
      p.y[(first_token() + token) * OUT + span.column + row] =
          to_element(fmaf(value, p.factor, to_float(residuals.of[RESIDUAL ? n : 0])));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) sgmm_linear(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  let_next_kernel_start();
#if BASE
  set_up_stages(shared.base);
#endif
  Residuals residuals = {};
  if (threadIdx.x < MULTIPLIERS) {
#if BASE
    prepare_to_multiply(p, shared.base);
#endif
    stage_bias(p, shared);
    await_earlier_kernels();
    residuals = load_residuals(p);  // now, to keep that wait off the end
#if GIVEN
    stage_given(p, shared);
#endif
#if BASE
    run_multipliers(shared.base);
  } else if (threadIdx.x < MULTIPLIERS + LOADERS) {
    run_loaders(p, shared.base);
#endif
#if WIDTH
  } else {
    run_experts(p, shared.experts, threadIdx.x - MULTIPLIERS - LOADERS);
#endif
  }
  __syncthreads();
  if (threadIdx.x < MULTIPLIERS) write_outputs(p, shared, residuals);
}
