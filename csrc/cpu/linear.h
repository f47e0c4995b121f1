// x W^T + b on weights packed once into panels of kPanel output columns. Sums are fp32 whatever the
// dtype, and each output is summed in input order, so a row's result does not depend on its batch.
#pragma once

#include "tiles.h"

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

template <class T> void linear(const LinearArgs& a, int threads) {
  constexpr int kPer = DotWords<T>::kPerWord;
  const int64_t words = input_words<T>(a.inputs), x_size = round_up(words, kDepth) * a.rows;
  float* const x = workspace(x_size + threads * kLinearScratch);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (int64_t block = 0; block < words; block += kDepth)
      for (int64_t row = 0; row < a.rows; ++row)
        DotWords<T>::fill(x + block * a.rows + row * kDepth, static_cast<const T*>(a.x) + row * a.inputs + block * kPer,
                          lesser<int64_t>(kDepth * kPer, a.inputs - block * kPer));
    multiply<T>(a, x, x + x_size + omp_get_thread_num() * kLinearScratch);
  }
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
