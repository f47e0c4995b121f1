// Chooses among the instruction sets at run time, and owns the kernels' working memory.
#include <memory>
#include <vector>
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef FAITHSUM_WITH_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "kernels.h"

namespace faithsum::cpu {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace amx { extern const Kernels kernels; }
namespace int8_portable { extern const Int8Kernels int8_kernels; }
namespace int8_avx2 { extern const Int8Kernels int8_kernels; }
namespace int8_avx2_vnni { extern const Int8Kernels int8_kernels; }
namespace int8_avx512_vnni { extern const Int8Kernels int8_kernels; }
namespace int8_amx { extern const Int8Kernels int8_kernels; }
namespace int8_arm_dot { extern const Int8Kernels int8_kernels; }

#ifdef __x86_64__
static bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}
static bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

#ifdef FAITHSUM_WITH_AMX
// Linux lets a process use the tiles only once it has asked, since they enlarge every signal's frame.
static bool may_use_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return has_avx512() && __builtin_cpu_supports("avx512bf16") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBf16TilesAndInt8) == kBf16TilesAndInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#ifdef FAITHSUM_WITH_AMX
  if (may_use_amx()) found.push_back(&amx::kernels);
#endif
#ifdef __x86_64__
#ifdef FAITHSUM_EMULATE_BF16
  const bool has_bf16 = has_avx512();
#else
  const bool has_bf16 = has_avx512() && __builtin_cpu_supports("avx512bf16");
#endif
  if (has_bf16) found.push_back(&avx512_bf16::kernels);
  if (has_avx512()) found.push_back(&avx512::kernels);
  if (has_avx2()) found.push_back(&avx2::kernels);
#endif
  found.push_back(&portable::kernels);
  found.push_back(nullptr);
  return found;
}

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found.data();
}

static std::vector<const Int8Kernels*> detect_int8() {
  std::vector<const Int8Kernels*> found;
#ifdef FAITHSUM_WITH_AMX
  if (may_use_amx()) found.push_back(&int8_amx::int8_kernels);
#endif
#ifdef __x86_64__
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) found.push_back(&int8_avx512_vnni::int8_kernels);
#ifdef FAITHSUM_WITH_AVX2_VNNI
  unsigned eax, ebx, ecx, edx;
  const bool has_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
  if (has_avx2() && has_vnni) found.push_back(&int8_avx2_vnni::int8_kernels);
#elif defined(FAITHSUM_EMULATE_VNNI)
  if (has_avx2()) found.push_back(&int8_avx2_vnni::int8_kernels);
#endif
  if (has_avx2()) found.push_back(&int8_avx2::int8_kernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&int8_arm_dot::int8_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&int8_arm_dot::int8_kernels);
#endif
  found.push_back(&int8_portable::int8_kernels);
  found.push_back(nullptr);
  return found;
}

const Int8Kernels* const* supported_int8_kernels() {
  static const std::vector<const Int8Kernels*> found = detect_int8();
  return found.data();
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
