#include "copy_mixture.h"

namespace faithsum::copy {

struct OneThread {
  static constexpr int rank() { return 0; }
  static constexpr int size() { return 1; }
  static void wait() {}
  static double sum(double x) { return x; }
  static double max(double x) { return x; }
};

void run_on_cpu(const Args& args, DType dtype, int threads) {
  with_logit_type(dtype, [&](auto logit) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < args.documents * args.steps; ++row) Row<decltype(logit), OneThread>(args, row, {}).run();
  });
}

}  // namespace faithsum::copy
