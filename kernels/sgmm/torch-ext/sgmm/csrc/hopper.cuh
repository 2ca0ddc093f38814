// The instructions of sm_90a alone: products that four warps launch together, and that run while those go on.
#pragma once
#include "common.cuh"

// A matrix in shared memory is made of panels of 64 columns. A panel starts at a multiple of 1,024 bytes, its rows have
// 128, and the 16 bytes of row r and octet c lie at c ^ r % 8. `panel_bytes` is how far the panels lie apart.
DEVICE u64 describe_matrix(const void* start, int panel_bytes) {
  return (shared_address(start) & 0x3ffff) >> 4 | u64(panel_bytes >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}
DEVICE char* align_for_panels(char* shared) { return shared + (-shared_address(shared) & 1023); }

#define SUMS_8(I)                                                                                             \
  "+f"(c[I]), "+f"(c[I + 1]), "+f"(c[I + 2]), "+f"(c[I + 3]), "+f"(c[I + 4]), "+f"(c[I + 5]), "+f"(c[I + 6]), \
      "+f"(c[I + 7])
#define SUMS_32(I) SUMS_8(I), SUMS_8(I + 8), SUMS_8(I + 16), SUMS_8(I + 24)
#define FIRST_32                                                                                                       \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30," \
  "%31"
#define FIRST_64                                                                                          \
  FIRST_32                                                                                                \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
  "%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT_NAME "." ELEMENT_NAME

// c[64 x N] = a[64 x 16] b[N x 16]^T, plus c if `adds`. Each warp has 16 rows, and each four of `c` are as for `mma`.
template <int N>
DEVICE void start_product(float (&c)[N / 2], u64 a, u64 b, bool adds) {
  if constexpr (N == 64)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; " PRODUCT(64) " {" FIRST_32 "}, %32, %33, p, 1, 1, 0, 0; }"
                 : SUMS_32(0)
                 : "l"(a), "l"(b), "r"(int(adds)));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; " PRODUCT(128) " {" FIRST_64 "}, %64, %65, p, 1, 1, 0, 0; }"
                 : SUMS_32(0), SUMS_32(32)
                 : "l"(a), "l"(b), "r"(int(adds)));
}

// c[64 x N] += a[64 x 16] b[16 x N], with `a` in registers as for `mma`.
template <int N>
DEVICE void start_product(float (&c)[N / 2], const u32 (&a)[4], u64 b) {
  if constexpr (N == 64)
    asm volatile("{ .reg .pred p; setp.eq.b32 p, 0, 0; " PRODUCT(64) " {" FIRST_32
                                                                     "}, {%32,%33,%34,%35}, %36, p, 1, 1, 1; }"
                 : SUMS_32(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  else
    asm volatile("{ .reg .pred p; setp.eq.b32 p, 0, 0; " PRODUCT(128) " {" FIRST_64
                                                                      "}, {%64,%65,%66,%67}, %68, p, 1, 1, 1; }"
                 : SUMS_32(0), SUMS_32(32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Products start between the first two. Their registers may be used once they have been awaited and settled.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int N>
DEVICE void settle(float (&c)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(c[i])::"memory");
}
DEVICE void settle(u32 (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory"); }

// Lets products see what ordinary copies have put in shared memory.
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four warps together give registers up, or take those over.
template <int COUNT>
DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A barrier for COUNT threads, at which some wait and the others only arrive.
template <int COUNT>
DEVICE void wait_at(int id) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "n"(COUNT) : "memory");
}
template <int COUNT>
DEVICE void pass_by(int id) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "n"(COUNT) : "memory");
}
