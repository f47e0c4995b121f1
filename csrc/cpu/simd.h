// One vector of fp32 lanes, as wide as the instruction set allows. Every dtype is widened on load.
#pragma once

#include <omp.h>

#include <type_traits>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define FAITHSUM_QUOTE(name) #name
#define FAITHSUM_NAME(name) FAITHSUM_QUOTE(name)
#define FAITHSUM_INLINE inline __attribute__((always_inline))
#define FAITHSUM_UNROLL _Pragma("GCC unroll 32")

namespace faithsum::cpu::FAITHSUM_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using LaneSequence = std::make_integer_sequence<int, kLanes>;
enum class BF16 : uint16_t {};
enum class FP16 : uint16_t {};

constexpr float kInfinity = __builtin_inff();

template <class T> FAITHSUM_INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> FAITHSUM_INLINE T greater(T a, T b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return ceil_div(n, to) * to; }

// Calls body(std::integral_constant<int, n>) for a run-time n in [1, Most].
template <int Most, class Body> FAITHSUM_INLINE void with_constant(int64_t n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

template <class V> FAITHSUM_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V> FAITHSUM_INLINE void write(void* to, V value) { __builtin_memcpy(to, &value, sizeof value); }

template <int... I> FAITHSUM_INLINE Vec splat(float x, std::integer_sequence<int, I...>) { return Vec{((void)I, x)...}; }
FAITHSUM_INLINE Vec splat(float x) { return splat(x, LaneSequence{}); }
template <int... I> FAITHSUM_INLINE Ints lane_index(std::integer_sequence<int, I...>) { return Ints{I...}; }
FAITHSUM_INLINE Ints lane_index() { return lane_index(LaneSequence{}); }

// a * b + c. Left to itself, a compiler may round this once in one loop and twice in another.
FAITHSUM_INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

FAITHSUM_INLINE Bits load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Bits);
#endif
}

FAITHSUM_INLINE Vec load(const float* from) { return read<Vec>(from); }
FAITHSUM_INLINE Vec load(const BF16* from) { return (Vec)(load_halves(from) << 16); }
FAITHSUM_INLINE Vec load(const FP16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = load_halves(from), magnitude = (half & 0x7fff) << 13;
  const Bits finite = (Bits)((Vec)magnitude * 0x1p112f);  // corrects the exponent's bias, subnormals included
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

// Narrowing rounds to nearest, ties to even, as torch does.
FAITHSUM_INLINE void store(float* to, Vec x) { write(to, x); }
FAITHSUM_INLINE void store(BF16* to, Vec x) {
  const Bits bits = (Bits)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Halves));
}
FAITHSUM_INLINE void store(FP16* to, Vec x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits magnitude = (Bits)x & 0x7fffffff;
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits overflow = x == x ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = magnitude >= 0x47800000 ? overflow : magnitude < 0x38800000 ? subnormal : normal;
  write(to, __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Halves));
#endif
}

// Loads and stores near the end of a row, where `left` elements remain. Lanes past them read as zero and are not written.
template <class T> FAITHSUM_INLINE Vec load(const T* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < left; ++i) padded[i] = from[i];
  return load(padded);
}
template <class T> FAITHSUM_INLINE void store(T* to, Vec x, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  for (int64_t i = 0; i < left; ++i) to[i] = padded[i];
}
FAITHSUM_INLINE Vec fill_past(Vec x, int64_t left, float filler) {
  return left >= kLanes ? x : lane_index() < int32_t(left) ? x : splat(filler);
}

// The listed lanes, where those of b are numbered after those of a.
template <int... Lane> FAITHSUM_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

// Every second lane of a and then of b, beginning with lane Start.
template <int Start, int... I> FAITHSUM_INLINE Vec alternate(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(2 * I + Start)...>(a, b);
}
FAITHSUM_INLINE Vec evens(Vec a, Vec b) { return alternate<0>(a, b, LaneSequence{}); }
FAITHSUM_INLINE Vec odds(Vec a, Vec b) { return alternate<1>(a, b, LaneSequence{}); }

