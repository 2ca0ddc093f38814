// Stages of quantized weights. They hold the codes as they are, and the multipliers unpack 64 columns at a time.
// Each stage has a team of loaders to itself, which can therefore wait for its scales without holding up the others.
#pragma once
#include "linear_ring.cuh"

constexpr int TEAM = LOADERS / STAGES, ARRIVALS = 2 * TEAM;  // once for its copies, and once for its scales
constexpr int ROW_SCALES = STAGE_COLUMNS / SCALE_COLUMNS;
static_assert(LOADER_WARPS % STAGES == 0 && TILE_SPAN % 8 == 0 && STAGE_COLUMNS == 64 * COLUMN_WARPS);

// The paddings keep the multipliers' loads free of bank conflicts.
constexpr int CODE_PITCH = line_bytes(STAGE_COLUMNS) + PADDING, X_PITCH = STAGE_COLUMNS + 8;
struct alignas(16) Stage {
  unsigned char codes[ROWS / LINE_ROWS][CODE_PITCH];
  Element x[TOKENS + NORM][X_PITCH];  // the last row is the gain
  u32 scales[ROW_SCALES][ROWS + 2];   // in the order of `scale_place`
};
struct BaseShared : Stages<Stage> {
#if FORMAT == TABLE
  alignas(16) u32 pairs[256][32];  // the two values of each byte, once for each lane
#endif
  float scale_values[SPANS][NESTED ? 256 : 1];
};

