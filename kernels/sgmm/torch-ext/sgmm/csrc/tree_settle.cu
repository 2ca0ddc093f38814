// settle_trees: follows the picks through each tree, adds them to its text, and has the table learn from all nodes.
//
// One block does it all. Each entry of the table belongs to one warp, so the updates come in a fixed order: the
// accepted nodes last.
#include "trees.cuh"

constexpr int SHARES = THREADS / 32 / CONTEXTS;

struct Shared {
  u64 accepted[MOST_TEXTS], hashes[MOST_NODES][CONTEXTS];
  int tokens[MOST_NODES], parents[MOST_NODES], picks[MOST_NODES];
};

DEVICE u64 follow(const Args& p, const Shared& shared, int own) {
  int *text = p.texts[own].tokens, first = own * p.size, length = text[0], depth = 0;
  u64 accepted = 0;
  for (int node = 0, child; node < p.size; node = child) {
    int token = text[++length] = shared.picks[first + node];
    p.paths[first + depth++] = node, accepted |= 1ull << node;
    for (child = node + 1; child < p.size; child++)
      if (shared.tokens[first + child] == token && shared.parents[first + child] == node) break;
  }
  for (text[0] = length; depth < p.size; depth++) p.paths[first + depth] = 0;
  return accepted;
}

// Eight lanes hold the entry's successors, and the next eight the node's. A pick that a request's settings have made
// of an unlikely token takes the last place.
DEVICE void learn(const Args& p, int node, int pick, i64 entry, u64 hash) {
  int lane = threadIdx.x % 32, token = -1;
  float chance = 0.f;
  if (lane < KEPT) token = p.successors[entry * KEPT + lane], chance = p.chances[entry * KEPT + lane];
  else if (lane < 2 * KEPT)
    token = p.likeliest[node * KEPT + lane - KEPT], chance = p.likelihoods[node * KEPT + lane - KEPT];
  bool is_listed = __ballot_sync(ALL_LANES, lane >= KEPT && token == pick);
  if (!is_listed && lane == 2 * KEPT - 1) token = pick, chance = 0.25f;
  if (p.keys[entry] == hash) chance *= lane < KEPT ? p.staying : 1.f - p.staying;
  else if (lane < KEPT) token = -1, chance = 0.f;
  auto chance_of = [&](float own, int other) {
    return __uint_as_float(__shfl_sync(ALL_LANES, __float_as_uint(own), other));
  };
  float sum = chance;
#pragma unroll
  for (int i = 0; i < KEPT; i++) {
    int other = lane < KEPT ? KEPT + i : i;
    float more = chance_of(chance, other);
    if (int(__shfl_sync(ALL_LANES, token, other)) == token) sum = lane < KEPT ? sum + more : 0.f;
  }
  int place = 0;
#pragma unroll
  for (int other = 0; other < 2 * KEPT; other++) place += key_of(chance_of(sum, other), ~other) > key_of(sum, ~lane);
  if (lane < 2 * KEPT && place < KEPT)
    p.successors[entry * KEPT + place] = sum > 0.f ? token : -1, p.chances[entry * KEPT + place] = sum;
  if (lane == 0) p.keys[entry] = hash;
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS) settle_trees(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
  int all = p.count * p.size, context = threadIdx.x / 32 % CONTEXTS;
  for (int i = threadIdx.x; i < all * CONTEXTS; i += THREADS) {
    int node = i / CONTEXTS, own = node / p.size, index = node % p.size;
    shared.hashes[node][i % CONTEXTS] = p.hashes[(own * p.nodes + index) * CONTEXTS + i % CONTEXTS];
    if (const int* tree = p.trees + own * 2 * p.nodes + index; i % CONTEXTS == 0)
      shared.tokens[node] = tree[0], shared.parents[node] = tree[p.nodes], shared.picks[node] = p.picks[node];
  }
  __syncthreads();
  if (threadIdx.x < p.count) shared.accepted[threadIdx.x] = follow(p, shared, threadIdx.x);
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < 2 * all; turn++) {
    int node = turn < all ? turn : turn - all, index = node & (p.size - 1);
    u64 hash = shared.hashes[node][context];
    if ((hash >> 32) % SHARES != threadIdx.x / 32 / CONTEXTS || (index && shared.parents[node] < 0)) continue;
    if (bool accepted = shared.accepted[node / p.size] >> index & 1; accepted == (turn >= all))
      learn(p, node, accepted ? shared.picks[node] : -1, entry_of(p, context, hash), hash);
  }
}
