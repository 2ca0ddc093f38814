// sgmm_merge: target = source + sum over slots of weight * scale * left^T right, for every segment of a table.
//
// A block owns TILE_ROWS x TILE_COLUMNS of one segment, and keeps its columns of `right` in shared memory. Each warp
// sweeps 16 rows at a time from left to right, loading the next span of weights before it works on this one.
#include "common.cuh"

struct Segment {
  const Element* source;  // [rows, columns]
  Element* target;        // may be `source`
  const BANK* left;       // [EXPERTS, rank, rows]
  const BANK* right;      // [EXPERTS, rank, columns]
  const int* ranks;       // [EXPERTS]: true ranks, or null
  int rank, rows, columns, first_tile;
  float scale;
};

struct Args {
  const Segment* segments;
  const int* ids;  // [WIDTH]: the route to add
  const float* weights;
  const int* old_ids;  // [WIDTH]: the route to take out, if SUBTRACT
  const float* old_weights;
  int count;
};

constexpr int WARPS = THREADS / 32;
constexpr int TERMS = (1 + SUBTRACT) * WIDTH * RANK, DEPTH_STEPS = ceil_div(TERMS, 16);
constexpr int GROUPS = TILE_COLUMNS / 32, SPAN_GROUPS = least(GROUPS, 4), SPANS = GROUPS / SPAN_GROUPS;
constexpr int DEPTH_UNROLL = DEPTH_STEPS <= 8 ? DEPTH_STEPS : 1;

struct Shared {
  // The mma operand of each lane. A group's columns are dealt out so that a lane's results are 8 adjacent weights.
  u32 right[DEPTH_STEPS][GROUPS][2][32][4];
  int bank_row[DEPTH_STEPS * 16];  // of each term; -1 if it is unused
  float factor[DEPTH_STEPS * 16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "merge.py must allow for the whole of Shared");

DEVICE Segment find_segment(const Args& p) {
  int low = 0, high = p.count - 1;
  while (low < high) {
    int middle = (low + high + 1) / 2;
    if (p.segments[middle].first_tile <= int(blockIdx.x)) low = middle;
    else high = middle - 1;
  }
  return p.segments[low];
}

DEVICE void list_terms(const Args& p, const Segment& segment, Shared& shared) {
  for (int term = threadIdx.x; term < DEPTH_STEPS * 16; term += THREADS) {
    int slot = term / RANK % WIDTH, r = term % RANK;
    bool old = term >= WIDTH * RANK;
    int expert = term < TERMS ? (old ? p.old_ids : p.ids)[slot] : -1;
    bool used = expert >= 0 && expert < EXPERTS && r < segment.rank && (!segment.ranks || r < segment.ranks[expert]);
    shared.bank_row[term] = used ? expert * segment.rank + r : -1;
    shared.factor[term] = used ? (old ? -p.old_weights[slot] : p.weights[slot]) * segment.scale : 0.f;
  }
}

DEVICE float bank_value(const BANK* bank, int bank_row, int features, int feature) {
  return bank_row >= 0 && feature < features ? to_float(bank[i64(bank_row) * features + feature]) : 0.f;
}

DEVICE void stage_right(const Segment& segment, Shared& shared, int first_column) {
#pragma unroll 8
  for (int i = threadIdx.x; i < DEPTH_STEPS * 8 * TILE_COLUMNS; i += THREADS) {
    int pair = i / TILE_COLUMNS, column = i % TILE_COLUMNS;
    float even = bank_value(segment.right, shared.bank_row[2 * pair], segment.columns, first_column + column);
    float odd = bank_value(segment.right, shared.bank_row[2 * pair + 1], segment.columns, first_column + column);
    int tile = column % 8 / 2, g = column % 32 / 8 * 2 + column % 2;
    shared.right[pair / 8][column / 32][tile / 2][g * 4 + pair % 4][tile % 2 * 2 + pair % 8 / 4] = round_pair(even, odd);
  }
}

DEVICE void load_left(const Segment& segment, const Shared& shared, int row, u32 (&left)[DEPTH_STEPS][4]) {
#pragma unroll DEPTH_UNROLL
  for (int step = 0; step < DEPTH_STEPS; step++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int term = step * 16 + i / 2 * 8 + threadIdx.x % 4 * 2, feature = row + i % 2 * 8;
      float even = bank_value(segment.left, shared.bank_row[term], segment.rows, feature);
      float odd = bank_value(segment.left, shared.bank_row[term + 1], segment.rows, feature);
      left[step][i] = round_pair(even * shared.factor[term], odd * shared.factor[term + 1]);
    }
}

// A lane's share of 16 rows by SPAN_GROUPS * 32 columns.
struct Span {
  Octet values[SPAN_GROUPS][2];
  int row, column;
};

DEVICE int valid_count(const Segment& segment, int row, int column) {
  return row < segment.rows ? segment.columns - column : 0;
}

DEVICE Span load_span(const Segment& segment, int first_row, int first_column, int index) {
  Span span;
  span.row = first_row + (index / SPANS * WARPS + threadIdx.x / 32) * 16 + threadIdx.x % 32 / 4;
  span.column = first_column + index % SPANS * SPAN_GROUPS * 32 + threadIdx.x % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int group = 0; group < SPAN_GROUPS; group++) {
      int row = span.row + half * 8, column = span.column + group * 32;
      span.values[group][half] =
          load<8, ALIGNED, FRESH>(segment.source + i64(row) * segment.columns + column, valid_count(segment, row, column));
    }
  return span;
}