// Rows g and g + 8 of a tile of 16 are neighbours.
DEVICE int scale_place(u32 row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

DEVICE void await_tables() {
  if constexpr (FORMAT == TABLE) barrier<3, MULTIPLIERS + LOADERS>();
}

DEVICE void prepare_to_multiply(const Args& p, BaseShared& shared) {
#if FORMAT == TABLE
  float value = __ldg(p.packed[0].values + threadIdx.x % 16);
#pragma unroll
  for (int i = threadIdx.x; i < NESTED * SPANS * 256; i += MULTIPLIERS)
    shared.scale_values[i / 256][i % 256] = __ldg(p.packed[own_span(i / 256).layer].scale_values + i % 256);
  auto value_of = [&](int code) { return __uint_as_float(__shfl_sync(ALL_LANES, __float_as_uint(value), code)); };
#pragma unroll 8
  for (int i = threadIdx.x; i < 256 * 8; i += MULTIPLIERS) {
    u32 pair = round_pair(value_of(i / 128), value_of(i / 8 % 16));
    reinterpret_cast<uint4*>(shared.pairs)[i] = {pair, pair, pair, pair};
  }
#endif
  await_tables();
}

// A team's copy of LINES lines of BYTES. Beyond the `lines` and `bytes` that exist, it writes zeros.
template <int LINES, int BYTES, int TO_PITCH, int FROM_PITCH>
DEVICE void stage_lines(void* to, const void* from, int lines, int bytes, u32 member) {
  constexpr int ACROSS = least(BYTES / 16, TEAM), DOWN = TEAM / ACROSS;
  static_assert(TEAM % ACROSS == 0 && BYTES / 16 % ACROSS == 0);
  int own_line = member / ACROSS, own_byte = member % ACROSS * 16;
  char* target = static_cast<char*>(to) + (own_line * TO_PITCH + own_byte);
  const char* source = static_cast<const char*>(from) + (own_line * FROM_PITCH + own_byte);
  auto copy = [&](int line, bool whole) {
#pragma unroll
    for (int byte = 0; byte < BYTES; byte += ACROSS * 16)
      if (LINES % DOWN == 0 || own_line + line < LINES)
        copy_async(target + line * TO_PITCH + byte, source + line * FROM_PITCH + byte,
                   whole || (own_line + line < lines && own_byte + byte < bytes));
  };
  if (lines >= LINES && bytes >= BYTES) {
#pragma unroll
    for (int line = 0; line < LINES; line += DOWN) copy(line, true);
  } else {
#pragma unroll 2
    for (int line = 0; line < LINES; line += DOWN) copy(line, false);
  }
}

// Which of a span's scales in a stage a loader fetches. Neighbours fetch what lies together in memory.
constexpr int OWN_SCALES = ceil_div(TILE_SPAN * ROW_SCALES, TEAM);
struct ScaleItem {
  u32 row, index;
  bool exists;
  DEVICE ScaleItem(u32 member, int n) {
    u32 item = member + n * TEAM;
    if (FORMAT == INT4) row = item % TILE_SPAN, index = item / TILE_SPAN;
    else if (TEAM % ROW_SCALES) row = item / ROW_SCALES, index = item % ROW_SCALES;
    else row = member / ROW_SCALES + n * (TEAM / ROW_SCALES), index = member % ROW_SCALES;
    exists = (n + 1) * TEAM <= TILE_SPAN * ROW_SCALES || item < TILE_SPAN * ROW_SCALES;
  }
};

DEVICE void run_loaders(const Args& p, BaseShared& shared) {
  u32 team = (threadIdx.x - MULTIPLIERS) / TEAM, member = (threadIdx.x - MULTIPLIERS) % TEAM, parity = 1;
  u32 steps = own_tiles() * PANELS;
  Stage& stage = shared.stages[team];
  float offsets[SPANS];
#pragma unroll
  for (int i = 0; i < SPANS; i++) offsets[i] = NESTED ? __ldg(p.packed[own_span(i).layer].scale_offset) : 0.f;
  if (team >= steps) await_tables();
#pragma unroll 1
  for (u32 step = team; step < steps; step += STAGES, parity ^= 1) {
    int first_row = own_span(0).first + step / PANELS * TILE_SPAN, rows = own_span(0).size - first_row;
    int first_column = step % PANELS * STAGE_COLUMNS, columns = IN - first_column;
    StoredScale scales[SPANS * OWN_SCALES];
#pragma unroll
    for (int i = 0; i < SPANS * OWN_SCALES; i++) {
      ScaleItem item(member, i % OWN_SCALES);
      // Past the edges, any scale will do: x is zero there, or the output unused.
      int row = least(item.row, rows - 1), column = least(item.index * SCALE_COLUMNS, columns - 32);
      scales[i] = load_scale(p.packed[own_span(i / OWN_SCALES).layer], first_row + row, first_column + column);
    }
    if (step != team) await_round(shared.emptied[team], parity);
#pragma unroll
    for (int i = 0; i < SPANS; i++)
      stage_lines<TILE_SPAN / LINE_ROWS, line_bytes(STAGE_COLUMNS), CODE_PITCH, LINE_PITCH>(
          stage.codes[i * TILE_SPAN / LINE_ROWS],
          line_of(p.packed[own_span(i).layer], first_row) + line_bytes(first_column), ceil_div(rows, LINE_ROWS),
          line_bytes(STORED_IN - first_column), member);
    if constexpr (NORM)
      stage_lines<1, 2 * STAGE_COLUMNS, 0, 0>(stage.x[TOKENS], p.gain + first_column, 1, 2 * columns, member);
    if (step == team) await_tables(), await_earlier_kernels();
    stage_lines<TOKENS, 2 * STAGE_COLUMNS, 2 * X_PITCH, 2 * IN>(stage.x, own_x(p) + first_column, own_tokens(p),
                                                                2 * columns, member);
    arrive_after_copies(shared.filled[team]);
    u32 finished[SPANS * OWN_SCALES];  // all before the first store, which the compiler keeps lookups behind
#pragma unroll
    for (int i = 0; i < SPANS * OWN_SCALES; i++)
      finished[i] = finish_scale(scales[i], shared.scale_values[i / OWN_SCALES], offsets[i / OWN_SCALES]);
#pragma unroll
    for (int i = 0; i < SPANS * OWN_SCALES; i++)
      if (ScaleItem item(member, i % OWN_SCALES); item.exists)
        stage.scales[item.index][scale_place(i / OWN_SCALES * TILE_SPAN + item.row)] = finished[i];
    arrive(shared.filled[team]);
  }
  commit_copies();
  await_copies<0>();
}

// A lane's 16 of a row's 64 columns. They are adjacent, but for INT4, which is stored in the tensor cores' own order.
using Strip = Pack<Element, 16>;

// For row `first + g` of x, or `last` if that is less.
DEVICE Strip input_strip(const Stage& stage, const Lane& lane, int first, int last, int column) {
  if constexpr (FORMAT != INT4) return load<16, true>(&stage.x[least(first + lane.g, last)][column + lane.t * 16], 16);
  Strip strip;
#pragma unroll
  for (int half = 0; half < 2; half++)
    load_matrices<false>(reinterpret_cast<u32(&)[4]>(strip.words[half * 4]),
                         &stage.x[least(first + threadIdx.x % 8, last)][column + half * 32 + threadIdx.x % 32 / 8 * 8]);
  return strip;
}

// `scales` are those of the strip's two halves, which only INT4 applies here.
DEVICE Strip weight_strip(const BaseShared& shared, const Stage& stage, const Lane& lane, int row, int column,
                          uint2 scales) {
  Strip strip;
#if FORMAT == TABLE
  uint2 codes = *reinterpret_cast<const uint2*>(&stage.codes[row][column / 2 + lane.t * 8]);
#pragma unroll
  for (int k = 0; k < 8; k++)
    strip.words[k] = look_up(&shared.pairs[0][threadIdx.x % 32], k < 4 ? codes.x : codes.y, k % 4);
#elif FORMAT == FP8
  uint4 codes = *reinterpret_cast<const uint4*>(&stage.codes[row][column + lane.t * 16]);
  u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int k = 0; k < 8; k++) strip.words[k] = fp8_pair(words[k / 2], k % 2);
#else
  uint2 codes = *reinterpret_cast<const uint2*>(
      &stage.codes[u32(row) / 8][u32(column) / 128 * 512 + threadIdx.x % 32 * 16 + u32(column) % 128 / 8]);
#pragma unroll
  for (int k = 0; k < 8; k++)
    strip.words[k] = k < 4 ? int4_pair(codes.x, k, scales.x) : int4_pair(codes.y, k - 4, scales.y);
#endif
  return strip;
}

