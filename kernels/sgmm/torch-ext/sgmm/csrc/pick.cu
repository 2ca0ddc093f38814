// pick_tokens: what Transformers' usual logits processors, its draw and its test for an end token do. A block takes a
// row. Or a lone block takes the rows of a tree: the root, and then each guess that proves right.
//
// Each cut is the key of a logit and its token, which is found bit by bit.
// Where few tokens can pass the cuts, they are first listed in shared memory.
#include "keys.cuh"

struct Args {
  float* logits;        // [rows, size]; overwritten
  const float* noise;   // [rows, size], exponential, in a tree by depth; null to take the likeliest token
  unsigned char* seen;  // [rows, size rounded up to 16], or null: the tokens that have the penalty. It gains the pick
  const i64* banned;    // [banned_count, 2]: a token, and the length of the text until which it is forbidden
  const i64* ends;      // [end_count]
  const i64* pad;       // [1], with `ends`
  i64* tokens;          // [rows]
  bool* finished;       // [rows]; such a row gets `pad`
  int* mailbox;         // [rows, 2]: the token; and `finished`, plus 2 if the row has no probabilities
  const int* tree;      // [2, pitch], or null: the tokens of `nodes` rows, and their parents
  int nodes, pitch, length, size, banned_count, end_count, top_k;
  float penalty, temperature, top_p, min_p;
};

constexpr int WARPS = THREADS / 32;
struct Shared {
  u64 listed[THREADS], keys[WARPS];
  float sums[2][WARPS];
  int count;
};

struct Block {
  Shared& shared;
  int turn;

  DEVICE float sum(float value) {
    float* sums = shared.sums[turn ^= 1];
    if (value = sum_lanes(value); threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    return sum_lanes(threadIdx.x % 32 < WARPS ? sums[threadIdx.x % 32] : 0.f);
  }
  DEVICE u64 highest(u64 key) { return highest_of_block(key, shared.keys); }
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

DEVICE void change_logits(const Args& p, float* row, const unsigned char* seen, int length) {
  for (int start = threadIdx.x * 16; p.seen && start < p.size; start += THREADS * 16) {
    uint4 marks = *reinterpret_cast<const uint4*>(seen + start);
    for (int at = start; marks.x | marks.y | marks.z | marks.w && at < least(start + 16, p.size); at++)
      if (seen[at]) row[at] = row[at] < 0.f ? row[at] * p.penalty : row[at] * (1.f / p.penalty);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < p.banned_count; i += THREADS)
    if (u64(p.banned[2 * i]) < u64(p.size) && length < p.banned[2 * i + 1])
      row[p.banned[2 * i]] = __uint_as_float(0xff800000u);
  __syncthreads();
}

// `own` is the highest key among this thread's tokens, and `top` the highest logit of all.
DEVICE int draw(const Args& p, Block& block, const float* row, const float* noise, u64 own, float top) {
  auto weight_of = [&](float logit) { return expf((logit - top) / p.temperature); };
  bool has_k = p.top_k < p.size, has_p = p.top_p < 1.f,
       is_listed = (has_k || has_p) && (!has_k || p.top_k <= THREADS / 2);
  float total = 0.f;
  if (is_listed) {  // at least so many tokens reach the cut among the threads' highest
    u64 least_key = block.cut(has_k ? p.top_k : THREADS / 4, 0, [&](u64 from) { return float(own >= from); });
    float least_logit = logit_of(least_key), listed = 0.f;
    each_of_row<ALIGNED>(row, p.size, [&](float logit, int at, int = 0) {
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
    auto add = [&](float logit, int at, int = 0) {
      sum += key_of(logit, at) < from ? 0.f : counts ? 1.f : weight_of(logit);
    };
    if (!is_listed) each_of_row<ALIGNED>(row, p.size, add);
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
  auto consider = [&](float logit, int at, int = 0) {
    float weight = weight_of(logit), value = noise[at];
    u64 key = key_of(logit, at) >= cut && weight >= p.min_p ? key_of(weight / value, ~at) : 0;
    best = key > best ? key : best;
  };
  if (!is_listed) each_of_row<ALIGNED>(row, p.size, consider);
  else if (threadIdx.x < block.shared.count)
    consider(logit_of(block.shared.listed[threadIdx.x]), u32(block.shared.listed[threadIdx.x]));
  return ~u32(block.highest(best));
}

// Returns -1 if a draw finds no probabilities.
DEVICE int pick(const Args& p, Block& block, float* row, const unsigned char* seen, int depth) {
  if (threadIdx.x == 0) block.shared.count = 0;
  change_logits(p, row, seen, p.length + depth);
  u64 own = 0;
  each_of_row<ALIGNED>(row, p.size,
                       [&](float logit, int at, int) { own = key_of(logit, ~at) > own ? key_of(logit, ~at) : own; });
  u64 best = block.highest(own);
  float top = logit_of(best);
  if (!p.noise) return ~u32(best);
  return top - top == 0.f ? draw(p, block, row, p.noise + i64(blockIdx.x + depth) * p.size, own, top) : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) pick_tokens(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
  Block block = {shared, 0};
  unsigned char* seen = p.seen + i64(blockIdx.x) * ceil_div(p.size, 16) * 16;
  bool finished = p.finished[blockIdx.x];
#pragma unroll 1
  for (int row = blockIdx.x, depth = 0;; depth++) {
    int picked = finished ? 0 : pick(p, block, p.logits + i64(row) * p.size, seen, depth);
    i64 token = finished ? *p.pad : most(picked, 0);
    for (int i = 0; i < p.end_count; i++) finished |= token == p.ends[i];
    if (threadIdx.x == 0) {
      if (p.seen && u64(token) < u64(p.size)) seen[token] = 1;
      p.tokens[row] = token, p.mailbox[2 * row] = token, p.mailbox[2 * row + 1] = finished + 2 * (picked < 0);
      if (finished) p.finished[blockIdx.x] = true;
    }
    int child = row + 1;
    while (child < p.nodes && (p.tree[child] != token || p.tree[p.pitch + child] != row)) child++;
    if (row = child; row >= p.nodes) break;
    __syncthreads();
  }
}
