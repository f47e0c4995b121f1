#include "cuda/build_info.h"

namespace faithsum::cuda {

std::string build_info() {
  std::string targets;
  for (int architecture : {__CUDA_ARCH_LIST__})
    targets += (targets.empty() ? "sm_" : ", sm_") + std::to_string(architecture / 10);
  return std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__) + " (" + targets + ")";
}

}  // namespace faithsum::cuda
