// attend: for one new token a sequence, the head norms, the rotary embedding, the cache write and attention.
//
// A block takes the HEADS query heads that share a key head, and a stretch of the sequence. Its warps take 16 keys at
// a time on the tensor cores. Long sequences are split over blocks, and the last to finish joins the results.
// If `store_tokens` has STORED the step, a sequence may have several tokens, and a block takes TOKENS of one tree.
#include "paged.cuh"

constexpr int BLOCKS_PER_KEY_HEAD = QUERY_HEADS / KEY_HEADS / HEADS, ROWS = TOKENS * HEADS;
constexpr int LOADED = ROWS + 2 * TOKENS;
constexpr int KEY_CHUNKS = ceil_div(DIM, 32), VALUE_CHUNKS = ceil_div(DIM, 64);

// 16 keys and values. The pitches spread each product's reads over the 32 banks.
struct alignas(16) Tile {
  Element keys[16][VALUE_CHUNKS * 64 + 32], values[16][VALUE_CHUNKS * 64 + 8];
};

// A softmax over a part of the keys is its highest score, the sum of exp(score - top), and the values weighted by
// those. There is one for each warp, and a last one for the new token.
struct Shared {
  union {
    Tile tiles[WARPS][STAGES];
    float weighted[WARPS][ROWS][DIM];
  };
  Element rotated[LOADED][DIM];  // the queries, then each new key and value
  float top[WARPS + 1][ROWS], sum[WARPS][ROWS];
  bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attend.py must allow for the whole of Shared");

// The keys of a block. A warp's tile n starts at `first + n * STRIDE`, a multiple of 16, and so lies in one page.
constexpr int STRIDE = 16 * WARPS;
struct Stretch {
  const int* pages;
  int key_head, first, oldest, end;
  int page;  // a lane holds that of one of 32 tiles
  DEVICE bool holds(int key) const { return key >= oldest && key < end; }
};

// Keys outside the stretch read as zeros, whatever an earlier user left in their page.
DEVICE void fetch_tile(const Args& p, Tile& tile, Stretch& stretch, u32 n) {
  int lane = threadIdx.x % 32, first = stretch.first + n * STRIDE;
  if (first < stretch.end) {
    if (n % 32 == 0) stretch.page = stretch.pages[u32(least(first + lane * STRIDE, stretch.end - 1)) / PAGE];
    i64 offset = offset_of(p, stretch.key_head, __shfl_sync(ALL_LANES, stretch.page, n % 32), first);
#pragma unroll
    for (int pass = 0; pass < ceil_div(2 * DIM, 32); pass++) {
      int i = pass * 32 + lane, key = i / (DIM / 8), d = i % (DIM / 8) * 8;
      if (DIM % 16 && key >= 16) break;
      copy_async(&tile.keys[key][d], p.keys + offset + i * 8, stretch.holds(first + key));
      copy_async(&tile.values[key][d], p.values + offset + i * 8, stretch.holds(first + key));
    }
  }
  commit_copies();
}

// What a token sees of the keys before its own.
struct Sight {
  int index, oldest;
  u64 hidden;
};

// A window counts only the keys that aren't hidden.
DEVICE Sight sight_of(const Args& p, int token) {
  Sight sight = {p.indices[token], 0, STORED && p.hidden ? p.hidden[token] : 0};
  int back = p.window - 1;
#pragma unroll 1
  for (int k = 0; k < least(back, 64) && sight.hidden >> k; k++) back += sight.hidden >> k & 1;
  sight.oldest = most(0, sight.index - back);
  return sight;
}

// A bit for each of the 16 keys from `first`.
DEVICE u32 visible_keys(const Stretch& stretch, const Sight& sight, int first) {
  auto before = [&](int end) { return (1u << most(0, least(16, end - first))) - 1; };
  u32 visible = before(least(stretch.end, sight.index)) & ~before(sight.oldest);
  if (int age = sight.index - 1 - first; STORED && age < 64 + 15) {
#pragma unroll 1
    for (int key = most(0, age - 63); key <= least(age, 15); key++)
      visible &= ~(u32(sight.hidden >> (age - key) & 1) << key);
  }
  return visible;
}

// Lane (g, t) holds row g, and in `weighted[c][j][i]` its dimension 64c + 16t + 8i + j.
struct Softmax {
  float top = LOWEST, sum = 0.f, weighted[VALUE_CHUNKS][8][2] = {};
};

DEVICE void absorb(const Args& p, Softmax& softmax, const Tile& tile, u32 visible, const Octet (&query)[KEY_CHUNKS]) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float products[2][4] = {};
#pragma unroll
  for (int c = 0; c < KEY_CHUNKS; c++)
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Octet key = load<8, true>(&tile.keys[half * 8 + g][c * 32 + t * 8], DIM - c * 32 - t * 8);
#pragma unroll
      for (int k = 0; k < 4; k += 2)
        mma(products[half], query[c].words[k], 0, query[c].words[k + 1], 0, key.words[k], key.words[k + 1]);
    }
  auto key_of = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
  float scores[4], top = softmax.top;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    scores[i] = visible >> key_of(i) & 1 ? score_of(p, products[i / 2][i % 2]) : LOWEST;
    top = fmaxf(top, scores[i]);
  }
  top = max_lanes<4>(top);
  float decay = __expf(softmax.top - top);
  softmax.top = top;
