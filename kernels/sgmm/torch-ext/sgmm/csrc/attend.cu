// attend: for one new token a row, the head norms, the rotary embedding, the cache write and attention.
//
// A block takes the HEADS query heads that share a key head, and a stretch of the cache's filled part. Its warps take
// 16 keys at a time on the tensor cores. Long caches are split over blocks, and the last to finish joins the results.
#include "common.cuh"

struct Args {
  const Element* qkv;  // [rows, (QUERY_HEADS + 2 * KEY_HEADS) * DIM]
  Element* keys;       // [rows, KEY_HEADS, capacity, DIM]
  Element* values;
  const bool* mask;           // [rows, capacity]
  const i64* length;          // the filled slots, and so the new token's slot
  const i64* positions;       // [rows]
  const float* frequency;     // [DIM / 2]
  const Element* query_gain;  // [DIM], if HEAD_NORM
  const Element* key_gain;
  Element* out;     // [rows, QUERY_HEADS * DIM]
  float* partials;  // [rows, QUERY_HEADS, SPLITS, DIM + 2]
  int* counters;    // [rows, gridDim.x], zero before and after
  int capacity, window;
  float scale, rotary_scale, eps;
};

constexpr double TWO_PI = 6.283185307179586;
constexpr int WARPS = THREADS / 32;
constexpr int BLOCKS_PER_KEY_HEAD = QUERY_HEADS / KEY_HEADS / HEADS;
constexpr int KEY_CHUNKS = ceil_div(DIM, 32), VALUE_CHUNKS = ceil_div(DIM, 64), TURNS = ceil_div(DIM / 2, 32);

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
  Element rotated[HEADS + 1][DIM];  // the queries, then the new key
  float new_value[DIM], top[WARPS + 1][HEADS], sum[WARPS + 1][HEADS];
  bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attend.py must allow for the whole of Shared");

DEVICE void fetch_tile(Tile& tile, const Element* keys, const Element* values, int first, int end) {
  if (first < end) {
#pragma unroll
    for (int pass = 0; pass < ceil_div(2 * DIM, 32); pass++) {
      int i = pass * 32 + threadIdx.x % 32, slot = i / (DIM / 8), d = i % (DIM / 8) * 8;
      if (DIM % 16 && slot >= 16) break;
      copy_async(&tile.keys[slot][d], keys + i64(first) * DIM + i * 8, first + slot < end);
      copy_async(&tile.values[slot][d], values + i64(first) * DIM + i * 8, first + slot < end);
    }
  }
  commit_copies();
}

// A bit for each of the 16 keys from `first`.
DEVICE u32 visible_keys(const bool* mask, int first, int end) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) bits |= u32(mask[most(0, least(first + i, end - 1))] & (first + i < end)) << i;
  return bits;
}

// Lane (g, t) holds head g, and in `weighted[c][j][i]` its dimension 64c + 16t + 8i + j.
struct Softmax {
  float top = LOWEST, sum = 0.f, weighted[VALUE_CHUNKS][8][2] = {};
};

DEVICE void absorb(Softmax& softmax, const Tile& tile, u32 visible, const Octet (&query)[KEY_CHUNKS], float scale) {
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
    scores[i] = visible >> key_of(i) & 1 ? products[i / 2][i % 2] * scale : LOWEST;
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

// One warp norms a head and turns each pair of dimensions (d, d + DIM / 2) by its angle.
DEVICE void rotate(const Element* from, const Element* gain, float eps, const float* cosine, const float* sine,
                   Element* to) {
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
      if constexpr (HEAD_NORM)
        low[i] *= inverse_rms * to_float(gain[d]), high[i] *= inverse_rms * to_float(gain[d + DIM / 2]);
      to[d] = to_element(low[i] * cosine[i] - high[i] * sine[i]);
      to[d + DIM / 2] = to_element(high[i] * cosine[i] + low[i] * sine[i]);
    }
}

// Adds up the blocks' results for each head, always in the same order.
DEVICE void join_splits(const float* partials, Element* out, int splits) {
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
    out[i] = to_element(weighted / sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend(const BY_CONST_REFERENCE Args p) {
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
  constexpr int STRIDE = 16 * WARPS;
  int first = begin + warp * 16;
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++)
    fetch_tile(shared.tiles[warp][stage], keys, values, first + stage * STRIDE, end);
  u32 visible = visible_keys(mask, first + lane * STRIDE, end);  // a lane holds that of one of the next 32 tiles
  float cosine[TURNS], sine[TURNS];
#pragma unroll
  for (int i = 0; i < TURNS; i++) {
    double angle = float(p.positions[row]) * p.frequency[least(lane + i * 32, DIM / 2 - 1)];  // rounded as PyTorch does
    float small_angle = angle - rint(angle * (1 / TWO_PI)) * TWO_PI;
    sine[i] = __sinf(small_angle) * p.rotary_scale, cosine[i] = __cosf(small_angle) * p.rotary_scale;
  }

  await_earlier_kernels();
  const Element* queries = p.qkv + i64(row) * (QUERY_HEADS + 2 * KEY_HEADS) * DIM;
  const Element *new_key = queries + (QUERY_HEADS + key_head) * DIM, *new_value = new_key + KEY_HEADS * DIM;
  int own_dims = threadIdx.x * 8;
  Octet value = load<8, true, FRESH>(new_value + own_dims, DIM - own_dims);
  for (int head = warp; head <= HEADS; head += WARPS)
    rotate(head < HEADS ? queries + (first_head + head) * DIM : new_key, head < HEADS ? p.query_gain : p.key_gain,
           p.eps, cosine, sine, shared.rotated[head]);
  __syncthreads();

  if (own_dims < DIM) {
#pragma unroll
    for (int i = 0; i < 8; i++) shared.new_value[own_dims + i] = split ? 0.f : value[i];
    if (split == 0 && blockIdx.x % BLOCKS_PER_KEY_HEAD == 0) {
      store<true>(keys + i64(length) * DIM + own_dims, load<8, true>(&shared.rotated[HEADS][own_dims], 8), 8);
      store<true>(values + i64(length) * DIM + own_dims, value, 8);
    }
  }
  for (int head = warp; head < HEADS; head += WARPS) {
    float product = 0.f;
    for (int d = lane; d < DIM; d += 32)
      product += to_float(shared.rotated[head][d]) * to_float(shared.rotated[HEADS][d]);
    product = sum_lanes(product);
    if (lane == 0) shared.top[WARPS][head] = split ? LOWEST : product * p.scale, shared.sum[WARPS][head] = split == 0;
  }

  Octet query[KEY_CHUNKS];
#pragma unroll
  for (int c = 0; c < KEY_CHUNKS; c++) {
    int d = c * 32 + lane % 4 * 8;
    query[c] = load<8, true>(&shared.rotated[least(lane / 4, HEADS - 1)][d], DIM - d);
  }
  Softmax softmax;
#pragma unroll 1
  for (u32 turn = 0; first < end; turn++, first += STRIDE) {
    if (turn && turn % 32 == 0) visible = visible_keys(mask, first + lane * STRIDE, end);
    Tile& tile = shared.tiles[warp][turn % STAGES];
    await_copies<STAGES - 1>();
    __syncwarp();
    absorb(softmax, tile, __shfl_sync(ALL_LANES, visible, turn % 32), query, p.scale);
    __syncwarp();
    fetch_tile(tile, keys, values, first + STAGES * STRIDE, end);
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
      weighted += share * (part < WARPS ? shared.weighted[part % WARPS][head][d] : shared.new_value[d]);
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
