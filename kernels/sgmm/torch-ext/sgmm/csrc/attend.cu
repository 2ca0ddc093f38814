// attend: for one new token a row, the head norms, the rotary embedding, the cache write and attention.
//
// A block takes the HEADS query heads that share a key head, and a stretch of the cache's filled part. Its warps take
// 16 keys at a time on the tensor cores. Long caches are split over blocks, and the last to finish joins the results.
#include "common.cuh"

struct Args {
  const Element* qkv;  // [rows, (QUERY_HEADS + 2 * KEY_HEADS) * DIM]
  Element* keys;       // [rows, KEY_HEADS, capacity, DIM]
  Element* values;
  const bool* mask;        // [rows, capacity]
  const i64* length;       // the filled slots, and so the new token's slot
  const i64* positions;    // [rows]
  const float* frequency;  // [DIM / 2]
  const Element* query_gain;  // [DIM], if HEAD_NORM
  const Element* key_gain;
  Element* out;     // [rows, QUERY_HEADS * DIM]
  float* partials;  // [rows, QUERY_HEADS, SPLITS, DIM + 2]
  int* counters;    // [rows, gridDim.x], zero before and after
  int capacity, window;
  float scale, rotary_scale, eps;
};

constexpr int WARPS = THREADS / 32;
constexpr int BLOCKS_PER_KEY_HEAD = QUERY_HEADS / KEY_HEADS / HEADS;
constexpr int KEY_CHUNKS = ceil_div(DIM, 32), VALUE_CHUNKS = ceil_div(DIM, 64), TURNS = ceil_div(DIM / 2, 32);

// A softmax over a part of the keys: the highest score, the sum of exp(score - top), and the values weighted by those.
// There is one for each warp, and a last one for the new token.
struct Shared {
  Element rotated[HEADS + 1][DIM];  // the queries, then the new key
  float weighted[WARPS + 1][HEADS][DIM], top[WARPS + 1][HEADS], sum[WARPS + 1][HEADS];
  bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attend.py must allow for the whole of Shared");

// A lane's share of 16 keys and values, laid out as the two products need them.
struct Tile {
  Octet keys[2][KEY_CHUNKS], values[4][VALUE_CHUNKS];
  bool visible[4];
};

DEVICE Tile load_tile(const Element* keys, const Element* values, const bool* mask, int first, int end) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Tile tile;
#pragma unroll
  for (int i = 0; i < 2 * KEY_CHUNKS; i++) {
    int slot = first + i / KEY_CHUNKS * 8 + g, d = i % KEY_CHUNKS * 32 + t * 8;
    tile.keys[i / KEY_CHUNKS][i % KEY_CHUNKS] = load<8, true, FRESH>(keys + i64(slot) * DIM + d, slot < end ? DIM - d : 0);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int slot = first + i / 2 * 8 + 2 * t + i % 2;
    tile.visible[i] = slot < end && mask[slot];
#pragma unroll
    for (int c = 0; c < VALUE_CHUNKS; c++)
      tile.values[i][c] = load<8, true, FRESH>(values + i64(slot) * DIM + c * 64 + g * 8, slot < end ? DIM - c * 64 - g * 8 : 0);
  }
  return tile;
}

// Lane (g, t) holds head g, and in `weighted[c][j][i]` its dimension 64c + 16t + 8i + j.
struct Softmax {
  float top = LOWEST, sum = 0.f, weighted[VALUE_CHUNKS][8][2] = {};
};

DEVICE void absorb(Softmax& softmax, const Tile& tile, const Shared& shared, float scale) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float products[2][4] = {};
#pragma unroll
  for (int c = 0; c < KEY_CHUNKS; c++) {
    Octet query = load<8, true>(&shared.rotated[least(g, HEADS - 1)][c * 32 + t * 8], DIM - c * 32 - t * 8);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int k = i / 2 * 2;
      const u32* key = tile.keys[i % 2][c].words;
      mma(products[i % 2], query.words[k], 0, query.words[k + 1], 0, key[k], key[k + 1]);
    }
  }
  float scores[4], top = softmax.top;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    scores[i] = tile.visible[i] ? products[i / 2][i % 2] * scale : LOWEST;
    top = fmaxf(top, scores[i]);
  }
  top = max_lanes<4>(top);
  float decay = __expf(softmax.top - top);
  softmax.top = top;
  softmax.sum *= decay;
