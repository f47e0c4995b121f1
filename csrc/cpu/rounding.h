// Turns a row of a product's input by the Hadamard matrix and rounds it to int8, in the pass that lays it out.
#pragma once

#include "int8_words.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr int kTurn = 64, kTurnVectors = kTurn / kLanes;

// Multiplies 64 values by the Hadamard matrix, in six rounds of sums and differences of neighbours.
FAITHSUM_INLINE void turn(Vec* values) {
  FAITHSUM_UNROLL for (int round = 0; round < 6; ++round) {
    Vec next[kTurnVectors];
    FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors / 2; ++i) {
      const Vec even = evens(values[2 * i], values[2 * i + 1]), odd = odds(values[2 * i], values[2 * i + 1]);
      next[i] = even + odd, next[kTurnVectors / 2 + i] = even - odd;
    }
    FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) values[i] = next[i];
  }
}

struct RoundedRow {
  float scale;
  int32_t sum;  // of its rounded inputs
};

// Fills `turned` with the vectors source(first input, inputs left), turned. Returns their largest magnitude.
template <class Source> FAITHSUM_INLINE float turn_row(Source source, int64_t inputs, float* turned) {
  Vec largest = {}, poison = {};
  for (int64_t first = 0; first < inputs; first += kTurn) {
    Vec values[kTurnVectors];
    if (first + kTurn <= inputs) {
      FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) values[i] = source(first + i * kLanes, kLanes);
    } else {
      for (int i = 0; i < kTurnVectors; ++i) store(turned + first + i * kLanes, source(first + i * kLanes, inputs - first - i * kLanes));
      FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) values[i] = load(turned + first + i * kLanes);
    }
    turn(values);
    poison += values[0] * 0.f;  // a maximum can lose a NaN, and the turn has spread any to every value
    FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) {
      store(turned + first + i * kLanes, values[i]);
      largest = greater(largest, -negative_magnitude(values[i]));
    }
  }
  return greater(max_lanes(largest), kLeastMagnitude) + sum_lanes(poison);
}

// The same for one row of a call, with the norm or the activation that comes before the product.
template <class T> float turn_input(const Int8LinearArgs& a, int64_t row, float* turned) {
  const int64_t inputs = a.inputs;
  const T* x = a.x ? static_cast<const T*>(a.x) + row * a.stride : nullptr;
  if (a.residual) {
    float* residual = a.residual + row * inputs;
    Vec squares = {};
    for (int64_t i = 0; i < inputs; i += kLanes) {
      const Vec sum = load(residual + i, inputs - i) + (x ? load(x + i, inputs - i) : Vec{});
      store(residual + i, sum, inputs - i);
      squares += sum * sum;
    }
    const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / inputs + a.eps);
    const T* norm = static_cast<const T*>(a.norm);
    return turn_row([=](int64_t i, int64_t left) { return load(residual + i, left) * scale * load(norm + i, left); }, inputs, turned);
  }
  if (a.gate) {
    const T* gate = static_cast<const T*>(a.gate) + row * a.stride;
    const auto gated = [=](int64_t i, int64_t left) __attribute__((always_inline)) {
      const Vec value = load(gate + i, left);
      return value * sigmoid(value) * load(x + i, left);
    };
    return turn_row(gated, inputs, turned);
  }
  return turn_row([=](int64_t i, int64_t left) { return load(x + i, left); }, inputs, turned);
}

// Keeps a product out of a fused multiply-add, so that it is rounded as the twin's is.
FAITHSUM_INLINE void keep_rounded(Vec& product) {
#ifdef __AVX2__
  asm("" : "+x"(product));
#else
  asm("" : "+m"(product));
#endif
}

FAITHSUM_INLINE void store_inputs(Input* to, Ints values) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtepi32_epi8((__m512i)values));
#elif defined(__AVX2__)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  if constexpr (sizeof(Input) == 2) write(to, halves);
  else write(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
  using Inputs = Input __attribute__((vector_size(kLanes * sizeof(Input))));
  write(to, __builtin_convertvector(values, Inputs));
#endif
}

// The words of a turned row go to `to`, in blocks of Block that lie `block_stride` apart.
template <int Block> RoundedRow round_row(const float* turned, int64_t inputs, float largest, float* to, int64_t block_stride) {
  constexpr uint64_t kPerBlock = Block * sizeof(Int8);
  const float factor = 127.f / largest;
  Bits sums = {};
  for (int64_t i = 0; i < inputs; i += kLanes) {
    Vec scaled = load(turned + i) * factor;
    keep_rounded(scaled);
    const Bits rounded = (Bits)(scaled + kRounder) - (Bits)splat(kRounder);
    sums += rounded;
    store_inputs(reinterpret_cast<Input*>(to + i / kPerBlock * block_stride) + i % kPerBlock, (Ints)rounded);
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {largest / 127.f, int32_t(sum)};
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
