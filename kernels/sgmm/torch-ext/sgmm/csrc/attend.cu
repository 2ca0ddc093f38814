// attend: for one new token a sequence, the head norms, the rotary embedding, the cache write and attention.
//
// A block takes the HEADS query heads that share a key head, and a stretch of the sequence. Its warps take 16 keys at
// a time on the tensor cores. Long sequences are split over blocks, and the last to finish joins the results.
#include "paged.cuh"

constexpr int BLOCKS_PER_KEY_HEAD = QUERY_HEADS / KEY_HEADS / HEADS;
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
    float weighted[WARPS][HEADS][DIM];
  };
  Element rotated[HEADS + 2][DIM];  // the queries, then the new key and value
  float top[WARPS + 1][HEADS], sum[WARPS + 1][HEADS];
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

// A bit for each of the 16 keys from `first`.
DEVICE u32 visible_keys(const Stretch& stretch, int first) {
  return (1u << least(16, stretch.end - first)) - (1u << most(0, stretch.oldest - first));
}

// Lane (g, t) holds head g, and in `weighted[c][j][i]` its dimension 64c + 16t + 8i + j.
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
  softmax.sum *= decay;
#pragma unroll
  for (int i = 0; i < 4; i++) softmax.sum += scores[i] = visible >> key_of(i) & 1 ? __expf(scores[i] - top) : 0.f;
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
  if (g >= HEADS) return;
  if (t == 0) shared.top[warp][g] = softmax.top, shared.sum[warp][g] = sum;
#pragma unroll
  for (int i = 0; i < VALUE_CHUNKS * 16; i++)
    if (int d = i / 16 * 64 + t * 16 + i % 16; d < DIM)
      shared.weighted[warp][g][d] = softmax.weighted[i / 16][i % 8][i % 16 / 8];
}

// Adds up the blocks' results for each head, always in the same order.
DEVICE void join_splits(const float* partials, const Element* queries, Element* out, int splits) {
#pragma unroll 1
  for (int i = threadIdx.x; i < HEADS * DIM; i += THREADS) {
    const float* parts = partials + i / DIM * SPLITS * (DIM + 2);
    float top = LOWEST, sum = 0.f, weighted = 0.f;
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
      const float* part = parts + split * (DIM + 2);
      float part_top = __ldcg(part + DIM), new_top = fmaxf(top, part_top);
      float decay = __expf(top - new_top), share = __expf(part_top - new_top);
      sum = sum * decay + __ldcg(part + DIM + 1) * share;
      weighted = weighted * decay + __ldcg(part + i % DIM) * share;
      top = new_top;
    }
    out[i] = to_element(gated(weighted / sum, queries + i / DIM * QUERY_PITCH + i % DIM));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  let_next_kernel_start();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.y, split = blockIdx.z;
  int key_head = blockIdx.x / BLOCKS_PER_KEY_HEAD, first_head = blockIdx.x * HEADS;

  // The split depends on the sequence's length alone, so its pages change neither the time nor the bits.
  const int* pages = p.pages + p.first_pages[row];
  int length = p.indices[row], oldest = most(0, length + 1 - p.window), aligned = oldest / 16 * 16;
  int splits = least(SPLITS, most(1, ceil_div(length - aligned, SPLIT_KEYS)));
  if (split >= splits) return;
  int share = ceil_div(ceil_div(length - aligned, splits), 16) * 16, begin = aligned + split * share;
  Stretch stretch = {pages, key_head, begin + warp * 16, oldest, least(begin + share, length)};
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) fetch_tile(p, shared.tiles[warp][stage], stretch, stage);
  i64 own_offset = offset_of(p, key_head, pages[length / PAGE], length);
  Angles angles = angles_of(p, row);

  await_earlier_kernels();
  const Element* queries = p.qkv + i64(row) * QKV;
  const Element* new_key = CACHED_PARTS ? queries + key_column(key_head) : p.keys + own_offset;
  const Element* new_value = CACHED_PARTS ? queries + value_column(key_head) : p.values + own_offset;
  queries += first_head * QUERY_PITCH;
  Head heads[ceil_div(HEADS + 2, WARPS)];
