// Products of int8 weights and activations, on the loops of tiles.h. faithsum_fast/ops/int8.py gives the formula.
// It is compiled once for each instruction set that multiplies bytes differently. Sums are exact, so all agree.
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

struct RoundedRow {
  float scale;
  int32_t sum;  // of its rounded inputs
};

// A call whose inputs have been rounded. `inputs` counts their padding too.
struct RoundedProduct : Int8LinearArgs {
  const RoundedRow* rounded;
  DType dtype;
};

template <class T> FAITHSUM_INLINE void write_output(const RoundedProduct& a, int64_t row, int64_t column, Vec sum) {
  const int64_t left = a.outputs - column, at = row * a.outputs + column;
  if (left <= 0) return;
  const Ints exact = (Ints)((Bits)sum - uint32_t(kWeightOffset) * uint32_t(a.rounded[row].sum));
  Vec y = __builtin_convertvector(exact, Vec) * (load(a.scales + column, left) * a.rounded[row].scale);
  if (a.bias) y += load(a.bias + column, left);
  if (a.float_out || a.dtype == DType::float32) store(static_cast<float*>(a.out) + at, y, left);
  else if (a.dtype == DType::bfloat16) store(static_cast<BF16*>(a.out) + at, y, left);
  else store(static_cast<FP16*>(a.out) + at, y, left);
}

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

// Turns and rounds one row. Its words go to `to`, in blocks of kDepth that lie `block_stride` apart.
template <class T> RoundedRow round_row(const T* from, int64_t inputs, float* turned, float* to, int64_t block_stride) {
  Vec largest = {}, poison = {};
  for (int64_t first = 0; first < inputs; first += kTurn) {
    Vec values[kTurnVectors];
    FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) values[i] = load(from + first + i * kLanes, inputs - first - i * kLanes);
    turn(values);
    poison += values[0] * 0.f;  // a maximum can lose a NaN, and the turn has spread any to every value
    FAITHSUM_UNROLL for (int i = 0; i < kTurnVectors; ++i) {
      store(turned + first + i * kLanes, values[i]);
      largest = greater(largest, -negative_magnitude(values[i]));
    }
  }
  const float most = greater(max_lanes(largest), kLeastMagnitude) + sum_lanes(poison), factor = 127.f / most;
  using Inputs = Input __attribute__((vector_size(kLanes * sizeof(Input))));
  constexpr int kPerBlock = kDepth * sizeof(Int8);
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Bits sums = {};
  for (int64_t i = 0; i < round_up(inputs, kTurn); i += kLanes) {
    Vec scaled = load(turned + i) * factor;
    asm("" : "+m"(scaled));  // rounds the product first, as the twin does, where a fused multiply-add would not
    const Bits rounded = (Bits)(scaled + kRounder) - (Bits)splat(kRounder);
    sums += rounded;
    write(reinterpret_cast<Input*>(to + i / kPerBlock * block_stride) + i % kPerBlock, __builtin_convertvector((Ints)rounded, Inputs));
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {most / 127.f, int32_t(sum)};
}

static void linear(Launch launch, const Int8LinearArgs& given) {
  const int64_t inputs = round_up(given.inputs, kTurn), rows = given.rows;
  const int64_t x_size = round_up(input_words<Int8>(inputs), kDepth) * rows, scratch_size = kLinearScratch + inputs;
  float* const x = workspace(x_size + launch.threads * scratch_size + 2 * rows);
  RoundedRow* const rounded = reinterpret_cast<RoundedRow*>(x + x_size + launch.threads * scratch_size);
  RoundedProduct product = {given, rounded, launch.dtype};
  product.inputs = inputs;
#pragma omp parallel num_threads(launch.threads)
  {
    float* const scratch = x + x_size + omp_get_thread_num() * scratch_size;
#pragma omp for
    for (int64_t row = 0; row < rows; ++row) {
      const auto round = [&](auto* all) { return round_row(all + row * given.inputs, given.inputs, scratch, x + row * kDepth, rows * kDepth); };
      rounded[row] = launch.dtype == DType::float32    ? round(static_cast<const float*>(given.x))
                     : launch.dtype == DType::bfloat16 ? round(static_cast<const BF16*>(given.x))
                                                       : round(static_cast<const FP16*>(given.x));
    }
    multiply<Int8>(product, x, scratch);
  }
}

extern constexpr Int8Kernels int8_kernels = {FAITHSUM_NAME(FAITHSUM_ISA), kPanel, sizeof(Int8), kWeightOffset, linear};

}  // namespace faithsum::cpu::FAITHSUM_ISA
