#include <stdexcept>

#include "copy_mixture.h"

namespace faithsum::copy {

constexpr int kThreads = 512;

// Row calls these from code that is compiled for the host too, where it never runs with this team.
struct Block {
  double* shared;
  int thread;

  FAITHSUM_SHARED int rank() const { return thread; }
  FAITHSUM_SHARED int size() const { return kThreads; }
  FAITHSUM_SHARED void wait() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
  FAITHSUM_SHARED double sum(double x) const { return reduce<false>(x); }
  FAITHSUM_SHARED double max(double x) const { return reduce<true>(x); }

  // A fixed tree, so the order of additions never changes.
  template <bool Max> FAITHSUM_SHARED double reduce(double x) const {
    shared[thread] = x;
    for (int half = kThreads / 2; half > 0; half /= 2) {
      wait();
      if (thread < half) shared[thread] = Max ? fmax(shared[thread], shared[thread + half]) : shared[thread] + shared[thread + half];
    }
    wait();
    x = shared[0];
    wait();
    return x;
  }
};

template <class Logit> __global__ void __launch_bounds__(kThreads) mix(const __grid_constant__ Args args) {
  __shared__ double shared[kThreads];
  Row<Logit, Block>(args, blockIdx.x, {shared, int(threadIdx.x)}).run();
}

void run_on_cuda(const Args& args, DType dtype, uintptr_t stream) {
  with_logit_type(dtype, [&](auto logit) {
    mix<decltype(logit)><<<args.documents * args.steps, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(args);
  });
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace faithsum::copy
