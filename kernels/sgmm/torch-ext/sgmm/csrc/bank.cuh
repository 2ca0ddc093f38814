// One factor of a layer's experts, as the kernels of large steps read it. shrink.py and expand.py define the macros.
#pragma once
#include "common.cuh"
#if BITS
#include "quantized.cuh"
#endif

struct Bank {
  const void* values;  // [experts, rank, features], or null for a layer without experts
  const Bf16* scales;  // if BITS
  const int* ranks;    // [experts]: true ranks, or null if all are `rank`
  int rank, features;
  DEVICE int rank_of(int expert) const { return expert < 0 ? 0 : ranks ? least(ranks[expert], rank) : rank; }
};

// Eight values from `column` of an expert's row `r`, or zeros unless `wanted`.
DEVICE auto load_bank(const Bank& bank, int expert, int r, int column, bool wanted) {
  i64 row = i64(expert) * bank.rank + r;
  int count = wanted ? bank.features - column : 0;
#if BITS
  return load_codes<ALIGNED>(static_cast<const unsigned char*>(bank.values), bank.scales, row, bank.features, column,
                             count);
#else
  return load<8, ALIGNED>(static_cast<const BANK*>(bank.values) + row * bank.features + column, count);
#endif
}
using BankOctet = decltype(load_bank(Bank{}, 0, 0, 0, false));

// Its values 2k and 2k + 1, in the element type.
DEVICE u32 pair_at(const Octet& octet, int k) { return octet.words[k]; }
template <class Values>
DEVICE u32 pair_at(const Values& values, int k) {
  return round_pair(values[2 * k], values[2 * k + 1]);
}

// Where this lane's part of a packed strip starts. Its four words of 16 bytes are 32 apart.
DEVICE i64 packed_strip(int rank, int strips, int expert, int slice, int strip) {
  return (i64(expert * ceil_div(rank, 16) + slice) * strips + strip) * 128 + threadIdx.x % 32;
}