#pragma unroll
  for (int i = 0; i < 4; i++) scores[i] = visible >> key_of(i) & 1 ? __expf(scores[i] - top) : 0.f;
  softmax.sum = fmaf(softmax.sum, decay, scores[0] + scores[1] + scores[2] + scores[3]);
  u32 near = round_pair(scores[0], scores[1]), far = round_pair(scores[2], scores[3]);
#pragma unroll
  for (int c = 0; c < VALUE_CHUNKS; c++) {
    Octet values[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      values[i] = load<8, true>(&tile.values[key_of(i)][c * 64 + g * 8], DIM - c * 64 - g * 8);
#pragma unroll
    for (int j = 0; j < 8; j++) {
      u32 halves = j % 2 ? 0x7632 : 0x5410;
      float added[4] = {};
      mma(added, near, 0, far, 0, __byte_perm(values[0].words[j / 2], values[1].words[j / 2], halves),
          __byte_perm(values[2].words[j / 2], values[3].words[j / 2], halves));
#pragma unroll
      for (int i = 0; i < 2; i++) softmax.weighted[c][j][i] = softmax.weighted[c][j][i] * decay + added[i];
    }
  }
}

DEVICE void publish(const Softmax& softmax, Shared& shared) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float sum = sum_lanes<4>(softmax.sum);
  if (g >= ROWS) return;
  if (t == 0) shared.top[warp][g] = softmax.top, shared.sum[warp][g] = sum;
#pragma unroll
  for (int i = 0; i < VALUE_CHUNKS * 16; i++)
    if (int d = i / 16 * 64 + t * 16 + i % 16; d < DIM)
      shared.weighted[warp][g][d] = softmax.weighted[i / 16][i % 8][i % 16 / 8];
}

// The block's rows are HEADS query heads of each of its tokens.
struct Rows {
  int token, head;
  DEVICE i64 place(int row) const { return i64(token + row / HEADS) * QUERY_HEADS + head + row % HEADS; }
  DEVICE const Element* query(const Args& p, int row) const {
    return p.qkv + i64(token + row / HEADS) * QKV + (head + row % HEADS) * QUERY_PITCH;
  }
  DEVICE float* partials(const Args& p, int row) const {
    return p.partials + (i64(blockIdx.y * gridDim.x + blockIdx.x) * ROWS + row) * SPLITS * (DIM + 2);
  }
  DEVICE void write(const Args& p, int row, int d, float value) const {
    p.out[place(row) * DIM + d] = to_element(gated(value, query(p, row) + d));
  }
};

