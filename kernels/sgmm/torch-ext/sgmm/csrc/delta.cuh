// What the kernels of Gated DeltaNet share. delta.py defines the macros.
//
// Each head has its own copy of the convolution's history, for the queries and keys too, so no two blocks write the
// same memory.
#pragma once
#include "common.cuh"

struct Args {
  const Element* x;       // [tokens, PITCH]: queries, keys and values; gates; update strengths; decay inputs
  const Element* taps;    // [2 * KEYS + VALUES, TAPS]
  const float* log_rate;  // [VALUE_HEADS]
  const float* bias;      // [VALUE_HEADS]
  const Element* gain;    // [VALUE_DIM]
  Element* histories;     // [states, VALUE_HEADS, CHANNELS, TAPS], the oldest input first
  float* matrices;        // [states, VALUE_HEADS, VALUE_DIM, KEY_DIM]
  const int* states;      // [tokens]: that of the token's sequence
  const int* indices;     // [tokens]: a sequence's token 0 starts from an empty state
  const int* runs;        // their number, then each one's first token and length
  Element* out;           // [tokens, VALUES]
  float eps;
};

constexpr int KEYS = KEY_HEADS * KEY_DIM, VALUES = VALUE_HEADS * VALUE_DIM, GATES = 2 * KEYS + VALUES;
constexpr int PITCH = GATES + VALUES + 2 * VALUE_HEADS;
constexpr int CHANNELS = 2 * KEY_DIM + VALUE_DIM;

// Where a head's channel lies among those of all heads.
DEVICE int column_of(int head, int channel) {
  if (channel >= 2 * KEY_DIM) return 2 * KEYS + head * VALUE_DIM + channel - 2 * KEY_DIM;
  return channel / KEY_DIM * KEYS + head / (VALUE_HEADS / KEY_HEADS) * KEY_DIM + channel % KEY_DIM;
}

DEVICE float log_decay_of(float rate, float pace) { return -rate * (pace > 20.f ? pace : log1pf(expf(pace))); }
