// store_tokens: norms and rotates each token's queries in place, and writes its key and value to the cache.
//
// A block takes one token, and each of its warps BATCH heads, whose loads are in flight together.
#include "paged.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) store_tokens(const BY_CONST_REFERENCE Args given) {
  const Args p = at_home(given);
  constexpr int HEADS = QUERY_HEADS + (CACHED_PARTS ? 2 * KEY_HEADS : 0);
  let_next_kernel_start();
  int token = blockIdx.x, first = (blockIdx.y * WARPS + threadIdx.x / 32) * BATCH, index = p.indices[token];
  int page = p.pages[p.first_pages[token] + index / PAGE];
  Element* qkv = p.qkv + i64(token) * QKV;
  Angles angles = angles_of(p, token);
  await_earlier_kernels();

  Head heads[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; i++) {
    int head = first + i, other = head - QUERY_HEADS;
    if (head >= HEADS) continue;
    heads[i] = load_head(qkv + (other < 0           ? head * QUERY_PITCH
                                : other < KEY_HEADS ? key_column(other)
                                                    : value_column(other - KEY_HEADS)));
  }
#pragma unroll
  for (int i = 0; i < BATCH; i++) {
    int head = first + i, other = head - QUERY_HEADS;
    if (head >= HEADS) continue;
    if (other < 0) store_rotated(p, heads[i], p.query_gain, angles, angles.boost, qkv + head * QUERY_PITCH);
    else if (other < KEY_HEADS)
      store_rotated(p, heads[i], p.key_gain, angles, 1.f, p.keys + offset_of(p, other, page, index));
    else store_value(p, heads[i], p.values + offset_of(p, other - KEY_HEADS, page, index));
  }
}