#pragma unroll
  for (int i = 0; i < 4; i++) softmax.sum += scores[i] = tile.visible[i] ? __expf(scores[i] - top) : 0.f;
  u32 near = round_pair(scores[0], scores[1]), far = round_pair(scores[2], scores[3]);
#pragma unroll
  for (int c = 0; c < VALUE_CHUNKS; c++)
#pragma unroll
    for (int j = 0; j < 8; j++) {
      u32 halves = j % 2 ? 0x7632 : 0x5410;
      float added[4] = {};
      mma(added, near, 0, far, 0, __byte_perm(tile.values[0][c].words[j / 2], tile.values[1][c].words[j / 2], halves),
          __byte_perm(tile.values[2][c].words[j / 2], tile.values[3][c].words[j / 2], halves));
#pragma unroll
      for (int i = 0; i < 2; i++) softmax.weighted[c][j][i] = softmax.weighted[c][j][i] * decay + added[i];
    }
}

DEVICE void publish(const Softmax& softmax, Shared& shared) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float sum = sum_lanes<4>(softmax.sum);
  if (g >= HEADS) return;
  if (t == 0) shared.top[warp][g] = softmax.top, shared.sum[warp][g] = sum;
#pragma unroll
  for (int i = 0; i < VALUE_CHUNKS * 16; i++)
    if (int d = i / 16 * 64 + t * 16 + i % 16; d < DIM) shared.weighted[warp][g][d] = softmax.weighted[i / 16][i % 8][i % 16 / 8];
}

// One warp norms a head and turns each pair of dimensions (d, d + DIM / 2) by its angle.
DEVICE void rotate(const Element* from, const Element* gain, float eps, const float* cosine, const float* sine, Element* to) {
  float low[TURNS] = {}, high[TURNS] = {}, squares = 0.f;
#pragma unroll
  for (int i = 0; i < TURNS; i++)
    if (int d = threadIdx.x % 32 + i * 32; d < DIM / 2) {
      low[i] = to_float(read_fresh(from + d)), high[i] = to_float(read_fresh(from + d + DIM / 2));
      squares += low[i] * low[i] + high[i] * high[i];
    }
  float inverse_rms = HEAD_NORM ? rsqrtf(sum_lanes(squares) / DIM + eps) : 1.f;
#pragma unroll
  for (int i = 0; i < TURNS; i++)
    if (int d = threadIdx.x % 32 + i * 32; d < DIM / 2) {
      if constexpr (HEAD_NORM) low[i] *= inverse_rms * to_float(gain[d]), high[i] *= inverse_rms * to_float(gain[d + DIM / 2]);
      to[d] = to_element(low[i] * cosine[i] - high[i] * sine[i]);
      to[d + DIM / 2] = to_element(high[i] * cosine[i] + low[i] * sine[i]);
    }
}

