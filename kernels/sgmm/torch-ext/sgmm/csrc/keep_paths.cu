// keep_paths: moves the keys and values of each tree's accepted nodes to the places right after its root.
//
// A block takes one layer of one tree. A node lies no earlier than its new place, so the moves go from first to last.
#include "common.cuh"

struct Args {
  const i64* layers;  // [5, gridDim.x], as trees.py describes it
  const int* pages;
  const int* first_pages[2];  // [trees, size]: for the layers without a window, and with one
  const int* indices;         // [trees, size]
  const int* paths;           // [trees, size]: the accepted node of each depth, then zeros
  int size, page;
};

extern "C" __global__ void __launch_bounds__(THREADS) keep_paths(const BY_CONST_REFERENCE Args p) {
  const i64* layer = p.layers + blockIdx.x;
  int first = blockIdx.y * p.size, units = layer[2 * gridDim.x] / sizeof(UNIT), slides = layer[3 * gridDim.x] > 0;
  const int* pages = p.pages + p.first_pages[slides][first];
  auto place_of = [&](int node) {
    int index = p.indices[first] + node;
    return reinterpret_cast<UNIT*>(layer[0]) + (i64(pages[index / p.page]) * p.page + index % p.page) * units;
  };
  for (int depth = 1; depth < p.size && p.paths[first + depth]; depth++) {
    UNIT *from = place_of(p.paths[first + depth]), *to = place_of(depth);
    for (int i = threadIdx.x; from != to && i < layer[gridDim.x] * units; i += THREADS) {
      i64 at = i64(i / units) * layer[4 * gridDim.x] * units + i % units;
      to[at] = from[at];
    }
  }
}
