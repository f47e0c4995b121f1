// AMX's eight tile registers, each used as 16 rows of 16 words.
//
// These are written in assembly because GCC's own intrinsics do not tell it which memory they read and write.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA::amx {

constexpr int kRows = 16, kWords = 16, kSize = kRows * kWords;

// A thread may use the tiles while it holds one of these.
struct InUse {
  InUse() {
    struct alignas(64) Config {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  ~InUse() { asm volatile("tilerelease"); }
};

// Strides are in bytes.
template <int Tile> FAITHSUM_INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
// For data that is not needed again soon, and should push nothing out of the first cache.
template <int Tile> FAITHSUM_INLINE void load_once(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile> FAITHSUM_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile> FAITHSUM_INLINE void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(Tile)); }

// Sums[m][n] += the sum over k of the dot product of the words A[m][k] and B[k][n]. A word is two bf16 values.
template <int Sums, int A, int B> FAITHSUM_INLINE void multiply_add_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}
// The same where a word is four bytes, signed in A and unsigned in B.
template <int Sums, int A, int B> FAITHSUM_INLINE void multiply_add_int8() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

}  // namespace faithsum::cpu::FAITHSUM_ISA::amx
