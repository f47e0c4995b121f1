// Chooses among the instruction sets at run time, and owns the kernels' working memory.
#include <memory>
#include <vector>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels.h"

namespace faithsum::cpu {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef FAITHSUM_EMULATE_BF16
  const bool has_bf16 = has_avx512;
#else
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  if (has_bf16) found.push_back(&avx512_bf16::kernels);
  if (has_avx512) found.push_back(&avx512::kernels);
  if (has_avx2) found.push_back(&avx2::kernels);
#endif
  found.push_back(&portable::kernels);
  found.push_back(nullptr);
  return found;
}

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found.data();
}

bool has_amx() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx >> 22 & 1;
#else
  return false;
#endif
}

float* workspace(size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local size_t held = 0;
  const size_t lines = floats / 16 + 1;
  if (lines > held) {
    held = 0;
    memory.reset();
    memory.reset(new Line[lines]);
    held = lines;
  }
  return memory[0].values;
}

}  // namespace faithsum::cpu