DEVICE void apply_gain(Strip& strip, const Strip& gain) {
#pragma unroll
  for (int k = 0; k < 8; k++) {
    u32& pair = strip.words[k];
    pair = GAIN_OFFSET ? multiply_pairs(pair, gain.words[k], pair) : multiply_pairs(pair, gain.words[k]);
  }
}

// A strip of 16 rows of W, and the scales that are still to be applied to rows g and g + 8.
struct Tile {
  Strip near, far;
  uint2 scales;
};

DEVICE Tile weight_tile(const BaseShared& shared, const Stage& stage, const Lane& lane, int m, u32 column) {
  auto scales_at = [&](u32 at) {
    return *reinterpret_cast<const uint2*>(&stage.scales[at / SCALE_COLUMNS][lane.row(2 * m) + lane.g]);
  };
  uint2 first = scales_at(column), second = SCALE_COLUMNS == 32 ? scales_at(column + 32) : first;
  return {weight_strip(shared, stage, lane, lane.row(2 * m), column, {first.x, second.x}),
          weight_strip(shared, stage, lane, lane.row(2 * m + 1), column, {first.y, second.y}), first};
}

DEVICE void add_product(float (&sums)[4], const Tile& w, const Strip& x) {
  float unscaled[4] = {};
#pragma unroll
  for (int k = 0; k < 8; k += 2)
    mma(FORMAT == INT4 ? sums : unscaled, w.near.words[k], w.far.words[k], w.near.words[k + 1], w.far.words[k + 1],
        x.words[k], x.words[k + 1]);
#pragma unroll
  for (int i = 0; i < (FORMAT == INT4 ? 0 : 4); i++)
    sums[i] += unscaled[i] * __uint_as_float(i < 2 ? w.scales.x : w.scales.y);
}

// The gain goes into x, which is the smaller operand; but in fp16, where that could overflow, into W.
DEVICE void multiply(const BaseShared& shared, const Stage& stage, const Lane& lane,
                     float (&products)[WARP_TILES][TOKEN_TILES][4]) {
  u32 column = lane.column_warp * 64;
  Strip x[TOKEN_TILES], gain = NORM ? input_strip(stage, lane, TOKENS, TOKENS, column) : Strip{};
#pragma unroll
  for (int n = 0; n < TOKEN_TILES; n++) {
    x[n] = input_strip(stage, lane, n * 8, TOKENS - 1, column);
    if constexpr (NORM && IS_BF16) apply_gain(x[n], gain);
  }
#pragma unroll
  for (int m = 0; m < WARP_TILES; m++) {
    Tile w = weight_tile(shared, stage, lane, m, column);
    if constexpr (NORM && !IS_BF16) apply_gain(w.near, gain), apply_gain(w.far, gain);
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++) add_product(products[m][n], w, x[n]);
  }
}

// The squares of x are the diagonal of x x^T.
DEVICE void add_squares(const Stage& stage, const Lane& lane, float (&squares)[SQUARED_TILES][4]) {
#pragma unroll
  for (int n = 0; n < SQUARED_TILES; n++) {
    Strip x = input_strip(stage, lane, lane.squared_token(n) - lane.g, TOKENS - 1, lane.column_warp * 64);
#pragma unroll
    for (int k = 0; k < 8; k += 2) mma(squares[n], x.words[k], 0, x.words[k + 1], 0, x.words[k], x.words[k + 1]);
  }
}
