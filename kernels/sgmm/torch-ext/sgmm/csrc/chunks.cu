// attend_chunks: causal attention for tokens whose keys and values are in the cache already, as in FlashAttention-2.
//
// A tile is up to TILE consecutive tokens of one sequence, and a row is one of its tokens with one of the query heads
// that share a key head. A block takes 64 rows, 16 for each warp, and streams KEYS keys at a time past them. Wide
// heads' sums don't fit the registers, so several blocks each take VALUE_DIM of their values.
#include "paged.cuh"

constexpr int GROUP = QUERY_HEADS / KEY_HEADS, ROWS = 16 * WARPS;
constexpr int SLICES = ceil_div(DIM, 16), PITCH = SLICES * 16 + 8;  // eight rows then fill the 32 banks
constexpr int PARTS = DIM / VALUE_DIM, VALUE_SLICES = ceil_div(VALUE_DIM, 16);
struct alignas(16) Stage {
  Element keys[KEYS][PITCH], values[KEYS][VALUE_SLICES * 16 + 8];
};
static_assert(2 * sizeof(Stage) <= SHARED_BYTES, "attend.py must allow for both stages");

// The keys that some row of the block sees. All others read as zeros, whatever an earlier user left in their page.
struct Context {
  const int* pages;
  int key_head, first_value, oldest, end;
};

DEVICE void fetch(const Args& p, Stage& stage, const Context& context, int first) {
  constexpr int CHUNKS = 2 * SLICES;
  i64 offsets[KEYS / 16];
#pragma unroll
  for (int group = 0; group < KEYS / 16; group++) {
    int key = least(first + group * 16, (context.end - 1) / 16 * 16);
    offsets[group] = offset_of(p, context.key_head, context.pages[u32(key) / PAGE], key);
  }
#pragma unroll
  for (int group = 0; group < KEYS / 16; group++)
#pragma unroll
    for (int pass = 0; pass < ceil_div(16 * CHUNKS, THREADS); pass++) {
      int i = pass * THREADS + threadIdx.x, row = group * 16 + i / CHUNKS, d = i % CHUNKS * 8;
      if (16 * CHUNKS % THREADS && i >= 16 * CHUNKS) break;
      bool valid = first + row >= context.oldest && first + row < context.end && d < DIM;
      copy_async(&stage.keys[row][d], p.keys + offsets[group] + i / CHUNKS * DIM + d, valid);
      if (d < VALUE_SLICES * 16)
        copy_async(&stage.values[row][d], p.values + offsets[group] + i / CHUNKS * DIM + context.first_value + d,
                   valid);
    }
  commit_copies();
}

// Lane (g, t) holds the rows g and g + 8 of its warp.
struct Rows {
  int index[2];  // of each row's token in its sequence
  u32 query[SLICES][4];
  float top[2] = {LOWEST, LOWEST}, sum[2] = {}, weighted[2 * VALUE_SLICES][4] = {};
};

DEVICE void absorb(const Args& p, Rows& rows, const Stage& stage, int first, bool masked) {
  constexpr float LOG2_E = 1.44269504f;
  int lane = threadIdx.x % 32;
  float scores[KEYS / 8][4] = {};
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
    for (int n = 0; n < KEYS / 16; n++) {
      const u32(&q)[4] = rows.query[slice];
      u32 k[4];
      load_matrices<false>(k, &stage.keys[n * 16 + lane / 16 * 8 + lane % 8][slice * 16 + lane / 8 % 2 * 8]);
      mma(scores[2 * n], q[0], q[1], q[2], q[3], k[0], k[1]);
      mma(scores[2 * n + 1], q[0], q[1], q[2], q[3], k[2], k[3]);
    }
#pragma unroll
  for (int i = 0; i < KEYS / 2; i++)
    scores[i / 4][i % 4] =
        CAPPED ? score_of(p, scores[i / 4][i % 4]) * LOG2_E : scores[i / 4][i % 4] * (p.scale * LOG2_E);
  if (masked) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      u32 age = rows.index[i % 4 / 2] - (first + i / 4 * 8 + lane % 4 * 2 + i % 2);  // huge for a later key
      if (age >= u32(p.window)) scores[i / 4][i % 4] = 2 * LOWEST;  // so its weight is 0 even if `top` is LOWEST
    }
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float top = rows.top[half];
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
    top = max_lanes<4>(top);
    float decay = power_of_two(rows.top[half] - top);
    rows.top[half] = top, rows.sum[half] *= decay;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2][2 * half + i % 2];
      rows.sum[half] += score = power_of_two(score - top);
    }
