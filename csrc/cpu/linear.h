// x W^T + b on weights packed once into panels of kPanel output columns. Sums are fp32 whatever the
// dtype, and each output is summed in input order, so a row's result does not depend on its batch.
#pragma once

#include "tiles.h"
#ifdef FAITHSUM_AMX
#include "amx_tiles.h"
#endif

namespace faithsum::cpu::FAITHSUM_ISA {

// Where a column lies in its panel. With no bf16 instructions, columns i and kLanes + i are stored side by side, so
// that one shift and one mask convert both to fp32.
template <class T> constexpr int packed_column(int column) {
  return std::is_same_v<Packed<T>, BF16> ? column % kLanes * 2 + column / kLanes : column;
}

template <class T> void pack(const PackArgs& a, int threads) {
  constexpr int kPer = DotWords<T>::kPerWord;
  const int64_t padded = round_up(a.inputs, kPer);
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < a.outputs; first += kPanel) {
    const T* from = static_cast<const T*>(a.weight) + first * a.inputs;
    T* to = static_cast<T*>(a.packed) + first * padded;
    for (int64_t block = 0; block < a.inputs; block += kDepth)
      for (int column = 0; column < kPanel; ++column)
        for (int64_t k = block; k < lesser(block + kDepth, padded); ++k)
          to[(k / kPer * kPanel + packed_column<T>(column)) * kPer + k % kPer] =
              first + column < a.outputs && k < a.inputs ? from[column * a.inputs + k] : T{};
  }
}

template <class T> void linear(const LinearArgs& given, int threads) {
#ifdef FAITHSUM_AMX
  using Loops = std::conditional_t<std::is_same_v<T, BF16>, AmxLoops, VectorLoops>;
#else
  using Loops = VectorLoops;
#endif
  constexpr int kPer = DotWords<T>::kPerWord, kInputs = Loops::kBlock * kPer;
  constexpr DType kDType = std::is_same_v<T, BF16> ? DType::bfloat16 : std::is_same_v<T, FP16> ? DType::float16 : DType::float32;
  const FloatProduct a = {given, given.float_out ? DType::float32 : kDType};
  const Loops loops = {a.rows, input_words<T>(a.inputs)};
  float* const x = workspace(loops.size() + threads * Loops::kScratch);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < a.rows; ++row)
      for (int64_t first = 0; first < a.inputs; first += kInputs)
        DotWords<T>::fill(x + loops.start(row) + first / kInputs * loops.block_stride(),
                          static_cast<const T*>(a.x) + row * a.inputs + first, lesser<int64_t>(kInputs, a.inputs - first));
    const PlainPanels<T> weights = {static_cast<const char*>(a.packed), loops.words};
    Loops::run(weights, a, x, x + loops.size() + omp_get_thread_num() * Loops::kScratch);
  }
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
