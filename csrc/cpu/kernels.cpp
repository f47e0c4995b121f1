// Compiled once per instruction set, into the namespace FAITHSUM_ISA. The headers use no standard-library
// functions: the linker would keep one copy of each, possibly built for a set that the processor lacks.
#include "attention.h"
#include "layer_steps.h"
#include "linear.h"
#include "vocabulary.h"

#define FAITHSUM_BY_DTYPE(kernel)                                       \
  [](Launch launch, const auto& args) {                                 \
    switch (launch.dtype) {                                             \
      case DType::float32: return kernel<float>(args, launch.threads);  \
      case DType::bfloat16: return kernel<BF16>(args, launch.threads);  \
      case DType::float16: return kernel<FP16>(args, launch.threads);   \
    }                                                                   \
  }

namespace faithsum::cpu::FAITHSUM_ISA {

extern constexpr Kernels kernels = {
    FAITHSUM_NAME(FAITHSUM_ISA),
    kPanel,
#ifdef FAITHSUM_AMX
    amx::kRows,
#else
    kTileRows,
#endif
    FAITHSUM_BY_DTYPE(pack),
    FAITHSUM_BY_DTYPE(linear),
    FAITHSUM_BY_DTYPE(add_norm),
    FAITHSUM_BY_DTYPE(add_layer_norm),
    FAITHSUM_BY_DTYPE(rotate_and_store),
    FAITHSUM_BY_DTYPE(gated_silu),
    FAITHSUM_BY_DTYPE(gated_gelu),
    FAITHSUM_BY_DTYPE(attention),
    FAITHSUM_BY_DTYPE(pick),
    FAITHSUM_BY_DTYPE(divergence),
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