#pragma unroll
    for (int i = 0; i < 4 * VALUE_SLICES; i++) rows.weighted[i / 2][2 * half + i % 2] *= decay;
  }
#pragma unroll
  for (int n = 0; n < KEYS / 16; n++) {
    u32 w[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      w[i] = round_pair(scores[2 * n + i / 2][i % 2 * 2], scores[2 * n + i / 2][i % 2 * 2 + 1]);
#pragma unroll
    for (int slice = 0; slice < VALUE_SLICES; slice++) {
      u32 v[4];
      load_matrices<true>(v, &stage.values[n * 16 + lane % 16][slice * 16 + lane / 16 * 8]);
      mma(rows.weighted[2 * slice], w[0], w[1], w[2], w[3], v[0], v[1]);
      mma(rows.weighted[2 * slice + 1], w[0], w[1], w[2], w[3], v[2], v[3]);
    }
  }
}

DEVICE void attend_rows(const Args& p, int first_token, int count, int key_head, int first_row, int first_value) {
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());
  int t = threadIdx.x % 4, warp_row = first_row + threadIdx.x / 32 * 16, start = p.indices[first_token];
  int earliest = start + first_row / GROUP, latest = start + (least(first_row + ROWS, count) - 1) / GROUP;
  Context context = {p.pages + p.first_pages[first_token], key_head, first_value, most(0, earliest + 1 - p.window),
                     latest + 1};
  int first = context.oldest / KEYS * KEYS;
  fetch(p, stages[0], context, first);

  Rows rows;
  i64 columns[2];
  const Element* queries[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int row = least(warp_row + half * 8 + threadIdx.x % 32 / 4, count - 1), head = key_head * GROUP + row % GROUP;
    const Element* query = queries[half] = p.qkv + i64(first_token + row / GROUP) * QKV + head * QUERY_PITCH + 2 * t;
    rows.index[half] = start + row / GROUP;
    columns[half] = (i64(first_token + row / GROUP) * QUERY_HEADS + head) * DIM + first_value + 2 * t;
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i++)
      rows.query[i / 2][i % 2 * 2 + half] = i * 8 < DIM ? __ldcg(reinterpret_cast<const u32*>(query + i * 8)) : 0;
  }
#pragma unroll 1
  for (int turn = 0; first < context.end; turn ^= 1, first += KEYS) {
    await_copies<0>();
    __syncthreads();
    if (first + KEYS < context.end) fetch(p, stages[turn ^ 1], context, first + KEYS);
    if (warp_row < count) absorb(p, rows, stages[turn], first, first + KEYS > earliest || latest - first >= p.window);
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float factor = 1.f / sum_lanes<4>(rows.sum[half]);
    if (warp_row + half * 8 + threadIdx.x % 32 / 4 >= count) continue;
#pragma unroll
    for (int i = 0; i < VALUE_DIM / 8; i++) {
      auto value = [&](int j) {
        return gated(rows.weighted[i][2 * half + j] * factor, queries[half] + first_value + i * 8 + j);
      };
      *reinterpret_cast<u32*>(p.out + columns[half] + i * 8) = round_pair(value(0), value(1));
    }
  }
  __syncthreads();  // the block's next rows take over the stages
}

extern "C" __global__ void __launch_bounds__(THREADS, DIM > 128 ? 1 : 2)
    attend_chunks(const BY_CONST_REFERENCE Args given) {
  const Args p = at_home(given);
  await_earlier_kernels();
  constexpr int OF_TILE = TILE / ROWS * QUERY_HEADS;
  int items = p.tiles[0] * OF_TILE * PARTS;
#pragma unroll 1
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int* tile = p.tiles + 1 + item / (OF_TILE * PARTS) * 2;
    int first_row = item % OF_TILE / KEY_HEADS * ROWS, count = tile[1] * GROUP;
    if (first_row < count)
      attend_rows(p, tile[0], count, item % KEY_HEADS, first_row, item / OF_TILE % PARTS * VALUE_DIM);
  }
}