// Leaves the queries and the tokens' own keys and values in `rotated`, and the scores of those keys in `top`.
DEVICE void load_tokens(const Args& p, Shared& shared, const Rows& rows, const Stretch& stretch, const Angles& angles,
                        const i64 (&offsets)[ceil_div(LOADED, WARPS)]) {
  constexpr bool CACHED = STORED || !CACHED_PARTS;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Head heads[ceil_div(LOADED, WARPS)];
#pragma unroll
  for (int i = 0, row = warp; i < ceil_div(LOADED, WARPS); i++, row += WARPS) {
    bool is_key = (row - ROWS) % 2 == 0;
    int column = is_key ? key_column(stretch.key_head) : value_column(stretch.key_head);
    heads[i] = load_head(row < ROWS ? rows.query(p, row)
                         : CACHED   ? (is_key ? p.keys : p.values) + offsets[i]
                                    : p.qkv + i64(rows.token) * QKV + column);
  }
#pragma unroll
  for (int i = 0, row = warp; i < ceil_div(LOADED, WARPS); i++, row += WARPS) {
    if (row >= LOADED) continue;
    if (STORED || (row >= ROWS && CACHED)) store_scaled(heads[i], 1.f, shared.rotated[row]);
    else if (row > ROWS) store_value(p, heads[i], shared.rotated[row]);
    else
      store_rotated(p, heads[i], row < ROWS ? p.query_gain : p.key_gain, angles, row < ROWS ? angles.boost : 1.f,
                    shared.rotated[row]);
  }
  __syncthreads();

  if (int d = threadIdx.x * 8; !CACHED && d < DIM && blockIdx.z == 0 && blockIdx.x % BLOCKS_PER_KEY_HEAD == 0) {
    store<true>(p.keys + offsets[0] + d, load<8, true>(&shared.rotated[ROWS][d], 8), 8);
    store<true>(p.values + offsets[0] + d, load<8, true>(&shared.rotated[ROWS + 1][d], 8), 8);
  }
  for (int row = warp; row < ROWS; row += WARPS) {
    float product = 0.f;
    for (int d = lane; d < DIM; d += 32)
      product += to_float(shared.rotated[row][d]) * to_float(shared.rotated[ROWS + row / HEADS * 2][d]);
    product = sum_lanes(product);
    if (lane == 0) shared.top[WARPS][row] = score_of(p, product);
  }
}

// Adds up the warps' results. The tokens' own keys count in split 0.
DEVICE void join_warps(const Args& p, const Shared& shared, const Rows& rows, int split, int splits) {
#pragma unroll 1
  for (int i = threadIdx.x; i < ROWS * DIM; i += THREADS) {
    int row = i / DIM, d = i % DIM;
    float own = split ? LOWEST : shared.top[WARPS][row], top = own;
#pragma unroll
    for (int part = 0; part < WARPS; part++) top = fmaxf(top, shared.top[part][row]);
    float sum = split ? 0.f : __expf(own - top);
    float weighted = sum * to_float(shared.rotated[ROWS + row / HEADS * 2 + 1][d]);
#pragma unroll
    for (int part = 0; part < WARPS; part++) {
      float share = __expf(shared.top[part][row] - top);
      sum = fmaf(share, shared.sum[part][row], sum), weighted = fmaf(share, shared.weighted[part][row][d], weighted);
    }
    if (splits == 1) {
      rows.write(p, row, d, weighted / sum);
    } else {
      float* part = rows.partials(p, row) + split * (DIM + 2);
      part[d] = weighted;
      if (d == 0) part[DIM] = top, part[DIM + 1] = sum;
    }
  }
}

