// grow_trees: the likeliest ways in which a text goes on, as a tree of guesses. A block takes a text.
//
// All threads look for the text's ending in the text itself. One warp then adds the likeliest candidate, node by node.
// Each node brings 32 candidates: eight successors for each of its contexts, of which the last gives way to the copy.
#include "trees.cuh"

struct Node {
  int last[CONTEXTS];          // its token, and those before it
  int depth, matched, source;  // it ends a match of so many tokens, which goes on at `source`
  float chance;
  u64 ancestors;
};

struct Shared {
  Node nodes[MOST_NODES];
  float chances[MOST_NODES][32], shares[32];
  int candidates[MOST_NODES][32];
  u64 keys[THREADS / 32];
};

DEVICE u64 hash_of(u64 origin, const Node& node, int context) {
  for (int i = 0; i <= context; i++) origin = (origin ^ origin >> 29 ^ u32(node.last[i])) * 0x9e3779b97f4a7c15ull;
  return origin | 1;
}

// The longest and then the latest, as its length and the place after it.
DEVICE u64 find_match(const Args& p, Shared& shared, const int* text, int length) {
  u64 best = 0;
  for (int end = 1 + threadIdx.x; end < length; end += THREADS) {
    int matched = 0;
    while (matched < least(end, p.longest_match) && text[end - 1 - matched] == text[length - 1 - matched]) matched++;
    best = (u64(matched) << 32 | end) > best ? u64(matched) << 32 | end : best;
  }
  return highest_of_block(best, shared.keys);
}

// A longer context takes its `trust` of what the still longer ones have left.
DEVICE void list_candidates(const Args& p, Shared& shared, const Text& text, int length, int index, bool wanted) {
  const Node& node = shared.nodes[index];
  int lane = threadIdx.x, context = lane / KEPT;
  u64 hash = hash_of(text.origin, node, context);
  i64 entry = entry_of(p, context, hash);
  int token = p.successors[entry * KEPT + lane % KEPT];
  float share = p.chances[entry * KEPT + lane % KEPT] * p.trust[context];
  u32 known = __ballot_sync(ALL_LANES, p.keys[entry] == hash);
  if (lane % KEPT == 0) p.hashes[(blockIdx.x * p.nodes + index) * CONTEXTS + context] = hash;
  for (int longer = context + 1; longer < CONTEXTS; longer++)
    share *= known >> longer * KEPT & 1 ? 1.f - p.trust[longer] : 1.f;
  bool copies = node.matched && node.source < length;
  if (lane == 31)
    token = copies ? text.tokens[1 + node.source] : -1, share = copies ? p.copying[least(node.matched, 8) - 1] : 0.f;
  else if (!(known >> lane & 1)) token = -1, share = 0.f;
  shared.candidates[index][lane] = token, shared.shares[lane] = share;
  __syncwarp();
  float sum = 0.f;
  bool is_last = true;
#pragma unroll
  for (int other = 0; other < 32; other++)
    if (shared.candidates[index][other] == token)
      sum += shared.shares[other] * (other == 31 ? 1.f - sum : 1.f), is_last &= other <= lane;
  shared.chances[index][lane] = wanted && is_last && token >= 0 ? node.chance * sum : 0.f;
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS) grow_trees(const BY_CONST_REFERENCE Args p) {
  __shared__ Shared shared;
  const Text& text = p.texts[blockIdx.x];
  int length = text.tokens[0], lane = threadIdx.x, count = 1;
  u64 match = find_match(p, shared, text.tokens + 1, length);
  if (threadIdx.x >= 32) return;
  int *tokens = p.trees + blockIdx.x * 2 * p.nodes, *parents = tokens + p.nodes;
  if (lane == 0) {
    shared.nodes[0] = {{}, 0, int(match >> 32), int(u32(match)), 1.f, 1};
    for (int i = 0; i < CONTEXTS; i++) shared.nodes[0].last[i] = i < length ? text.tokens[length - i] : -1;
    tokens[0] = text.tokens[length], parents[0] = -1;
  }
#pragma unroll 1
  for (;; count++) {
    __syncwarp();
    list_candidates(p, shared, text, length, count - 1, length + shared.nodes[count - 1].depth + 2 <= text.longest);
    u64 best = 0;
    for (int index = p.branches ? 0 : count - 1; index < count; index++)
      if (u64 key = key_of(shared.chances[index][lane], ~(index * 32 + lane)); key > best) best = key;
    best = highest_of_lanes(best);
    if (count > least(text.guesses, p.nodes - 1) || !(logit_of(best) > 0.f)) break;
    if (int parent = ~u32(best) / 32; lane == ~u32(best) % 32) {
      Node from = shared.nodes[parent];
      int token = shared.candidates[parent][lane], matched = lane == 31 ? from.matched + 1 : 0;
      shared.nodes[count] = {{token, from.last[0], from.last[1], from.last[2]},
                             from.depth + 1,
                             matched,
                             from.source + 1,
                             logit_of(best),
                             from.ancestors | 1ull << count};
      shared.chances[parent][lane] = 0.f, tokens[count] = token, parents[count] = parent;
    }
  }

  int first = blockIdx.x * p.size, advance = length - text.assumed;
  i64 position = p.positions[first] + least(length, text.longest - 1) - text.assumed;
  __syncwarp();
  for (int index = lane; index < p.nodes; index += 32) {
    if (index >= count) tokens[index] = 0, parents[index] = -1;
    if (index >= p.size) continue;
    const Node& node = shared.nodes[index < count ? index : 0];
    u64 hidden = 0;
    for (int k = 0; k < index; k++) hidden |= (~node.ancestors >> (index - 1 - k) & 1) << k;
    p.tokens[first + index] = node.last[0], p.positions[first + index] = position + node.depth;
    p.indices[first + index] += advance;
    if (p.hidden) p.hidden[first + index] = hidden;
  }
}
