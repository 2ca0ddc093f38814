// Every instruction that plain C++ can't express. No CUDA header is included, so NVRTC needs no toolkit.
#pragma once

#define DEVICE __device__ __forceinline__
#define BY_CONST_REFERENCE __grid_constant__

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#if IS_BF16
#define ELEMENT_NAME "bf16"
#else
#define ELEMENT_NAME "f16"
#endif

DEVICE char* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

DEVICE u32 shared_address(const void* shared) { return static_cast<u32>(__cvta_generic_to_shared(shared)); }

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two values to the element type, `low` in the low half.
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c. sm_80 has no bf16 multiply, so a plain product adds -0.
DEVICE u32 multiply_pairs(u32 a, u32 b, u32 c = 0x80008000u) {
  u32 product;
  asm("fma.rn." ELEMENT_NAME "x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(c));
  return product;
}

// c[16x8] += a[16x16] b[16x8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a0: (g, 2t..2t+1)   a1: (g+8, 2t..)   a2: (g, 2t+8..)   a3: (g+8, 2t+8..)
//   b0: (2t..2t+1, g)   b1: (2t+8.., g)   c0, c1: (g, 2t..2t+1)   c2, c3: (g+8, 2t..)
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_NAME "." ELEMENT_NAME
               ".f32 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// c[16x8] += a[16x8] b[8x8], with fp32's range and fp16's precision. A lane holds
//   a0: (g, t)   a1: (g+8, t)   a2: (g, t+4)   a3: (g+8, t+4)   b0: (t, g)   b1: (t+4, g)
DEVICE void mma_tf32(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
// The tensor cores ignore the low 13 bits, so adding half of their range rounds.
DEVICE u32 round_to_tf32(float value) { return __float_as_uint(value) + 0x1000; }

// Four matrices of 8 x 8 from shared memory. Lane l gives the address of row l % 8 of matrix l / 8, and gets
// (g, 2t..2t+1) of each; or if TRANSPOSED, (2t..2t+1, g).
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&parts)[4], const void* row) {
#define LOAD_MATRICES(MODE)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])        \
               : "r"(shared_address(row))                                              \
               : "memory")
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

// column[32 * byte `i` of word], in shared memory that no longer changes. One dot product of bytes gives the address.
DEVICE u32 look_up(const u32* column, u32 word, int i) {
  u32 entry;
  asm("{ .reg .u32 at; dp4a.u32.u32 at, %1, %2, %3; ld.shared.u32 %0, [at]; }"
      : "=r"(entry)
      : "r"(word), "r"(128u << 8 * i), "r"(shared_address(column)));
  return entry;
}

// (a & mask) | b, in one instruction even if two of them are constants.
DEVICE u32 mask_and_set(u32 a, u32 mask, u32 b) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(a), "r"(mask), "r"(b));
  return bits;
}

DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Starts a 16-byte copy into shared memory. Unless `valid`, it reads nothing and writes zeros.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A signal in shared memory completes a round each time that `count` arrivals have come.
struct Signal {
  u64 state;
};
DEVICE void set_up(Signal& signal, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&signal)), "r"(count) : "memory");
}
DEVICE void arrive(Signal& signal) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(&signal))
               : "memory");
}
DEVICE void arrive_after_copies(Signal& signal) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&signal)) : "memory");
}
// Waits for the end of the latest round whose number, from 0, has this parity.
DEVICE void await_round(Signal& signal, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define TEST_ROUND "mbarrier.try_wait.parity.shared.b64"
#else
#define TEST_ROUND "mbarrier.test_wait.parity.shared.b64"
#endif
  u32 done;
  do {
    asm volatile("{ .reg .pred p; " TEST_ROUND " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(&signal)), "r"(parity)
                 : "memory");
  } while (!done);
}

// A barrier for a part of the block.
template <int ID, int COUNT>
DEVICE void barrier() {
  asm volatile("barrier.sync %0, %1;" ::"n"(ID), "n"(COUNT) : "memory");
}

DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
DEVICE void increment_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Programmatic dependent launch (sm_90 on). A chained kernel may start while earlier ones still run. Until it has
// called `await_earlier_kernels` it writes nothing, and reads only what they don't write.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
