// Stands in for the kernels' hopper.cuh. A product is done as soon as it starts.
#pragma once

inline u64 describe_matrix(const void* start, int panel_bytes) {
  return (static_cast<const char*>(start) - emulator::shared_memory) >> 4 | u64(panel_bytes >> 4) << 16;
}
inline char* align_for_panels(char* shared) { return shared; }

namespace emulator {
inline float element_of(u64 matrix, int row, int column) {
  u32 at = (matrix & 0x3fff) * 16 + column / 64 * (matrix >> 16 & 0x3fff) * 16 + row * 128 + column % 64 * 2;
  return widen(*reinterpret_cast<u16*>(shared_memory + (at ^ (at >> 7 & 7) << 4)));
}
inline int row_of(int sum) { return threadIdx.x % 32 / 4 + sum % 4 / 2 * 8; }
inline int column_of(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }
}  // namespace emulator

template <int N>
inline void start_product(float (&c)[N / 2], u64 a, u64 b, bool adds) {
  for (int i = 0; i < N / 2; i++) {
    c[i] = adds ? c[i] : 0.f;
    for (int k = 0; k < 16; k++)
      c[i] += emulator::element_of(a, threadIdx.x % 128 / 32 * 16 + emulator::row_of(i), k) *
              emulator::element_of(b, emulator::column_of(i), k);
  }
  emulator::sync_warp();
}

template <int N>
inline void start_product(float (&c)[N / 2], const u32 (&a)[4], u64 b) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 8; i++)
    emulator::tile_a[warp][g + i / 2 % 2 * 8][i / 4 * 8 + 2 * t + i % 2] = emulator::half_of(a[i / 2], i % 2);
  emulator::sync_warp();
  for (int i = 0; i < N / 2; i++)
    for (int k = 0; k < 16; k++)
      c[i] += emulator::tile_a[warp][emulator::row_of(i)][k] * emulator::element_of(b, k, emulator::column_of(i));
  emulator::sync_warp();
}

inline void begin_products() {}
inline void commit_products() {}
template <int PENDING>
inline void await_products() {}
template <class T, int N>
inline void settle(T (&)[N]) {}
inline void show_to_products() {}
template <int COUNT>
inline void keep_registers() {}
template <int COUNT>
inline void claim_registers() {}

template <int COUNT>
inline void wait_at(int id) {
  emulator::wait(emulator::block_barriers[id], COUNT);
}
template <int COUNT>
inline void pass_by(int id) {
  emulator::Barrier& barrier = emulator::block_barriers[id];
  if (++barrier.arrived == COUNT) barrier = {0, barrier.round + 1};
}