#pragma unroll
  for (int i = 0, head = warp; i < ceil_div(HEADS + 2, WARPS); i++, head += WARPS)
    heads[i] = load_head(head < HEADS ? queries + head * QUERY_PITCH : head == HEADS ? new_key : new_value);
#pragma unroll
  for (int i = 0, head = warp; i < ceil_div(HEADS + 2, WARPS); i++, head += WARPS) {
    if (head >= HEADS + 2) continue;
    if (head >= HEADS && !CACHED_PARTS) store_scaled(heads[i], 1.f, shared.rotated[head]);
    else if (head > HEADS) store_value(p, heads[i], shared.rotated[head]);
    else
      store_rotated(p, heads[i], head < HEADS ? p.query_gain : p.key_gain, angles, head < HEADS ? angles.boost : 1.f,
                    shared.rotated[head]);
  }
  __syncthreads();

  if (int d = threadIdx.x * 8; CACHED_PARTS && d < DIM && split == 0 && blockIdx.x % BLOCKS_PER_KEY_HEAD == 0) {
    store<true>(p.keys + own_offset + d, load<8, true>(&shared.rotated[HEADS][d], 8), 8);
    store<true>(p.values + own_offset + d, load<8, true>(&shared.rotated[HEADS + 1][d], 8), 8);
  }
  for (int head = warp; head < HEADS; head += WARPS) {
    float product = 0.f;
    for (int d = lane; d < DIM; d += 32)
      product += to_float(shared.rotated[head][d]) * to_float(shared.rotated[HEADS][d]);
    product = sum_lanes(product);
    if (lane == 0)
      shared.top[WARPS][head] = split ? LOWEST : score_of(p, product), shared.sum[WARPS][head] = split == 0;
  }

  Octet query[KEY_CHUNKS];
#pragma unroll
  for (int c = 0; c < KEY_CHUNKS; c++) {
    int d = c * 32 + lane % 4 * 8;
    query[c] = load<8, true>(&shared.rotated[least(lane / 4, HEADS - 1)][d], DIM - d);
  }
  Softmax softmax;
#pragma unroll 1
  for (int turn = 0, first = stretch.first; first < stretch.end; turn++, first += STRIDE) {
    Tile& tile = shared.tiles[warp][u32(turn) % STAGES];
    await_copies<STAGES - 1>();
    __syncwarp();
    absorb(p, softmax, tile, visible_keys(stretch, first), query);
    __syncwarp();
    fetch_tile(p, tile, stretch, turn + STAGES);
  }
  __syncthreads();  // the results take the tiles' place
  publish(softmax, shared);
  __syncthreads();

  Element* out = p.out + (i64(row) * QUERY_HEADS + first_head) * DIM;
  float* partials = p.partials + (i64(row) * QUERY_HEADS + first_head) * SPLITS * (DIM + 2);
#pragma unroll 1
  for (int i = threadIdx.x; i < HEADS * DIM; i += THREADS) {
    int head = i / DIM, d = i % DIM;
    float top = LOWEST, sum = 0.f, weighted = 0.f;
#pragma unroll
    for (int part = 0; part <= WARPS; part++) top = fmaxf(top, shared.top[part][head]);
#pragma unroll
    for (int part = 0; part <= WARPS; part++) {
      float share = __expf(shared.top[part][head] - top);
      sum += share * shared.sum[part][head];
      weighted += share * (part < WARPS ? shared.weighted[part % WARPS][head][d]
                           : split      ? 0.f
                                        : to_float(shared.rotated[HEADS + 1][d]));
    }
    if (splits == 1) {
      out[i] = to_element(gated(weighted / sum, queries + head * QUERY_PITCH + d));
    } else {
      float* part = partials + (head * SPLITS + split) * (DIM + 2);
      part[d] = weighted;
      if (d == 0) part[DIM] = top, part[DIM + 1] = sum;
    }
  }
  if (splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) {
    int* counter = p.counters + row * gridDim.x + blockIdx.x;
    __threadfence();
    shared.is_last = atomicAdd(counter, 1) == splits - 1;
    __threadfence();
    if (shared.is_last) *counter = 0;
  }
  __syncthreads();
  if (shared.is_last) join_splits(partials, queries, out, splits);
}
