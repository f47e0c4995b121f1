// The element-wise steps of a decoder layer, each fused into one pass over a row.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int64_t kRowsWorthThreads = 8;

template <class T> FAITHSUM_INLINE float inverse_rms(const T* x, int64_t width, float eps) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = load(x + i, width - i);
    squares += value * value;
  }
  return 1.f / __builtin_sqrtf(sum_lanes(squares) / width + eps);
}

template <class T> void add_norm(const NormArgs& a, int threads) {
  const T *update = static_cast<const T*>(a.update), *weight = static_cast<const T*>(a.weight);
#pragma omp parallel for num_threads(threads) if (a.rows >= kRowsWorthThreads)
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t width = a.width, first = row * width;
    float* x = a.residual + first;
    if (update)
      for (int64_t i = 0; i < width; i += kLanes)
        store(x + i, load(x + i, width - i) + load(update + first + i, width - i), width - i);
    const float scale = inverse_rms(x, width, a.eps);
    for (int64_t i = 0; i < width; i += kLanes)
      store(static_cast<T*>(a.out) + first + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

template <class T> void add_layer_norm(const LayerNormArgs& a, int threads) {
  const T *update = static_cast<const T*>(a.update), *weight = static_cast<const T*>(a.weight);
#pragma omp parallel for num_threads(threads) if (a.rows >= kRowsWorthThreads)
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t width = a.width, first = row * width;
    float* x = a.residual + first;
    Vec total = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec sum = load(x + i, width - i) + (update ? load(update + first + i, width - i) : Vec{});
      store(x + i, sum, width - i);
      total += sum;
    }
    const float mean = sum_lanes(total) / width;
    for (int64_t i = 0; i < width; i += kLanes) store(x + i, load(x + i, width - i) - mean, width - i);
    const float scale = inverse_rms(x, width, a.eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec y = load(x + i, left) * scale * load(weight + i, left) + load(static_cast<const T*>(a.bias) + i, left);
      store(x + i, y, left), store(static_cast<T*>(a.out) + first + i, y, left);
    }
  }
}

template <class T> void rotate_head(const RotaryArgs& a, int64_t row, const T* from, const void* norm, T* to) {
  const int64_t half = a.dim / 2;
  const T* weight = static_cast<const T*>(norm);
  const float scale = weight ? inverse_rms(from, a.dim, a.eps) : 1.f;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Vec low = load(from + i, left), high = load(from + half + i, left);
    if (weight) low *= scale * load(weight + i, left), high *= scale * load(weight + half + i, left);
    const Vec cos = load(a.cos + row * half + i, left), sin = load(a.sin + row * half + i, left);
    store(to + i, low * cos - high * sin, left);
    store(to + half + i, high * cos + low * sin, left);
  }
}

template <class T> void rotate_and_store(const RotaryArgs& a, int threads) {
#pragma omp parallel for num_threads(threads) if (a.rows >= kRowsWorthThreads)
  for (int64_t row = 0; row < a.rows; ++row) {
    const T* query = static_cast<const T*>(a.query) + row * a.query_stride;
    const T* key = static_cast<const T*>(a.key) + row * a.key_stride;
    const T* value = static_cast<const T*>(a.value) + row * a.value_stride;
    for (int64_t head = 0; head < a.heads; ++head)
      rotate_head(a, row, query + head * a.dim, a.query_norm, static_cast<T*>(a.out) + (row * a.heads + head) * a.dim);
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      const int64_t at = (head * a.capacity + a.slots[row]) * a.dim;
      rotate_head(a, row, key + head * a.dim, a.key_norm, static_cast<T*>(a.key_cache) + at);
      __builtin_memcpy(static_cast<T*>(a.value_cache) + at, value + head * a.dim, a.dim * sizeof(T));
    }
  }
}

// Both activations are x·sigmoid(z). For SiLU z = x; for GELU's tanh form z = 2·sqrt(2/π)·(x + 0.044715·x³).
template <class T, bool kGelu> void gated(const GateArgs& a, int threads) {
#pragma omp parallel for num_threads(threads) if (a.rows >= kRowsWorthThreads)
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t width = a.width;
    const T* gate = static_cast<const T*>(a.gate) + row * a.gate_stride;
    const T* up = static_cast<const T*>(a.up) + row * a.up_stride;
    T* out = static_cast<T*>(a.out) + row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec x = load(gate + i, width - i);
      const Vec z = kGelu ? x * (1.5957691216f + 0.0713548163f * x * x) : x;
      store(out + i, x * sigmoid(z) * load(up + i, width - i), width - i);
    }
  }
}

template <class T> void gated_silu(const GateArgs& a, int threads) { gated<T, false>(a, threads); }
template <class T> void gated_gelu(const GateArgs& a, int threads) { gated<T, true>(a, threads); }

}  // namespace faithsum::cpu::FAITHSUM_ISA
