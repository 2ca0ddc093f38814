// sgmm_linear: up to three linear layers that share an input, each with its routed experts, in one launch.
//
// There is about one block for each multiprocessor, so that the experts' share is needed only at the very end. Its warps
// have three roles: loaders and multipliers stream the base weights (linear_base.cuh), while expert warps work out that
// share (linear_experts.cuh). The multipliers then add both up and write the result.
// An RMS norm of the input costs no pass of its own: the gain goes into W and A, and 1 / rms into the result.
#include "linear_args.cuh"
#if BASE
#include "linear_base.cuh"
#endif
#if WIDTH
#include "linear_experts.cuh"
#endif

struct Shared {
#if BASE
  BaseShared base;
#endif
#if WIDTH
  ExpertShared experts;
#endif
  float bias[BLOCK_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py must allow for the whole of Shared");

DEVICE float layer_output(const Args& p, const Shared& shared, int token, int row) {
  float sum = 0.f, squares = 0.f;
#if WIDTH
  sum = shared.experts.delta[token][row];
#endif
#if BASE
#pragma unroll
  for (int warp = 0; warp < COLUMN_WARPS; warp++) {
    sum += shared.base.sums.products[warp][token][row];
    if constexpr (NORM) squares += shared.base.sums.squares[warp][token];
  }
#endif
  return (NORM ? sum * rsqrtf(squares / IN + p.eps) : sum) + shared.bias[row];
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) sgmm_linear(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  let_next_kernel_start();
#if BASE
  set_up_stages(shared.base);
  if (threadIdx.x >= MULTIPLIERS && threadIdx.x < MULTIPLIERS + LOADERS) return run_loaders(p, shared.base);
#endif
  constexpr int WRITERS_AND_EXPERTS = THREADS - LOADERS;
#if WIDTH
  if (threadIdx.x >= MULTIPLIERS) {
    run_experts(p, shared.experts, threadIdx.x - MULTIPLIERS - LOADERS);
    return barrier<3, WRITERS_AND_EXPERTS>();
  }
#endif

  // What will be added to the result is loaded early, to keep that wait off the end.
  constexpr int OUTPUTS = ceil_div(TOKENS * SPAN, MULTIPLIERS);
  Span span = own_span(0);
#pragma unroll 1
  for (int i = threadIdx.x; i < BLOCK_ROWS; i += MULTIPLIERS) {
    const Element* bias = p.layers[own_span(i / SPAN).layer].bias;
    shared.bias[i] = bias && i % SPAN < span.rows() ? to_float(bias[span.first + i % SPAN]) : 0.f;
  }
  await_earlier_kernels();
  Element residuals[RESIDUAL ? OUTPUTS : 1] = {};
#pragma unroll
  for (int n = 0; n < (RESIDUAL ? OUTPUTS : 0); n++) {
    int i = threadIdx.x + n * MULTIPLIERS, token = least(i / SPAN, p.tokens - 1), row = least(i % SPAN, span.rows() - 1);
    residuals[n] = read_fresh(p.residual + token * OUT + span.column + row);
  }
#if BASE
  run_multipliers(shared.base);
#endif
  barrier<3, WRITERS_AND_EXPERTS>();

  constexpr int UNROLL = RESIDUAL ? OUTPUTS : 4;
#pragma unroll UNROLL
  for (int n = 0; n < OUTPUTS; n++) {
    int token = (threadIdx.x + n * MULTIPLIERS) / SPAN, row = (threadIdx.x + n * MULTIPLIERS) % SPAN;
    bool valid = token < p.tokens && row < span.rows();
    token = least(token, TOKENS - 1);
    float value = layer_output(p, shared, token, row);
    if constexpr (GLU) value = __fdividef(value, 1.f + __expf(-value)) * layer_output(p, shared, token, SPAN + row);
    if (valid) p.y[token * OUT + span.column + row] = to_element(value + to_float(residuals[RESIDUAL ? n : 0]));
  }
}