// Adds up the splits' results, always in the same order.
DEVICE void join_splits(const Args& p, const Rows& rows, int splits) {
#pragma unroll 1
  for (int i = threadIdx.x; i < ROWS * DIM; i += THREADS) {
    float top = LOWEST, sum = 0.f, weighted = 0.f;
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
      const float* part = rows.partials(p, i / DIM) + split * (DIM + 2);
      float part_top = __ldcg(part + DIM), new_top = fmaxf(top, part_top);
      float decay = __expf(top - new_top), share = __expf(part_top - new_top);
      sum = fmaf(sum, decay, __ldcg(part + DIM + 1) * share);
      weighted = fmaf(weighted, decay, __ldcg(part + i % DIM) * share);
      top = new_top;
    }
    rows.write(p, i / DIM, i % DIM, weighted / sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend(const BY_CONST_REFERENCE Args given) {
  const Args p = at_home(given);
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  let_next_kernel_start();
  bool listed = STORED && p.rows;
  if (listed && blockIdx.y >= p.rows[0]) return blockIdx.x + blockIdx.z ? void() : await_earlier_kernels();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = blockIdx.z;
  Rows rows = {listed ? p.rows[1 + blockIdx.y] : int(blockIdx.y) * TOKENS, int(blockIdx.x) * HEADS};

  // The splits depend on the sequence's length alone, so its pages change neither the time nor the bits.
  Sight sight = sight_of(p, rows.token + least(lane / 4, ROWS - 1) / HEADS);
  Stretch stretch = {p.pages + p.first_pages[rows.token], int(blockIdx.x) / BLOCKS_PER_KEY_HEAD, 0, sight.oldest};
#pragma unroll
  for (int step = 4; TOKENS > 1 && step < 32; step *= 2)
    stretch.oldest = least(stretch.oldest, __shfl_sync(ALL_LANES, stretch.oldest, lane ^ step));
  int length = TOKENS > 1 ? p.indices[rows.token + TOKENS - 1] : sight.index, aligned = stretch.oldest / 16 * 16;
  int splits = least(SPLITS, most(1, ceil_div(length - aligned, SPLIT_KEYS)));
  if (split >= splits) return;
  auto start_split = [&] {
    int share = ceil_div(ceil_div(length - aligned, splits), 16) * 16, begin = aligned + split * share;
    stretch.first = begin + warp * 16, stretch.end = least(begin + share, length);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) fetch_tile(p, shared.tiles[warp][stage], stretch, stage);
  };
  if constexpr (!STORED) start_split();
  i64 offsets[ceil_div(LOADED, WARPS)];
#pragma unroll
  for (int i = 0; i < ceil_div(LOADED, WARPS); i++) {
    int index = TOKENS > 1 ? p.indices[rows.token + most(0, least(i * WARPS + warp, LOADED - 1) - ROWS) / 2] : length;
    offsets[i] = offset_of(p, stretch.key_head, stretch.pages[index / PAGE], index);
  }
  Angles angles = angles_of(p, rows.token);

  await_earlier_kernels();
  if constexpr (STORED) start_split();
  load_tokens(p, shared, rows, stretch, angles, offsets);
  Octet query[KEY_CHUNKS];
#pragma unroll
  for (int c = 0; c < KEY_CHUNKS; c++) {
    int d = c * 32 + lane % 4 * 8;
    query[c] = load<8, true>(&shared.rotated[least(lane / 4, ROWS - 1)][d], DIM - d);
  }
#pragma unroll 1
  while (true) {
    Softmax softmax;
#pragma unroll 1
    for (int turn = 0, first = stretch.first; first < stretch.end; turn++, first += STRIDE) {
      Tile& tile = shared.tiles[warp][u32(turn) % STAGES];
      await_copies<STAGES - 1>();
      __syncwarp();
      absorb(p, softmax, tile, visible_keys(stretch, sight, first), query);
      __syncwarp();
      fetch_tile(p, tile, stretch, turn + STAGES);
    }
    __syncthreads();  // the results take the tiles' place
    publish(softmax, shared);
    __syncthreads();
    join_warps(p, shared, rows, split, splits);
    if (splits == 1) return;
    __syncthreads();
    if (split += gridDim.z; !SEVERAL_SPLITS || split >= splits) break;
    start_split();
  }

  if (threadIdx.x == 0) {
    int* counter = p.counters + blockIdx.y * gridDim.x + blockIdx.x;
    __threadfence();
    shared.is_last = gridDim.z == 1 || atomicAdd(counter, 1) == least(splits, gridDim.z) - 1;
    __threadfence();
    if (shared.is_last && gridDim.z > 1) *counter = 0;
  }
  __syncthreads();
  if (shared.is_last) join_splits(p, rows, splits);
}
