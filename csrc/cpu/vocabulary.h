// Reductions over the vocabulary: contrast and pick, and the divergence of two distributions.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA {

template <class T> float row_max(const T* logits, int64_t size) {
  Vec most = splat(-kInfinity);
  for (int64_t i = 0; i < size; i += kLanes) most = greater(most, fill_past(load(logits + i, size - i), size - i, -kInfinity));
  return max_lanes(most);
}

// log softmax = (logit - most) - log_total. Subtracting in two steps keeps the precision of large logits.
struct Normaliser {
  float most = 0, log_total = 0;
  FAITHSUM_INLINE Vec operator()(Vec logits) const { return logits - most - log_total; }
};

template <class T> Normaliser normaliser(const T* logits, int64_t size) {
  constexpr int64_t kRun = 64 * kLanes;  // fp32 would drop the many tiny terms of a longer sum
  const float most = row_max(logits, size);
  double total = 0;
  for (int64_t run = 0; run < size; run += kRun) {
    Vec sum = {};
    for (int64_t i = run; i < lesser(run + kRun, size); i += kLanes)
      sum += exp_nonpositive(fill_past(load(logits + i, size - i) - most, size - i, -kInfinity));
    total += sum_lanes(sum);
  }
  return {most, float(__builtin_log(total))};
}

FAITHSUM_INLINE Ints load_marks(const uint8_t* marks, int64_t left) {
  Bytes bytes = {};
  if (left >= kLanes) bytes = read<Bytes>(marks);
  else __builtin_memcpy(&bytes, marks, left);
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

constexpr int64_t kNotFinite = -1;  // in place of a token, for logits with a NaN or +infinity

template <class T> void pick(const PickArgs& a, int threads) {
#pragma omp parallel for num_threads(threads) if (a.rows > 1)
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t size = a.vocabulary;
    const PickRule rule = a.rules[row];
    const RowPair pair = a.pairs[row];
    const T* positive = static_cast<const T*>(a.logits) + pair.first * size;
    const T* negative = pair.second < 0 ? nullptr : static_cast<const T*>(a.logits) + pair.second * size;
    const Normaliser positive_log = rule.normalise ? normaliser(positive, size) : Normaliser{};
    const Normaliser negative_log = rule.normalise && negative ? normaliser(negative, size) : Normaliser{};
    const float cutoff = rule.log_cutoff > -kInfinity ? row_max(positive, size) + rule.log_cutoff : -kInfinity;

    Vec best = splat(-kInfinity);
    Ints best_token = {}, finite = ~Ints{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec logits = load(positive + i, size - i);
      Vec score = rule.positive_weight * positive_log(logits);
      finite &= logits < kInfinity;
      if (negative) {
        const Vec against = load(negative + i, size - i);
        score -= rule.negative_weight * negative_log(against);
        finite &= against < kInfinity;
      }
      if (a.marks) {
        const Ints marks = load_marks(a.marks + row * size + i, size - i);
        score = (marks & int(kPenalised)) == 0 ? score : score < 0.f ? score * rule.penalty : score / rule.penalty;
        score = (marks & int(kBanned)) == 0 ? score : splat(-kInfinity);
      }
      score = fill_past(logits < cutoff ? splat(-kInfinity) : score, size - i, -kInfinity);
      if (a.scores) store(a.scores + row * size + i, score, size - i);
      best_token = score > best ? lane_index() + int32_t(i) : best_token;
      best = greater(score, best);
    }
    const float most = max_lanes(best);
    int64_t token = size;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (best[lane] == most) token = lesser<int64_t>(token, best_token[lane]);
      if (!finite[lane]) token = kNotFinite;
    }
    a.tokens[row] = token;
  }
}

template <class T> void divergence(const DivergenceArgs& a, int threads) {
#pragma omp parallel for num_threads(threads) if (a.rows > 1)
  for (int64_t row = 0; row < a.rows; ++row) {
    constexpr int64_t kRun = 64 * kLanes;
    const int64_t size = a.vocabulary;
    const T* first = static_cast<const T*>(a.logits) + a.pairs[row].first * size;
    const T* second = static_cast<const T*>(a.logits) + a.pairs[row].second * size;
    const Normaliser first_log = normaliser(first, size), second_log = normaliser(second, size);
    double total = 0;
    for (int64_t run = 0; run < size; run += kRun) {
      Vec sum = {};
      for (int64_t i = run; i < lesser(run + kRun, size); i += kLanes) {
        // Both divergences are symmetric in p and q. With high = max(p, q) and ratio = min(p, q) / high, the mixture is
        // m = high (1 + ratio) / 2, and no exponential can overflow.
        const Vec log_p = first_log(load(first + i, size - i)), log_q = second_log(load(second + i, size - i));
        const Vec gap = negative_magnitude(log_p - log_q), ratio = exp_nonpositive(gap);
        const Vec high = exp_nonpositive(greater(log_p, log_q)), log_m_over_high = log1p_unit(ratio) - 0.69314718f;
        const Vec term = a.from_mixture ? .5f * (1.f + ratio) * (2.f * log_m_over_high - gap)
                                        : ratio * gap - (1.f + ratio) * log_m_over_high;
        sum += fill_past(high * term, size - i, 0.f);
      }
      total += sum_lanes(sum);
    }
    a.out[row] = float(total / 2);
  }
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
