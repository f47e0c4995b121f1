// How each instruction set multiplies bytes. Sums are exact, so all agree.
#pragma once

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#include "tiles.h"

namespace faithsum::cpu::FAITHSUM_ISA {

// A 32-bit word holds as many inputs as one lane multiplies at once.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(FAITHSUM_EMULATE_VNNI)
#define FAITHSUM_VNNI
constexpr int kWeightOffset = 128;  // VNNI takes one side unsigned
using Input = int8_t;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kWeightOffset = 0;
using Input = int8_t;
#elif defined(__AVX2__)
constexpr int kWeightOffset = 0;
using Input = int16_t;  // AVX2's product of bytes saturates, and is no faster
#else
constexpr int kWeightOffset = 0;
using Input = int32_t;
#endif

// The packed weights that meet one word of inputs. Integers travel through the tiles in the bits of float vectors.
struct Int8 {
  int8_t values[4 / sizeof(Input)];
};

template <> struct DotWords<Int8> {
  static constexpr int kPerWord = sizeof(Int8);
  using Sum = Ints;
  using Packed = Int8;
  using Widened = DotWords;

  static FAITHSUM_INLINE Ints multiply_add(Ints sum, Vec weights, Vec inputs) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#elif defined(FAITHSUM_EMULATE_VNNI)
    Bits total = (Bits)sum;
    for (int shift = 0; shift < 32; shift += 8) total += ((Bits)weights >> shift & 255) * (Bits)((Ints)((Bits)inputs << (24 - shift)) >> 24);
    return (Ints)total;
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(__AVX2__)
    // Written out, since the compiler would do all of a tile's products before its sums, and run out of registers.
    Ints product;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(weights), "x"(inputs));
    return sum;
#else
    return sum + (Ints)weights * (Ints)inputs;
#endif
  }
};

FAITHSUM_INLINE Vec load(const Int8* from) {
#if defined(FAITHSUM_VNNI) || defined(__ARM_FEATURE_DOTPROD)
  return read<Vec>(from);
#elif defined(__AVX2__)
  return (Vec)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
  return (Vec)__builtin_convertvector(read<SignedBytes>(from), Ints);
#endif
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