FAITHSUM_INLINE float sum_lanes(Vec x) {
  FAITHSUM_UNROLL for (int n = kLanes; n > 1; n /= 2) x = evens(x, x) + odds(x, x);
  return x[0];
}
FAITHSUM_INLINE float max_lanes(Vec x) {
  FAITHSUM_UNROLL for (int n = kLanes; n > 1; n /= 2) x = greater(evens(x, x), odds(x, x));
  return x[0];
}

// Within each four lanes, interleaves one Half of a's with that of b's, in runs of Run lanes.
template <int Run, int Half, int... I> FAITHSUM_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(I / 4 * 4 + 2 * Half + (Run == 1 ? I % 2 * kLanes + I % 4 / 2 : I % 4 / 2 * kLanes + I % 2))...>(a, b);
}

// Lanes 4n to 4n + 3 get the four words at address(4n + first). A word is two bf16 values, or else one value in fp32.
template <class Address> FAITHSUM_INLINE Vec load_quads(Address address, int first) {
  if constexpr (std::is_same_v<decltype(address(0)), const FP16*>) {
    uint64_t __attribute__((vector_size(kLanes * 2))) quads = {};
    FAITHSUM_UNROLL for (int n = 0; n < kLanes / 4; ++n) quads[n] = read<uint64_t>(address(4 * n + first));
    return load(reinterpret_cast<const FP16*>(&quads));
  } else {
#if defined(__AVX512F__)
    __m512 quads = _mm512_broadcast_f32x4(read<__m128>(address(first)));
    FAITHSUM_UNROLL for (int n = 1; n < 4; ++n)
      quads = _mm512_mask_broadcast_f32x4(quads, 15 << 4 * n, read<__m128>(address(4 * n + first)));
    return quads;
#elif defined(__AVX2__)
    return _mm256_set_m128(read<__m128>(address(4 + first)), read<__m128>(address(first)));
#else
    return read<Vec>(address(first));
#endif
  }
}

// Transposes four words of kLanes rows: lane i of columns[j] gets word j from address(i).
template <class Address> FAITHSUM_INLINE void load_columns(Vec (&columns)[4], Address address) {
  constexpr LaneSequence lanes;
  const Vec a = load_quads(address, 0), b = load_quads(address, 1), c = load_quads(address, 2), d = load_quads(address, 3);
  const Vec ab_low = zip<1, 0>(a, b, lanes), ab_high = zip<1, 1>(a, b, lanes);
  const Vec cd_low = zip<1, 0>(c, d, lanes), cd_high = zip<1, 1>(c, d, lanes);
  columns[0] = zip<2, 0>(ab_low, cd_low, lanes), columns[1] = zip<2, 1>(ab_low, cd_low, lanes);
  columns[2] = zip<2, 0>(ab_high, cd_high, lanes), columns[3] = zip<2, 1>(ab_high, cd_high, lanes);
}

// e^x for x <= 0, by a Taylor series after taking out the power of two. It is exactly 0 below -80, which
// masks scores of -infinity and keeps slow subnormal numbers out of later products.
FAITHSUM_INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec r = x - power * 0.693359375f + power * 2.12194440e-4f;
  const Vec series = 1.f + r * (1.f + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -80.f ? Vec{} : series * (Vec)(((Bits)shifted << 23) + 0x3f800000);
}

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
FAITHSUM_INLINE Vec log1p_unit(Vec x) {
  const Vec s = x / (2.f + x), square = s * s;
  Vec series = {};
  FAITHSUM_UNROLL for (int n = 15; n > 0; n -= 2) series = series * square + 2.f / n;
  return s * series;
}

FAITHSUM_INLINE Vec negative_magnitude(Vec x) { return (Vec)((Bits)x | 0x80000000); }

FAITHSUM_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_nonpositive(negative_magnitude(x));
  return (x < 0.f ? e : splat(1.f)) / (1.f + e);
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
