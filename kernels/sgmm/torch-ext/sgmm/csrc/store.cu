// store_tokens: norms and rotates each token's queries in place, and writes its key and value to the cache.
//
// A block takes one token, and each of its warps BATCH heads, whose loads are in flight together.
#include "paged.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) store_tokens(const BY_CONST_REFERENCE Args p) {
  constexpr int ROTATED = QUERY_HEADS + KEY_HEADS;
  let_next_kernel_start();
  int token = blockIdx.x, first = (blockIdx.y * WARPS + threadIdx.x / 32) * BATCH, index = p.indices[token];
  int page = p.pages[p.first_pages[token] + index / PAGE];
  Element* qkv = p.qkv + i64(token) * QKV;
  Angles angles = angles_of(p, token);
  await_earlier_kernels();

  Head heads[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; i++) heads[i] = load_head(qkv + least(first + i, ROTATED) * DIM);
  for (int i = (blockIdx.y * THREADS + threadIdx.x) * 8; i < KEY_HEADS * DIM; i += gridDim.y * THREADS * 8)
    store<true>(p.values + offset_of(p, i / DIM, page, index) + i % DIM,
                load<8, true, FRESH>(qkv + ROTATED * DIM + i, 8), 8);
#pragma unroll
  for (int i = 0; i < BATCH; i++) {
    int head = first + i;
    if (head < QUERY_HEADS) store_rotated(p, heads[i], p.query_gain, angles, qkv + head * DIM);
    else if (head < ROTATED)
      store_rotated(p, heads[i], p.key_gain, angles, p.keys + offset_of(p, head - QUERY_HEADS, page, index));
  }
}
