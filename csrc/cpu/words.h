// Products work on 32-bit words: one fp32 value, or two bf16 values on a processor that multiplies such pairs.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA {

// Converts any dtype to words of one fp32 value.
template <class T> struct Words {
  static constexpr int kPerWord = 1;
  static FAITHSUM_INLINE Vec vector(const T* from) { return load(from); }
  static int64_t count(int64_t dim) { return round_up(dim, kLanes); }
  static FAITHSUM_INLINE void fill(float* to, const T* from, int64_t dim) {
    for (int64_t i = 0; i < dim; i += kLanes) store(to + i, load(from + i, dim - i));
  }
  static FAITHSUM_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return fused(a, b, sum); }
};

// Rounds two vectors to bf16 and packs each lane's two values into one word.
FAITHSUM_INLINE Vec paired(Vec low, Vec high) {
  return (Vec)(((Bits)low + 0x8000) >> 16 | (((Bits)high + 0x8000) & 0xffff0000));
}

// The words that dot products use: those of Words, except for bf16 where the processor multiplies it in pairs.
template <class T> struct DotWords : Words<T> {
  using Sum = Vec;
  using Packed = T;                  // what a packed panel holds for one word
  using Widened = DotWords<float>;  // all dtypes that become fp32 share one copy of the inner loop
};

#if defined(__AVX512BF16__) || defined(FAITHSUM_EMULATE_BF16)
template <> struct DotWords<BF16> {
  static constexpr int kPerWord = 2;
  using Sum = Vec;
  using Packed = float;
  using Widened = DotWords;
  static FAITHSUM_INLINE Vec vector(const BF16* from) { return read<Vec>(from); }
  static int64_t count(int64_t dim) { return round_up(dim, 2 * kLanes) / 2; }
  static FAITHSUM_INLINE void fill(float* to, const BF16* from, int64_t dim) {
    for (int64_t i = 0; i < dim; i += 2 * kLanes)
      write(to + i / 2, _mm512_maskz_loadu_epi16(dim - i >= 32 ? ~0u : (1u << (dim - i)) - 1, from + i));
  }
  static FAITHSUM_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#ifdef FAITHSUM_EMULATE_BF16
    return sum + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000) + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#else
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  }
};
#endif

}  // namespace faithsum::cpu::FAITHSUM_ISA
