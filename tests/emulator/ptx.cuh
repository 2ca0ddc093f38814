// Stands in for the kernels' ptx.cuh and for CUDA itself, so that a C++ compiler can run them on the CPU.
// Each thread is a coroutine, and blocks run one after another.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <setjmp.h>

#define DEVICE inline
#define BY_CONST_REFERENCE
#define __global__
#define __host__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __ldg __ldcg
#define __expf expf
#define __sinf sinf
#define __cosf cosf
#define __syncwarp emulator::sync_warp
#define __fdividef(a, b) ((a) / (b))

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct Index {
  u32 x, y, z;
};
static Index threadIdx, blockIdx, gridDim;

namespace emulator {
struct Copy {
  void* to;
  const void* from;
  int group;
};
struct Barrier {
  int arrived, round;
};
struct Thread {
  bool started, done;
  const int* awaited;
  int round, pending, groups;
  jmp_buf resume;
  Copy copies[512];
};

static Thread threads[THREADS];
static Barrier block_barriers[16], warp_barriers[THREADS / 32];
static jmp_buf scheduler;
static long progress;
static u32 exchange[THREADS];
static float tile_a[THREADS / 32][16][16], tile_b[THREADS / 32][8][16];
alignas(16) static char shared_memory[SHARED_BYTES + 16];
alignas(16) static char stacks[THREADS][(1 << 16) + 320];

inline void sleep_while(const int& counter, int value) {
  Thread& thread = threads[threadIdx.x];
  thread.awaited = &counter, thread.round = value;
  if (counter == value && !_setjmp(thread.resume)) _longjmp(scheduler, 1);
}
inline void wait(Barrier& barrier, int count) {
  int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  sleep_while(barrier.round, round);
}
inline void sync_warp() { wait(warp_barriers[threadIdx.x / 32], 32); }

static void (*body)();
inline void enter() {
  body();
  threads[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

// False if the block's threads wait for each other for ever.
inline bool run_block() {
  memset(shared_memory, 0xff, sizeof shared_memory);  // NaN in every float type
  for (Thread& thread : threads) thread.started = thread.done = false, thread.pending = thread.groups = 0;
  for (;;) {
    static long before;
    static bool all_done;
    before = progress, all_done = true;
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
      Thread& thread = threads[threadIdx.x];
      if (thread.done) continue;
      all_done = false;
      if (thread.started && *thread.awaited == thread.round) continue;
      progress++;
      if (_setjmp(scheduler)) continue;
      if (thread.started) _longjmp(thread.resume, 1);
      static ucontext_t context;
      thread.started = true;
      getcontext(&context);
      context.uc_stack.ss_sp = stacks[threadIdx.x], context.uc_stack.ss_size = sizeof stacks[0];
      makecontext(&context, enter, 0);
      setcontext(&context);
    }
    if (all_done) return true;
    if (progress == before) return false;
  }
}

inline bool run_grid(void (*kernel)(), Index grid) {
  body = kernel, gridDim = grid;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
        if (!run_block()) return false;
  return true;
}

template <class To, class From>
inline To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float widen(u16 bits) { return IS_BF16 ? bits_as<float>(u32(bits) << 16) : float(bits_as<_Float16>(bits)); }
inline float half_of(u32 pair, int i) { return widen(pair >> (16 * i)); }
inline u32 narrow(float value) {
  u32 bits = bits_as<u32>(value);
  if (!IS_BF16) return bits_as<u16>(_Float16(value));
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
}  // namespace emulator

inline float __uint_as_float(u32 bits) { return emulator::bits_as<float>(bits); }
inline u32 __float_as_uint(float value) { return emulator::bits_as<u32>(value); }
inline float rsqrtf(float value) { return 1.f / sqrtf(value); }
inline int __ffsll(u64 bits) { return __builtin_ffsll(bits); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline void atomicOr(u64* bits, u64 more) { *bits |= more; }
inline void atomicMax(int* value, int other) { *value = other > *value ? other : *value; }
template <class T>
inline T __ldcg(const T* address) {
  return *address;
}
inline int atomicAdd(int* counter, int step) { return (*counter += step) - step; }
inline void __threadfence() {}
inline void __syncthreads() { emulator::wait(emulator::block_barriers[0], THREADS); }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32(((i64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7)) & 0xff) << 8 * i;
  return result;
}
inline u32 __shfl_sync(u32, u32 bits, int lane) {
  emulator::exchange[threadIdx.x] = bits;
  emulator::sync_warp();
  bits = emulator::exchange[threadIdx.x / 32 * 32 + lane];
  emulator::sync_warp();
  return bits;
}
inline float __shfl_xor_sync(u32 lanes, float value, int step) {
  return __uint_as_float(__shfl_sync(lanes, emulator::bits_as<u32>(value), threadIdx.x % 32 ^ step));
}
inline u32 __ballot_sync(u32, bool vote) {
  emulator::exchange[threadIdx.x] = vote;
  emulator::sync_warp();
  u32 votes = 0;
  for (int i = 0; i < 32; i++) votes |= emulator::exchange[threadIdx.x / 32 * 32 + i] << i;
  emulator::sync_warp();
  return votes;
}

inline char* dynamic_shared() { return emulator::shared_memory; }
inline float half_to_float(u16 bits) { return emulator::bits_as<_Float16>(bits); }
inline u32 round_pair(float low, float high) { return emulator::narrow(low) | emulator::narrow(high) << 16; }
inline u32 multiply_pairs(u32 a, u32 b, u32 c = 0x80008000u) {
  using emulator::half_of;
  return round_pair(half_of(a, 0) * half_of(b, 0) + half_of(c, 0), half_of(a, 1) * half_of(b, 1) + half_of(c, 1));
}

template <int DEPTH>
inline void multiply_tiles(float (&c)[4]) {
  using namespace emulator;
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  sync_warp();
  for (int k = 0; k < DEPTH; k++)
    for (int i = 0; i < 4; i++) c[i] += tile_a[warp][g + i / 2 * 8][k] * tile_b[warp][2 * t + i % 2][k];
  sync_warp();
}
inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  using namespace emulator;
  u32 a[4] = {a0, a1, a2, a3}, b[2] = {b0, b1};
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 8; i++) tile_a[warp][g + i / 2 % 2 * 8][i / 4 * 8 + 2 * t + i % 2] = half_of(a[i / 2], i % 2);
  for (int i = 0; i < 4; i++) tile_b[warp][g][i / 2 * 8 + 2 * t + i % 2] = half_of(b[i / 2], i % 2);
  multiply_tiles<16>(c);
}
inline void mma_tf32(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  using namespace emulator;
  u32 a[4] = {a0, a1, a2, a3}, b[2] = {b0, b1};
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) tile_a[warp][g + i % 2 * 8][i / 2 * 4 + t] = __uint_as_float(a[i]);
  for (int i = 0; i < 2; i++) tile_b[warp][g][i * 4 + t] = __uint_as_float(b[i]);
  multiply_tiles<8>(c);
}
template <bool TRANSPOSED>
inline void load_matrices(u32 (&parts)[4], const void* row) {
  static const u16* rows[THREADS];
  if (i64(row) % 16) abort();
  rows[threadIdx.x] = static_cast<const u16*>(row);
  emulator::sync_warp();
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    const u16** matrix = rows + threadIdx.x / 32 * 32 + i * 8;
    parts[i] = TRANSPOSED ? matrix[2 * t][g] | u32(matrix[2 * t + 1][g]) << 16
                          : matrix[g][2 * t] | u32(matrix[g][2 * t + 1]) << 16;
  }
  emulator::sync_warp();
}
inline u32 look_up(const u32* column, u32 word, int i) { return column[32 * (word >> 8 * i & 255)]; }
inline u32 mask_and_set(u32 a, u32 mask, u32 b) { return a & mask | b; }
inline float power_of_two(float exponent) { return exp2f(exponent); }
inline u32 round_to_tf32(float value) { return (emulator::bits_as<u32>(value) + 0x1000) & ~0x1fffu; }