// Adds up the blocks' results for each head, always in the same order.
DEVICE void join_splits(const float* partials, Element* out, int splits) {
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
    out[i] = to_element(weighted / sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attend(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  let_next_kernel_start();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.y, split = blockIdx.z;
  int key_head = blockIdx.x / BLOCKS_PER_KEY_HEAD, first_head = blockIdx.x * HEADS;

  // The split depends on the filled length alone, so the cache's capacity changes neither the time nor the bits.
  int length = *p.length, oldest = most(0, length + 1 - p.window);
  int splits = least(SPLITS, most(1, ceil_div(length - oldest, SPLIT_KEYS)));
  if (split >= splits || length >= p.capacity) return;
  int stretch = ceil_div(ceil_div(length - oldest, splits), 16) * 16;
  int begin = oldest + split * stretch, end = least(begin + stretch, length);

  i64 head_offset = (i64(row) * KEY_HEADS + key_head) * p.capacity * DIM;
  Element *keys = p.keys + head_offset, *values = p.values + head_offset;
  const bool* mask = p.mask + i64(row) * p.capacity;
  for (int i = (begin + 16 * WARPS) * DIM + threadIdx.x * 32; i < least(end, begin + PREFETCH_KEYS) * DIM; i += THREADS * 32)
    prefetch_to_l2(keys + i), prefetch_to_l2(values + i);
  float cosine[TURNS], sine[TURNS];
#pragma unroll
  for (int i = 0; i < TURNS; i++) {
    sincosf(float(p.positions[row]) * p.frequency[least(lane + i * 32, DIM / 2 - 1)], &sine[i], &cosine[i]);
    sine[i] *= p.rotary_scale, cosine[i] *= p.rotary_scale;
  }
  Tile tile = load_tile(keys, values, mask, begin + warp * 16, end);

  await_earlier_kernels();
  const Element* queries = p.qkv + i64(row) * (QUERY_HEADS + 2 * KEY_HEADS) * DIM;
  const Element *new_key = queries + (QUERY_HEADS + key_head) * DIM, *new_value = new_key + KEY_HEADS * DIM;
  static_assert(DIM <= THREADS);
  Element value = threadIdx.x < DIM ? read_fresh(new_value + threadIdx.x) : Element{};
  for (int head = warp; head <= HEADS; head += WARPS)
    rotate(head < HEADS ? queries + (first_head + head) * DIM : new_key, head < HEADS ? p.query_gain : p.key_gain, p.eps,
           cosine, sine, shared.rotated[head]);
  __syncthreads();

  if (threadIdx.x < DIM) {
    for (int head = 0; head < HEADS; head++) shared.weighted[WARPS][head][threadIdx.x] = split ? 0.f : to_float(value);
    if (split == 0 && blockIdx.x % BLOCKS_PER_KEY_HEAD == 0) {
      keys[i64(length) * DIM + threadIdx.x] = shared.rotated[HEADS][threadIdx.x];
      values[i64(length) * DIM + threadIdx.x] = value;
    }
  }
  for (int head = warp; head < HEADS; head += WARPS) {
    float product = 0.f;
    for (int d = lane; d < DIM; d += 32) product += to_float(shared.rotated[head][d]) * to_float(shared.rotated[HEADS][d]);
    product = sum_lanes(product);
    if (lane == 0) shared.top[WARPS][head] = split ? LOWEST : product * p.scale, shared.sum[WARPS][head] = split == 0;
  }

  Softmax softmax;
#pragma unroll 1
  for (int first = begin + warp * 16; first < end;) {
    absorb(softmax, tile, shared, p.scale);
    first += 16 * WARPS;
    if (first < end) tile = load_tile(keys, values, mask, first, end);
  }
  publish(softmax, shared);
  __syncthreads();

  Element* out = p.out + (i64(row) * QUERY_HEADS + first_head) * DIM;
  float* partials = p.partials + (i64(row) * QUERY_HEADS + first_head) * SPLITS * (DIM + 2);
  for (int i = threadIdx.x; i < HEADS * DIM; i += THREADS) {
    int head = i / DIM, d = i % DIM;
    float top = LOWEST, sum = 0.f, weighted = 0.f;
#pragma unroll
    for (int part = 0; part <= WARPS; part++) top = fmaxf(top, shared.top[part][head]);
#pragma unroll
    for (int part = 0; part <= WARPS; part++) {
      float share = __expf(shared.top[part][head] - top);
      sum += share * shared.sum[part][head];
      weighted += share * shared.weighted[part][head][d];
    }
    if (splits == 1) {
      out[i] = to_element(weighted / sum);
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
  if (shared.is_last) join_splits(partials, out, splits);
}
