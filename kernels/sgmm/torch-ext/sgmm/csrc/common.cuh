// Element types, vector loads and warp reductions.
#pragma once
#include <ptx.cuh>

struct Bf16 {
  u16 bits;
};
struct F16 {
  u16 bits;
};
#if IS_BF16
using Element = Bf16;
#else
using Element = F16;
#endif

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOWEST = -1e30f;  // finite, so that LOWEST - LOWEST is 0

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int most(int a, int b) { return a > b ? a : b; }
__host__ __device__ constexpr int power_of_two_from(int n) { return n <= 1 ? 1 : 2 * power_of_two_from((n + 1) / 2); }

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(Bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(F16 value) { return half_to_float(value.bits); }
DEVICE Element to_element(float value) { return {u16(round_pair(value, 0.f))}; }

DEVICE float gelu(float value) { return value * (0.5f * (1.f + erff(value * 0.70710678f))); }
DEVICE float sigmoid(float value) { return __fdividef(1.f, 1.f + __expf(-value)); }
// The activation of a gated MLP: SiLU, or GELU by its approximation with tanh. operands.py numbers them.
template <int KIND>
DEVICE float opening(float value) {
  return sigmoid(KIND == 2 ? 1.59576912f * (value + 0.044715f * value * value * value) : value);
}
template <int KIND>
DEVICE float gate(float value) {
  return value * opening<KIND>(value);
}
template <int KIND>
DEVICE float gate_slope(float value) {
  float open = opening<KIND>(value), inner = KIND == 2 ? 1.59576912f * (1.f + 3 * 0.044715f * value * value) : 1.f;
  return open + value * open * (1.f - open) * inner;
}

DEVICE float unpack(const u32* words, int i, float) { return __uint_as_float(words[i]); }
DEVICE float unpack(const u32* words, int i, Bf16) {
  return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
}
DEVICE float unpack(const u32* words, int i, F16) { return half_to_float(u16(words[i / 2] >> (i % 2 * 16))); }

// N values as they lie in memory. They stay packed until used, so that many loads can be in flight.
template <class T, int N>
struct Pack {
  static constexpr int WORDS = N * sizeof(T) / 4;
  alignas(WORDS >= 4 ? 16 : 8) u32 words[WORDS];
  DEVICE float operator[](int i) const { return unpack(words, i, T{}); }
};
using Octet = Pack<Element, 8>;

// Data that an overlapping kernel wrote is FRESH, and is read from L2.
enum Age { SETTLED, FRESH };

template <Age AGE, class T>
DEVICE T read(const T* address) {
  if constexpr (AGE == FRESH) return __ldcg(address);
  return *address;
}
DEVICE Element read_fresh(const Element* address) { return {__ldcg(&address->bits)}; }

// The first `count` of N values, then zeros. VECTORS needs an aligned address, and `count` at most 0 or at least N.
template <int N, bool VECTORS, Age AGE = SETTLED, class T>
DEVICE Pack<T, N> load(const T* from, int count) {
  Pack<T, N> pack = {};
  constexpr int WORDS = Pack<T, N>::WORDS;
  if constexpr (!VECTORS) {
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (i >= count) continue;
      if constexpr (sizeof(T) == 4) pack.words[i] = read<AGE>(reinterpret_cast<const u32*>(from) + i);
      else pack.words[i / 2] |= u32(read<AGE>(reinterpret_cast<const u16*>(from) + i)) << (i % 2 * 16);
    }
  } else if constexpr (WORDS == 2) {
    if (count > 0) *reinterpret_cast<uint2*>(pack.words) = read<AGE>(reinterpret_cast<const uint2*>(from));
  } else {
#pragma unroll
    for (int i = 0; i < WORDS / 4; i++)
      if (count > 0) reinterpret_cast<uint4*>(pack.words)[i] = read<AGE>(reinterpret_cast<const uint4*>(from) + i);
  }
  return pack;
}

template <bool VECTORS>
DEVICE void store(Element* to, const Octet& octet, int count) {
  if constexpr (VECTORS) {
    if (count > 0) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(octet.words);
  } else {
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (i < count) to[i].bits = u16(octet.words[i / 2] >> (i % 2 * 16));
  }
}

// The same for the values that a function gives, which may also stay in fp32.
template <bool VECTORS, class Values>
DEVICE void store_values(Element* to, int count, Values value) {
  Octet octet;
#pragma unroll
  for (int k = 0; k < 4; k++) octet.words[k] = round_pair(value(2 * k), value(2 * k + 1));
  store<VECTORS>(to, octet, count);
}
template <bool VECTORS, class Values>
DEVICE void store_values(float* to, int count, Values value) {
  Pack<float, 8> pack;
#pragma unroll
  for (int i = 0; i < 8; i++) pack.words[i] = __float_as_uint(value(i));
#pragma unroll
  for (int i = 0; i < 8; i += VECTORS ? 4 : 1) {
    if (i >= count) continue;
    if constexpr (VECTORS) *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(pack.words + i);
    else to[i] = pack[i];
  }
}

// Starts to copy 16 bytes to shared memory, as `load` would read them. Without VECTORS it finishes, too.
template <bool VECTORS, class T>
DEVICE void stage_chunk(T* to, const T* from, int count) {
  constexpr int N = 16 / sizeof(T);
  if constexpr (VECTORS) copy_async(to, from, count > 0);
  else *reinterpret_cast<Pack<T, N>*>(to) = load<N, false, FRESH>(from, count);
}

// Over each aligned group of LANES lanes; every lane gets the result.
template <int LANES = 32>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}
template <int LANES = 32>
DEVICE float max_lanes(float value) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