DEVICE void add_group(Octet (&values)[2], const u32 (&left)[DEPTH_STEPS][4], const Shared& shared, int group) {
  float sums[4][4];
#pragma unroll
  for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = values[i % 4 / 2][i / 4 * 2 + i % 2];
#pragma unroll DEPTH_UNROLL
  for (int step = 0; step < DEPTH_STEPS; step++)
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint4 right = *reinterpret_cast<const uint4*>(shared.right[step][group][half][threadIdx.x % 32]);
      mma(sums[2 * half], left[step][0], left[step][1], left[step][2], left[step][3], right.x, right.y);
      mma(sums[2 * half + 1], left[step][0], left[step][1], left[step][2], left[step][3], right.z, right.w);
    }
#pragma unroll
  for (int i = 0; i < 8; i++) values[i % 2].words[i / 2] = round_pair(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) sgmm_merge(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  Segment segment = find_segment(p);
  int tile = blockIdx.x - segment.first_tile, across = ceil_div(segment.columns, TILE_COLUMNS);
  int first_row = tile / across * TILE_ROWS, first_column = tile % across * TILE_COLUMNS;
  int spans = ceil_div(least(TILE_ROWS, segment.rows - first_row), 16 * WARPS) * SPANS;

  Span next = load_span(segment, first_row, first_column, 0);
  list_terms(p, segment, shared);
  __syncthreads();
  stage_right(segment, shared, first_column);
  __syncthreads();

  u32 left[DEPTH_STEPS][4];
#pragma unroll 1
  for (int index = 0; index < spans; index++) {
    Span span = next;
    if (index + 1 < spans) next = load_span(segment, first_row, first_column, index + 1);
    if (index % SPANS == 0) load_left(segment, shared, span.row, left);
#pragma unroll
    for (int group = 0; group < SPAN_GROUPS; group++)
      add_group(span.values[group], left, shared, index % SPANS * SPAN_GROUPS + group);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int group = 0; group < SPAN_GROUPS; group++) {
        int row = span.row + half * 8, column = span.column + group * 32;
        store<ALIGNED>(segment.target + i64(row) * segment.columns + column, span.values[group][half],
                       valid_count(segment, row, column));
      }
  }
}
