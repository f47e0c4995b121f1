// Products of int8 activations and int8 or int4 weights. faithsum_fast/ops/int8.py gives the formula.
// It is compiled once for each instruction set that multiplies bytes differently.
#include "int4.h"
#include "rounding.h"
#ifdef FAITHSUM_AMX
#include "amx_tiles.h"
#endif

namespace faithsum::cpu::FAITHSUM_ISA {

// A call whose inputs have been rounded.
struct RoundedProduct : Int8LinearArgs {
  const RoundedRow* rounded;
  DType out_dtype;
  FAITHSUM_INLINE Vec results(int64_t row, int64_t column, int64_t left, Vec sum) const {
    const Ints exact = (Ints)((Bits)sum - uint32_t(kWeightOffset) * uint32_t(rounded[row].sum));
    Vec y = __builtin_convertvector(exact, Vec) * (load(scales + column, left) * rounded[row].scale);
    keep_rounded(y);  // or the compiler might fuse it with the bias for one size of batch and not for another
    return bias ? y + load(bias + column, left) : y;
  }
};

#ifdef FAITHSUM_AMX
using Loops = AmxLoops;
#else
using Loops = VectorLoops;
#endif

static void linear(Launch launch, const Int8LinearArgs& a) {
  const int64_t inputs = round_up(a.inputs, kTurn), scratch_size = Loops::kScratch + inputs;
  const Loops loops = {a.rows, input_words<Int8>(inputs)};
  float* const x = workspace(loops.size() + launch.threads * scratch_size + 2 * a.rows);
  RoundedRow* const rounded = reinterpret_cast<RoundedRow*>(x + loops.size() + launch.threads * scratch_size);
  const RoundedProduct product = {a, rounded, a.float_out ? DType::float32 : launch.dtype};
  const auto turn_of = launch.dtype == DType::float32 ? turn_input<float> : launch.dtype == DType::bfloat16 ? turn_input<BF16> : turn_input<FP16>;
  const char* const packed = static_cast<const char*>(a.packed);
#pragma omp parallel num_threads(launch.threads)
  {
    float* const scratch = x + loops.size() + omp_get_thread_num() * scratch_size;
#pragma omp for
    for (int64_t row = 0; row < a.rows; ++row)
      rounded[row] = round_row<Loops::kBlock>(scratch, inputs, turn_of(a, row, scratch), x + loops.start(row), loops.block_stride());
    if (a.multipliers) Loops::run(Int4Panels{packed, a.multipliers, loops.words}, product, x, scratch);
    else Loops::run(PlainPanels<Int8>{packed, loops.words}, product, x, scratch);
  }
}

extern constexpr Int8Kernels int8_kernels = {FAITHSUM_NAME(FAITHSUM_ISA), kPanel, sizeof(Int8), kWeightOffset, linear, choose_multipliers};

}  // namespace faithsum::cpu::FAITHSUM_ISA
