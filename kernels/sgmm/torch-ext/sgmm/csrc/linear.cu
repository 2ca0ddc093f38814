// sgmm_linear: up to three linear layers that share an input, each with its routed experts, in one launch.
//
// A block owns ROWS output rows. Its base warps stream those rows of W through shared memory into the tensor cores,
// STAGE_COLUMNS columns at a time, while its expert warps (linear_experts.cuh) work out the experts' share.
// An RMS norm of the input costs no pass of its own: the gain goes into W and A, and 1 / rms into the result.
#include "linear_args.cuh"
#if WIDTH
#include "linear_experts.cuh"
#endif

constexpr int BASE_THREADS = 32 * ROW_WARPS * COLUMN_WARPS;
constexpr int ROW_TILES = ROWS / 16 / ROW_WARPS, TOKEN_TILES = ceil_div(TOKENS, 8);
constexpr int STEPS = ceil_div(IN, STAGE_COLUMNS), CHUNKS = STAGE_COLUMNS / 8;

// Two rows, 64 bytes of each, fill the 32 banks.
constexpr int PITCH = STAGE_COLUMNS + 32;
struct Stage {
  Element w[ROWS][PITCH];
  Element x[TOKENS + NORM][PITCH];  // the last row is the gain
};
struct Sums {
  float products[COLUMN_WARPS][TOKENS][ROWS + 4];
  float squares[COLUMN_WARPS][TOKENS];
};
struct Shared {
  float delta[WIDTH ? TOKENS : 1][ROWS];
  union {
    Stage stages[STAGES];
    Sums sums;
  };
};
static_assert(!BASE || sizeof(Shared) <= SHARED_BYTES, "linear.py must allow for the whole of Shared");

DEVICE void sync_base_warps() { barrier<1, BASE_THREADS>(); }

template <Age AGE>
DEVICE void stage_chunk(Element* to, const Element* row, int column) {
  if constexpr (IN_ALIGNED) {
    bool valid = IN % STAGE_COLUMNS == 0 || column < IN;
    copy_async(to, row + (valid ? column : 0), valid);
  } else {
    store<true>(to, load<8, false, AGE>(row + column, IN - column), 8);
  }
}

constexpr int WEIGHT_CHUNKS = ROWS * CHUNKS / BASE_THREADS;
static_assert(!BASE || (ROWS * CHUNKS % BASE_THREADS == 0 && STAGE_COLUMNS % (32 * COLUMN_WARPS) == 0));

DEVICE void stage_weights(const Args& p, Stage& stage, const Element* const* rows, int step) {
#pragma unroll
  for (int i = 0; i < WEIGHT_CHUNKS; i++) {
    int chunk = threadIdx.x + i * BASE_THREADS, column = chunk % CHUNKS * 8;
    stage_chunk<SETTLED>(&stage.w[chunk / CHUNKS][column], rows[i], step * STAGE_COLUMNS + column);
  }
}

DEVICE void stage_inputs(const Args& p, Stage& stage, int step) {
#pragma unroll
  for (int i = 0; i < ceil_div((TOKENS + NORM) * CHUNKS, BASE_THREADS); i++) {
    int chunk = threadIdx.x + i * BASE_THREADS, row = chunk / CHUNKS, column = chunk % CHUNKS * 8;
    const Element* from = NORM && row == TOKENS ? p.gain : p.x + least(row, p.tokens - 1) * IN;
    if (row < TOKENS + NORM) stage_chunk<FRESH>(&stage.x[row][column], from, step * STAGE_COLUMNS + column);
  }
}

struct Accumulators {
  float products[ROW_TILES][TOKEN_TILES][4];
  float squares[TOKEN_TILES];
};

// A lane reads eight adjacent columns of both operands. That permutes the sum's terms alike, so no shuffle is needed.
DEVICE void multiply(const Stage& stage, Accumulators& sums) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int slice = 0; slice < STAGE_COLUMNS / 32 / COLUMN_WARPS; slice++) {
    int column = (slice * COLUMN_WARPS + warp / ROW_WARPS) * 32 + t * 8;
    Octet w[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < ROW_TILES * 2; i++) {
      Octet& rows = w[i / 2][i % 2];
      rows = load<8, true>(&stage.w[warp % ROW_WARPS * ROW_TILES * 16 + i * 8 + g][column], 8);
      if constexpr (NORM) {
        Octet gain = load<8, true>(&stage.x[TOKENS + NORM - 1][column], 8);
#pragma unroll
        for (int k = 0; k < 4; k++) rows.words[k] = multiply_pairs(rows.words[k], gain.words[k]);
      }
    }
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++) {
      Octet x = load<8, true>(&stage.x[least(n * 8 + g, TOKENS - 1)][column], 8);
      if (NORM && n % ROW_WARPS == warp % ROW_WARPS) {
#pragma unroll
        for (int k = 0; k < 8; k++) sums.squares[n] += x[k] * x[k];
      }
#pragma unroll
      for (int k = 0; k < 4; k += 2)
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++)
          mma(sums.products[m][n], w[m][0].words[k], w[m][1].words[k], w[m][0].words[k + 1], w[m][1].words[k + 1],
              x.words[k], x.words[k + 1]);
    }
  }
}

