// pick_tokens: what Transformers' usual logits processors, its draw and its test for an end token do. A block takes a
// row.
//
// A token's key is its logit in a form that sorts, and then its index. Each cut is a key, which is found bit by bit.
// Where few tokens can pass the cuts, they are first listed in shared memory.
#include "common.cuh"

struct Args {
  float* logits;        // [rows, size]; overwritten
  const float* noise;   // [rows, size], exponential; null to take the likeliest token
  unsigned char* seen;  // [rows, size rounded up to 16], or null: the tokens that have the penalty. It gains the pick
  const i64* banned;    // [banned_count]
  const i64* ends;      // [end_count]
  const i64* pad;       // [1], with `ends`
  i64* tokens;          // [rows]
  bool* finished;       // [rows]; such a row gets `pad`
  int* mailbox;         // [rows, 2]: the token; and `finished`, plus 2 if the row has no probabilities
  int size, banned_count, end_count, top_k;
  float penalty, temperature, top_p, min_p;
};

constexpr int WARPS = THREADS / 32, BATCH = 4;
struct Shared {
  u64 listed[THREADS], keys[WARPS];
  float sums[2][WARPS];
  int count;
};

DEVICE u64 key_of(float logit, int index) {
  u32 bits = logit != logit ? 0x7fffffff : __float_as_uint(logit + 0.f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | u32(index);
}
DEVICE float logit_of(u64 key) { return __uint_as_float(key >> 63 ? u32(key >> 32) & 0x7fffffff : ~u32(key >> 32)); }

DEVICE u64 highest_of_lanes(u64 key) {
#pragma unroll
  for (int step = 16; step; step /= 2) {
    int lane = threadIdx.x % 32 ^ step;
    u64 other = u64(__shfl_sync(ALL_LANES, u32(key >> 32), lane)) << 32 | __shfl_sync(ALL_LANES, u32(key), lane);
    key = other > key ? other : key;
  }
  return key;
}

struct Block {
  Shared& shared;
  int turn;

  DEVICE float sum(float value) {
    float* sums = shared.sums[turn ^= 1];
    if (value = sum_lanes(value); threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    return sum_lanes(threadIdx.x % 32 < WARPS ? sums[threadIdx.x % 32] : 0.f);
  }
  DEVICE u64 highest(u64 key) {
    __syncthreads();
    if (key = highest_of_lanes(key); threadIdx.x % 32 == 0) shared.keys[threadIdx.x / 32] = key;
    __syncthreads();
    return highest_of_lanes(threadIdx.x % 32 < WARPS ? shared.keys[threadIdx.x % 32] : 0);
  }
  // The highest key from which on the tokens weigh `wanted`. Indices below `size` break ties.
  template <class Weigh>
  DEVICE u64 cut(float wanted, u32 size, Weigh weigh_from) {
    u64 found = 0;
#pragma unroll 1
    for (u64 bit = 1ull << 63; bit; bit /= 2)
      if ((bit >> 32 || bit < size) && sum(weigh_from(found | bit)) >= wanted) found |= bit;
    return found;
  }
};

template <class Use>
DEVICE void each_of_row(const float* row, int size, Use use) {
#pragma unroll 1
  for (int start = threadIdx.x * 4; start < size; start += BATCH * THREADS * 4) {
    Pack<float, 4> quads[BATCH];
#pragma unroll
    for (int u = 0, at = start; u < BATCH; u++, at += THREADS * 4) quads[u] = load<4, ALIGNED>(row + at, size - at);
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++)
      if (int at = start + i / 4 * THREADS * 4 + i % 4; at < size) use(quads[i / 4][i % 4], at);
  }
}

DEVICE void change_logits(const Args& p, float* row, const unsigned char* seen) {
  for (int start = threadIdx.x * 16; p.seen && start < p.size; start += THREADS * 16) {
    uint4 marks = *reinterpret_cast<const uint4*>(seen + start);
    for (int at = start; marks.x | marks.y | marks.z | marks.w && at < least(start + 16, p.size); at++)
      if (seen[at]) row[at] = row[at] < 0.f ? row[at] * p.penalty : row[at] * (1.f / p.penalty);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < p.banned_count; i += THREADS)
    if (u64(p.banned[i]) < u64(p.size)) row[p.banned[i]] = __uint_as_float(0xff800000u);
  __syncthreads();
}

// `own` is the highest key among this thread's tokens, and `top` the highest logit of all.
DEVICE int draw(const Args& p, Block& block, const float* row, u64 own, float top) {
  const float* noise = p.noise + i64(blockIdx.x) * p.size;
  auto weight_of = [&](float logit) { return expf((logit - top) / p.temperature); };
  bool has_k = p.top_k < p.size, has_p = p.top_p < 1.f,
       is_listed = (has_k || has_p) && (!has_k || p.top_k <= THREADS / 2);
  float total = 0.f;
  if (is_listed) {  // at least so many tokens reach the cut among the threads' highest
    u64 least_key = block.cut(has_k ? p.top_k : THREADS / 4, 0, [&](u64 from) { return float(own >= from); });
    float least_logit = logit_of(least_key), listed = 0.f;
    each_of_row(row, p.size, [&](float logit, int at) {
      total += has_k ? 0.f : weight_of(logit);
      if (logit < least_logit) return;
      listed += weight_of(logit);
      if (int place = atomicAdd(&block.shared.count, 1); place < THREADS)
        block.shared.listed[place] = key_of(logit, at);
    });
    total = block.sum(total), listed = block.sum(listed);
    is_listed = block.shared.count <= THREADS && listed >= p.top_p * total * 1.0001f;
  }
  if (is_listed) {  // in the order of their keys, so that sums don't depend on who came first
    u64 key = block.shared.listed[threadIdx.x];
    int place = 0;
    for (int other = 0; threadIdx.x < block.shared.count && other < block.shared.count; other++)
      place += block.shared.listed[other] < key;
    __syncthreads();
    if (threadIdx.x < block.shared.count) block.shared.listed[place] = key;
    __syncthreads();
  }
  auto sum_from = [&](u64 from, bool counts) {
    float sum = 0.f;
    auto add = [&](float logit, int at) { sum += key_of(logit, at) < from ? 0.f : counts ? 1.f : weight_of(logit); };
    if (!is_listed) each_of_row(row, p.size, add);
    else if (threadIdx.x < block.shared.count)
      add(logit_of(block.shared.listed[threadIdx.x]), u32(block.shared.listed[threadIdx.x]));
    return sum;
  };
  u64 cut = has_k ? block.cut(p.top_k, 0, [&](u64 from) { return sum_from(from, true); }) : 0;
  if (has_p) {
    total = has_k || !is_listed ? block.sum(sum_from(cut, false)) : total;
    cut = block.cut(fmaxf(p.top_p * total, 1e-30f), p.size,
                    [&](u64 from) { return sum_from(from > cut ? from : cut, false); });
  }
  u64 best = 0;
  auto consider = [&](float logit, int at) {
    float weight = weight_of(logit), value = noise[at];
    u64 key = key_of(logit, at) >= cut && weight >= p.min_p ? key_of(weight / value, ~at) : 0;
    best = key > best ? key : best;
  };
  if (!is_listed) each_of_row(row, p.size, consider);
  else if (threadIdx.x < block.shared.count)
    consider(logit_of(block.shared.listed[threadIdx.x]), u32(block.shared.listed[threadIdx.x]));
  return ~u32(block.highest(best));
}

extern "C" __global__ void __launch_bounds__(THREADS) pick_tokens(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
  Block block = {shared, 0};
  float* row = p.logits + i64(blockIdx.x) * p.size;
  unsigned char* seen = p.seen + i64(blockIdx.x) * ceil_div(p.size, 16) * 16;
  if (threadIdx.x == 0) shared.count = 0;
  change_logits(p, row, seen);

  u64 own = 0;
  each_of_row(row, p.size, [&](float logit, int at) { own = key_of(logit, ~at) > own ? key_of(logit, ~at) : own; });
  u64 best = block.highest(own);
  float top = logit_of(best);
  bool is_valid = !p.noise || top - top == 0.f;
  i64 token = p.noise && is_valid ? draw(p, block, row, own, top) : ~u32(best);
  if (threadIdx.x) return;
  bool finished = p.finished[blockIdx.x];
  token = finished ? *p.pad : token;
  for (int i = 0; i < p.end_count; i++) finished |= token == p.ends[i];
  if (p.seen && u64(token) < u64(p.size)) seen[token] = 1;
  p.tokens[blockIdx.x] = token, p.finished[blockIdx.x] = finished;
  p.mailbox[2 * blockIdx.x] = token, p.mailbox[2 * blockIdx.x + 1] = finished + 2 * !is_valid;
}
