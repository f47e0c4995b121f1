// Weights of four bits, which unpack exactly to those of the int8 product. faithsum_fast/ops/int4.py gives the format.
#pragma once

#include "rounding.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int kGroup = 32, kGroupWords = kGroup / sizeof(Int8);

// The weights of kLanes columns for one word of inputs. x86 cannot scale a vector of bytes, so they go in pairs.
using Pair = std::conditional_t<sizeof(Int8) == 1, uint8_t, uint16_t>;
using Pairs = Pair __attribute__((vector_size(kLanes * sizeof(Int8))));
constexpr Pair kEachByte = Pair(0x0101);

// Unpacks one group of kLanes columns.
struct Unpacker {
  Pairs multiplier, offset;

  static FAITHSUM_INLINE Unpacker of(const int8_t* multipliers) {
    Pairs multiplier;
#if defined(__AVX512VNNI__)
    const Bits each = (Bits)_mm512_cvtepi16_epi32(_mm256_cvtepi8_epi16(read<__m128i>(multipliers)));
    multiplier = (Pairs)_mm512_shuffle_epi8((__m512i)each, _mm512_set4_epi32(0x0d0c0d0c, 0x09080908, 0x05040504, 0x01000100));
#elif defined(__AVX2__) && defined(FAITHSUM_VNNI)
    const Bits each = (Bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(multipliers)));
    multiplier = (Pairs)((each & 0xffff) | each << 16);
#elif defined(__AVX2__)
    multiplier = (Pairs)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(multipliers)));
#else
    constexpr int kPerColumn = sizeof(Int8) / sizeof(Pair);
    FAITHSUM_UNROLL for (int i = 0; i < kLanes * kPerColumn; ++i) multiplier[i] = Pair(multipliers[i / kPerColumn]);
#endif
    return {multiplier, (Pair(128) - multiplier * Pair(8)) * kEachByte};
  }

  // (level - 8) * multiplier + 128 lies in a byte, so in the end neither of a pair has carried into the other.
  FAITHSUM_INLINE Pairs operator()(Pairs levels) const {
    return ((levels & Pair(15 * kEachByte)) * multiplier + offset) ^ Pair((128 - kWeightOffset) * kEachByte);
  }
};

struct Int4Panels {
  using Weight = Int8;
  static constexpr int kWordBytes = sizeof(Pairs);
  const char* data;
  const int8_t* multipliers;
  int64_t words;
  FAITHSUM_INLINE const char* stored(int64_t panel, int64_t word) const { return data + (panel * words + word) * kWordBytes; }

  // Calls use(word in the group, half of the panel, its weights) for all of the group that begins at `word`.
  template <class Use> FAITHSUM_INLINE void unpack_group(int64_t panel, int64_t word, Use use) const {
    const char* from = stored(panel, word);
    const int8_t* own = multipliers + uint64_t(panel * words + word) / kGroupWords * kPanel;
    __builtin_prefetch(own + 512, 0, 2);
    const Unpacker unpack[] = {Unpacker::of(own), Unpacker::of(own + kLanes)};
#pragma GCC unroll 4
    for (int k = 0; k < kGroupWords / 2; ++k)
      FAITHSUM_UNROLL for (int half = 0; half < 2; ++half) {
        const Pairs levels = read<Pairs>(from + (2 * k + half) * sizeof(Pairs));
        use(k, half, unpack[half](levels));
        use(kGroupWords / 2 + k, half, unpack[half](levels >> 4));
      }
  }

  FAITHSUM_INLINE const Int8* block(int64_t panel, int64_t word, int64_t depth, float* room) const {
    Int8* const unpacked = reinterpret_cast<Int8*>(room);
    for (int64_t first = 0; first < depth; first += kGroupWords)
      unpack_group(panel, word + first, [&](int k, int half, Pairs weights) { write(unpacked + (first + k) * kPanel + half * kLanes, weights); });
    return unpacked;
  }
};

// As in tiles.h. The weights are unpacked in registers.
template <int Rows, int Panels, class Args> void stream_panels(const Int4Panels& weights, const Args& a, const float* x, int64_t panel) {
  Ints sums[Rows][2 * Panels] = {};
  for (int64_t word = 0; word < weights.words; word += kGroupWords) {
    const float* inputs = x + uint64_t(word) / kDepth * Rows * kDepth + uint64_t(word) % kDepth;
    FAITHSUM_UNROLL for (int p = 0; p < Panels; ++p) {
      FAITHSUM_UNROLL for (int line = 0; line < kGroupWords * Int4Panels::kWordBytes; line += 64)
        __builtin_prefetch(weights.stored(panel + p, word) + 2048 + line, 0, 2);
      weights.unpack_group(panel + p, word, [&](int k, int half, Pairs unpacked) __attribute__((always_inline)) {
        const Vec weight = load(reinterpret_cast<const Int8*>(&unpacked));
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
          sums[r][2 * p + half] = DotWords<Int8>::multiply_add(sums[r][2 * p + half], weight, splat(inputs[r * kDepth + k]));
      });
    }
  }
  Vec results[Rows][2 * Panels];
  FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
    FAITHSUM_UNROLL for (int v = 0; v < 2 * Panels; ++v) results[r][v] = (Vec)sums[r][v];
  write_outputs(a, panel * kPanel, 2 * Panels, results[0]);
}

// Tries every multiplier from -15 to 16 on each group, one in each lane, and keeps that of the least squared error.
static void choose_multipliers(Launch launch, const MultiplierArgs& a) {
  constexpr int kVectors = 32 / kLanes;
  Vec candidates[kVectors], inverses[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const Vec candidate = __builtin_convertvector(lane_index() + (v * kLanes - 15), Vec);
    candidates[v] = candidate == 0.f ? splat(1.f) : candidate;
    inverses[v] = 1.f / candidates[v];
  }
#pragma omp parallel for num_threads(launch.threads)
  for (int64_t group = 0; group < a.groups; ++group) {
    Vec least = splat(kInfinity), best = splat(1.f);
    FAITHSUM_UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec error = {};
      for (int i = 0; i < kGroup; ++i) {
        const Vec steps = a.weights[group * kGroup + i] * inverses[v];
        const Vec miss = steps - ((lesser(greater(steps, splat(-8.f)), splat(7.f)) + kRounder) - kRounder);
        error += miss * miss;
      }
      error *= candidates[v] * candidates[v];
      best = error < least ? candidates[v] : best, least = lesser(error, least);
    }
    const Vec winners = least == -max_lanes(-least) ? best : splat(-15.f);
    a.multipliers[group] = int8_t(max_lanes(winners));
  }
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