// A copy poisons its target at once and lands as late as it may, so a missing wait or barrier shows as NaN.
inline void copy_async(void* shared, const void* global, bool valid) {
  emulator::Thread& thread = emulator::threads[threadIdx.x];
  if ((i64(shared) | i64(global)) % 16) abort();
  memset(shared, 0xff, 16);
  thread.copies[thread.pending++] = {shared, valid ? global : nullptr, thread.groups};
}
inline void commit_copies() { emulator::threads[threadIdx.x].groups++; }
template <int PENDING>
inline void await_copies() {
  emulator::Thread& thread = emulator::threads[threadIdx.x];
  int kept = 0;
  for (int i = 0; i < thread.pending; i++) {
    emulator::Copy copy = thread.copies[i];
    if (copy.group >= thread.groups - PENDING) thread.copies[kept++] = copy;
    else if (copy.from) memcpy(copy.to, copy.from, 16);
    else memset(copy.to, 0, 16);
  }
  thread.pending = kept;
}

struct Signal {
  short count, arrived;
  int round;
};
inline void set_up(Signal& signal, int count) { signal = {short(count), 0, 0}; }
inline void arrive(Signal& signal) {
  if (++signal.arrived == signal.count) signal.arrived = 0, signal.round++;
}
inline void arrive_after_copies(Signal& signal) { commit_copies(), await_copies<0>(), arrive(signal); }
inline void await_round(Signal& signal, u32 parity) {
  if (signal.round % 2 == parity) emulator::sleep_while(signal.round, signal.round);
}

template <int ID, int COUNT>
inline void barrier() {
  emulator::wait(emulator::block_barriers[ID], COUNT);
}
inline int load_acquire(const int* counter) { return *counter; }
inline void increment_release(int* counter) { ++*counter; }
inline void let_next_kernel_start() {}
inline void await_earlier_kernels() {}