DEVICE void publish(const Accumulators& mine, Sums& sums) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int n = 0; n < TOKEN_TILES; n++) {
#pragma unroll
    for (int i = 0; i < ROW_TILES * 4; i++) {
      int token = n * 8 + 2 * t + i % 2, row = warp % ROW_WARPS * ROW_TILES * 16 + i / 2 * 8 + g;
      if (token < TOKENS) sums.products[warp / ROW_WARPS][token][row] = mine.products[i / 4][n][i % 4];
    }
    if (NORM && n % ROW_WARPS == warp % ROW_WARPS) {
      float squares = sum_lanes<4>(mine.squares[n]);
      if (t == 0 && n * 8 + g < TOKENS) sums.squares[warp / ROW_WARPS][n * 8 + g] = squares;
    }
  }
}

// Fills the stages with weights, which needn't wait for the kernel before.
DEVICE void start_stream(const Args& p, Shared& shared, const Element** rows) {
#pragma unroll
  for (int i = 0; i < WEIGHT_CHUNKS; i++) {
    Row row = locate((threadIdx.x + i * BASE_THREADS) / CHUNKS);
    rows[i] = p.layers[row.layer].weight + i64(least(row.index, row.size - 1)) * IN;
  }
#pragma unroll
  for (int step = 0; step < least(STAGES, STEPS); step++) stage_weights(p, shared.stages[step], rows, step);
}

DEVICE void finish_stream(const Args& p, Shared& shared, const Element* const* rows) {
#pragma unroll
  for (int step = 0; step < STAGES; step++) {
    if (step < STEPS) stage_inputs(p, shared.stages[step], step);
    commit_copies();
  }
  Accumulators sums = {};
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    if (step == least(TRIGGER_STEP, STEPS - 1)) let_next_kernel_start();
    await_copies<STAGES - 2>();
    sync_base_warps();
    if (int next = step + STAGES - 1; step > 0) {
      if (next < STEPS) {
        stage_weights(p, shared.stages[next % STAGES], rows, next);
        stage_inputs(p, shared.stages[next % STAGES], next);
      }
      commit_copies();
    }
    multiply(shared.stages[step % STAGES], sums);
  }
  sync_base_warps();
  publish(sums, shared.sums);
}

// One layer's output before its bias.
DEVICE float total(const Args& p, const Shared& shared, int token, int row) {
  float sum = WIDTH ? shared.delta[token][row] : 0.f, squares = 0.f;
#pragma unroll
  for (int warp = 0; warp < (BASE ? COLUMN_WARPS : 0); warp++) {
    sum += shared.sums.products[warp][token][row];
    if constexpr (NORM) squares += shared.sums.squares[warp][token];
  }
  return NORM ? sum * rsqrtf(squares / IN + p.eps) : sum;
}

DEVICE float bias_of(const Args& p, int i) {
  Row row = locate(i);
  const Element* bias = p.layers[row.layer].bias;
  return bias && row.index < row.size ? to_float(bias[row.index]) : 0.f;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) sgmm_linear(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  if (TRIGGER_STEP < 0) let_next_kernel_start();

  // A base thread writes one column of y, for every TOKEN_STEP-th token. It loads what it will add to them early.
  constexpr int TOKEN_STEP = BASE_THREADS / TILE_OUT, OUTPUTS = ceil_div(TOKENS, TOKEN_STEP);
  int i = threadIdx.x % TILE_OUT, first_token = threadIdx.x / TILE_OUT;
  Row row = locate(i);
  int tokens = threadIdx.x < BASE_THREADS && row.index < row.size ? p.tokens : 0;
  Element residuals[OUTPUTS] = {};
  float bias = 0.f, second_bias = 0.f;

  if (threadIdx.x < BASE_THREADS) {
    const Element* rows[most(WEIGHT_CHUNKS, 1)];
    if constexpr (BASE) start_stream(p, shared, rows);
    bias = bias_of(p, i);
    if constexpr (GLU) second_bias = bias_of(p, i + TILE_OUT);
    await_earlier_kernels();
#pragma unroll
    for (int n = 0; n < OUTPUTS; n++)
      if (int token = first_token + n * TOKEN_STEP; RESIDUAL && token < tokens)
        residuals[n] = read_fresh(p.residual + token * OUT + row.column);
    if constexpr (BASE) finish_stream(p, shared, rows);
  } else {
#if WIDTH
    run_experts(p, shared.delta, threadIdx.x - BASE_THREADS);
#endif
  }
  __syncthreads();

#pragma unroll
  for (int n = 0; n < OUTPUTS; n++) {
    int token = first_token + n * TOKEN_STEP;
    if (token >= tokens) break;
    float value = total(p, shared, token, i) + bias;
    if constexpr (GLU) value = value / (1.f + __expf(-value)) * (total(p, shared, token, i + TILE_OUT) + second_bias);
    p.y[token * OUT + row.column] = to_element(value + to_float(residuals[n]));
  }
}
