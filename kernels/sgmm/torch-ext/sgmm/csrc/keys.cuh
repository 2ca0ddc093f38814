// Finding the highest of some values. A key is a value in a form that sorts, and then an index.
#pragma once
#include "common.cuh"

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

DEVICE u64 highest_of_block(u64 key, u64 (&of_warps)[THREADS / 32]) {
  __syncthreads();
  if (key = highest_of_lanes(key); threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = key;
  __syncthreads();
  return highest_of_lanes(threadIdx.x % 32 < THREADS / 32 ? of_warps[threadIdx.x % 32] : 0);
}

// Calls `use(value, index, index % 4)`. A thread gets four neighbours of every 4 * THREADS.
template <bool VECTORS, class Use>
DEVICE void each_of_row(const float* row, int size, Use use) {
  constexpr int BATCH = 4;
#pragma unroll 1
  for (int start = threadIdx.x * 4; start < size; start += BATCH * THREADS * 4) {
    Pack<float, 4> quads[BATCH];
#pragma unroll
    for (int u = 0, at = start; u < BATCH; u++, at += THREADS * 4) quads[u] = load<4, VECTORS>(row + at, size - at);
#pragma unroll
    for (int i = 0; i < BATCH * 4; i++)
      if (int at = start + i / 4 * THREADS * 4 + i % 4; at < size) use(quads[i / 4][i % 4], at, i % 4);
  }
}
