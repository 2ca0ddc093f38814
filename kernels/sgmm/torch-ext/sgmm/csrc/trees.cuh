// What the kernels that guess share. trees.py defines the macros, and describes the table and a tree.
#pragma once
#include "keys.cuh"

constexpr int CONTEXTS = 4, KEPT = 8, MOST_NODES = 64, MOST_TEXTS = 8;

struct Text {
  int* tokens;  // their number, then each
  u64 origin;
  int assumed;  // the length for which the step's indices and positions were written
  int longest;  // the text never grows past this
  int guesses;
};

struct Args {
  Text texts[MOST_TEXTS];
  u64* keys;                // [CONTEXTS, entries]: the hash of the context that an entry is for
  int* successors;          // [CONTEXTS, entries, KEPT], the likeliest first
  float* chances;           // the same shape
  int* trees;               // [texts, 2, nodes]: tokens, and parents
  u64* hashes;              // [texts, nodes, CONTEXTS]: of each node's contexts
  i64 *tokens, *positions;  // [texts, size], as are the next three: the step's
  int* indices;
  u64* hidden;
  const i64* picks;
  const int* likeliest;  // [texts, size, KEPT]
  const float* likelihoods;
  int* paths;  // [texts, size]: the accepted node of each depth, then zeros
  int count, entries, nodes, size, longest_match, branches;
  float trust[CONTEXTS], copying[8], staying;
};

DEVICE i64 entry_of(const Args& p, int context, u64 hash) {
  return i64(context) * p.entries + (hash >> 32 & (p.entries - 1));
}
