// Attention in bf16 on AMX's tiles. For each segment of keys: all scores, one softmax, then the weighted values.
//
// A tile computes each sum alone, and a key's lane follows from its position. So a row gets the same bits whether
// it is decoded by itself or prefilled among hundreds.
#pragma once

#include "amx.h"
#include "attention_segment.h"

namespace faithsum::cpu::FAITHSUM_ISA {

// 2^x within 3e-6 of its size, and 0 at -infinity: a polynomial in x's fraction, scaled by its whole part.
FAITHSUM_INLINE Vec power_of_two(Vec x) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec series = fused(fraction, splat(1.3534167e-2f), splat(5.2011464e-2f));
  series = fused(fused(series, fraction, splat(.24144275f)), fraction, splat(.69300383f));
  return _mm512_scalef_ps(fused(series, fraction, splat(1.0000026f)), x);
}

// Lane i of the result combines the lanes of vectors[i], in an order that is the same for every i.
template <int N = kLanes, class Combine> FAITHSUM_INLINE Vec reduce_each(const Vec* vectors, Combine combine) {
  if constexpr (N == 1) {
    return vectors[0];
  } else {
    const Vec a = reduce_each<N / 2>(vectors, combine), b = reduce_each<N / 2>(vectors + N / 2, combine);
    return combine(evens(a, b), odds(a, b));
  }
}

// out [16 Down, 16 Across] = left [16 Down, words] times Across panels of [words, 16]. Strides are in words.
template <int Down, int Across>
FAITHSUM_INLINE void multiply_tiles(const float* left, int64_t left_stride, const float* panels, int64_t panel_stride,
                                    int64_t words, float* out, int64_t out_stride) {
  amx::zero<0>();
  if constexpr (Across == 2) amx::zero<1>();
  if constexpr (Down == 2) amx::zero<2>();
  if constexpr (Down == 2 && Across == 2) amx::zero<3>();
  for (const float* end = left + words; left < end; left += amx::kWords, panels += amx::kSize) {
    amx::load<4>(left, 4 * left_stride), amx::load_once<6>(panels, 64), amx::multiply_add_bf16<0, 4, 6>();
    if constexpr (Across == 2) amx::load_once<7>(panels + panel_stride, 64), amx::multiply_add_bf16<1, 4, 7>();
    if constexpr (Down == 2) amx::load<5>(left + amx::kRows * left_stride, 4 * left_stride), amx::multiply_add_bf16<2, 5, 6>();
    if constexpr (Down == 2 && Across == 2) amx::multiply_add_bf16<3, 5, 7>();
  }
  amx::store<0>(out, 4 * out_stride);
  if constexpr (Across == 2) amx::store<1>(out + amx::kWords, 4 * out_stride);
  if constexpr (Down == 2) amx::store<2>(out + amx::kRows * out_stride, 4 * out_stride);
  if constexpr (Down == 2 && Across == 2) amx::store<3>(out + amx::kRows * out_stride + amx::kWords, 4 * out_stride);
}

class TileAttention : PieceRows<BF16> {
 public:
  // A thread holds one while it attends and merges. Tiny weights become 0, since subnormal numbers are slow.
  struct ThreadState {
    const amx::InUse tiles;
    const unsigned control = _mm_getcsr();
    ThreadState() { _mm_setcsr(control | _MM_FLUSH_ZERO_ON); }
    ~ThreadState() { _mm_setcsr(control); }
  };

  TileAttention(const AttentionArgs& args, const Partials& partials, int64_t most_rows, int64_t most_sentences, Arena& arena)
      : PieceRows(args, partials, most_rows, arena), words(DotWords<BF16>::count(args.dim)),
        plain(args.scale > 0 && args.softcap == 0 && !args.position_bias) {
    queries = arena.take(round_up(most_rows, kBandRows) * words), copied = arena.take(kRunKeys * words);
    key_panels = arena.take(kSegmentKeys * words), value_panels = arena.take(kSegmentKeys * words);
    query_panel = arena.take(words * kLanes), scores = arena.take(kBandRows * kScoreStride);
    value_sums = arena.take(kBandRows * 2 * words), mass = arena.take(kBandRows * most_sentences);
  }

  // The first keys of `following` are fetched during this work's last.
  void run(Work work, Work following) {
    begin_rows(work, [&](int64_t row, const BF16* query) { DotWords<BF16>::fill(queries + row * words, query, a.dim); });
    if (rows <= kLanes) transpose(queries, words, words, query_panel, kLanes);
    first_sentence = end_sentence = 0;
    const int32_t reach_end = find_first(*now, work);
    for (bool more = now->end; more;) {
      next->follow(*now, a.spans + piece.first_span + piece.spans, reach_end);
      more = next->end;
      if (!more && following.piece) find_first(*next, following);
      ahead = next->prefetcher();
      while (first_sentence < piece.sentences && sentence(first_sentence).end <= now->start) ++first_sentence;
      while (end_sentence < piece.sentences && sentence(end_sentence).start < now->start + now->end) ++end_sentence;
      if (rows <= kLanes) attend_few();
      else attend_many();
      KeySegment* const done = now;
      now = next, next = done;
    }
    end_rows();
  }

 private:
  static constexpr int kBandRows = 2 * amx::kRows;            // rows that are attended together
  static constexpr int kScoreStride = kSegmentKeys + kLanes;  // the extra line spreads rows over the cache's sets
  static constexpr int kValuePanel = kSegmentKeys / 2 * kLanes;
  // The next segment is prefetched in small steps. Scoring and the softmax each take steps in proportion to their time.
  static constexpr int kScoreFetches = 5, kSoftmaxFetches = 24;
  static constexpr float kLog2E = 1.44269504f;

  const int64_t words;  // in a query or a key
  const bool plain;     // a score is a positive multiple of its dot product
  float *queries, *query_panel, *copied, *key_panels, *value_panels;
  // For a band's rows. Their weights, in bf16, overwrite the first half of their scores.
  float *scores, *value_sums, *mass;
  alignas(64) float kept[kBandRows], added[kBandRows];
  KeySegment segments[2], *now = segments, *next = segments + 1;
  Prefetcher ahead;                      // of `next`
  int32_t first_sentence, end_sentence;  // those with keys in this segment
  int32_t left, right;                   // the band's columns, in whole runs

  // Returns the position at which the work's keys end.
  int32_t find_first(KeySegment& segment, Work work) const {
    const Span* const spans = a.spans + work.piece->first_span;
    const Reach reach = Reach::of(a, *work.piece);
    segment.find(spans, spans + work.piece->spans, reach, of_head(a.keys, work.kv_head), of_head(a.values, work.kv_head), a.dim);
    return reach.end;
  }

  // The columns in which a query at this position may see keys.
  int32_t first_seen(int32_t position) const { return greater<int64_t>(now->first, int64_t(position) + 1 - a.window - now->start); }
  int32_t end_seen(int32_t position) const { return lesser(now->end, position + 1 - now->start); }

  // With few rows, memory sets the pace. So every loop prefetches, and what the loops write stays in the first cache.
  void attend_few() {
    left = now->first / kRunKeys * kRunKeys, right = round_up(now->end, kRunKeys);
    score_few();
    weigh(0, 0, rows, ceil_div(kSoftmaxFetches, rows));
    for (int64_t i = 0; i < words; i += 2 * kLanes) with_constant<2>((words - i) / kLanes, [&](auto n) { sum_few_values<n>(i); });
    ahead.finish();
    add_band(0, rows);
  }

  // The tiles read the keys in place, and their few scores are transposed instead, one run later.
  __attribute__((noinline)) void score_few() {
    Prefetcher fetch = ahead;
    const int64_t size = words, steps = ceil_div(kScoreFetches * size, 32);
    const auto by_key = [&](int32_t c) { return key_panels + c % (2 * kRunKeys) * kLanes; };
    for (int32_t c = left; c <= right; c += kRunKeys) {
      if (c < right) multiply_tiles<2, 1>(now->key_rows(c, copied), size, query_panel, 0, size, by_key(c), kLanes);
      fetch.steps(steps);
      if (c > left)
        for (int32_t k = c - kRunKeys; k < c; k += kLanes) transpose(by_key(k), kLanes, rows, scores + k, kScoreStride), fetch.steps(steps);
    }
    ahead = fetch;
  }

  // For 32 dimensions in each of `Parts`, from the word `first` on. Values are paired one run before the tiles read them.
  template <int Parts> __attribute__((noinline)) void sum_few_values(int64_t first) {
    Prefetcher fetch = ahead;
    const int64_t size = words;
    const auto pairs = [&](int32_t c) { return value_panels + c / kRunKeys % 2 * 4 * amx::kSize; };
    amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    for (int32_t c = left; c <= right; c += kRunKeys) {
      if (c < right) {
        const float* const values = now->value_rows(c, copied) + first;
        FAITHSUM_UNROLL for (int part = 0; part < Parts; ++part)
          pair_rows(values + part * kLanes, size, pairs(c) + 2 * part * amx::kSize, amx::kSize,
                    [&](int pair) { if (pair % 2) fetch.step(); });
      }
      if (c == left) continue;
      const float* const tiles = pairs(c - kRunKeys);
      amx::load<4>(scores + (c - kRunKeys) / 2, 4 * kScoreStride);
      amx::load<5>(tiles, 64), amx::multiply_add_bf16<0, 4, 5>();
      amx::load<6>(tiles + amx::kSize, 64), amx::multiply_add_bf16<1, 4, 6>();
      if constexpr (Parts == 2) {
        amx::load<7>(tiles + 2 * amx::kSize, 64), amx::multiply_add_bf16<2, 4, 7>();
        amx::load<5>(tiles + 3 * amx::kSize, 64), amx::multiply_add_bf16<3, 4, 5>();
      }
    }
    float* const out = value_sums + 2 * first;
    amx::store<0>(out, 8 * size), amx::store<1>(out + kLanes, 8 * size);
    if constexpr (Parts == 2) amx::store<2>(out + 2 * kLanes, 8 * size), amx::store<3>(out + 3 * kLanes, 8 * size);
    ahead = fetch;
  }

  // With many rows, the segment is laid out once for all their bands.
  void attend_many() {
    for (int64_t c = now->first / kRunKeys * kRunKeys, size = words; c < now->end; c += kRunKeys) {
      const float* const keys = now->key_rows(c, copied);
      for (int k = 0; k < kRunKeys; k += kLanes) transpose(keys + k * size, size, size, key_panels + (c + k) * size, kLanes);
      const float* const values = now->value_rows(c, copied);
      for (int64_t i = 0; i < size; i += kLanes)
        pair_rows(values + i, size, value_panels + 2 * i / kLanes * kValuePanel + c / 2 * kLanes, kValuePanel, [](int) {});
    }
    for (int64_t row = 0; row < rows; row += kBandRows)
      with_constant<2>(ceil_div(rows - row, amx::kRows), [&](auto n) { attend_band<n>(row, lesser<int64_t>(kBandRows, rows - row)); });
  }

  template <int Down> void attend_band(int64_t first_row, int count) {
    int32_t low = INT32_MAX, high = 0;
    for (int r = 0; r < count; ++r) low = lesser(low, positions[first_row + r]), high = greater(high, positions[first_row + r]);
    if (first_seen(low) >= end_seen(high)) return;
    left = first_seen(low) / kRunKeys * kRunKeys, right = round_up(end_seen(high), kRunKeys);
    for (int64_t c = left, size = words; c < right; c += kRunKeys)
      multiply_tiles<Down, 2>(queries + first_row * size, size, key_panels + c * size, kLanes * size, size, scores + c, kScoreStride);
    for (int r = 0; r < count; r += kLanes) weigh(first_row, r, lesser(kLanes, count - r), ceil_div(kSegmentKeys, rows));
    for (int64_t i = 0, width = 2 * words; i < width; i += 2 * kLanes) {
      const float* const panels = value_panels + i / kLanes * kValuePanel + left / 2 * kLanes;
      multiply_tiles<Down, 2>(scores + left / 2, kScoreStride, panels, kValuePanel, (right - left) / 2, value_sums + i, width);
    }
    add_band(first_row, count);
  }

  // Adds the position bias to a row's dot products, and scales and caps them.
  __attribute__((noinline)) void adjust(int64_t row, float* own) const {
    const Scoring rule = scoring;
    const float* const bias = a.position_bias ? bias_of(row) : nullptr;
    const int32_t reach = a.bias_reach, place = entry_of(row).place - now->start;
    const Vec unscale = splat(1 / a.scale);
    for (int32_t c = left, stop = right; c < stop; c += kLanes) {
      Vec dots = load(own + c);
      if (const int32_t offset = c - place; bias) {
        const Ints offsets = lesser(Ints{} + reach, greater(Ints{} - reach, offset + lane_index()));
        const Vec biases = offset >= reach                              ? splat(bias[reach])
                           : offset + kLanes <= -reach                    ? splat(bias[-reach])
                           : offset >= -reach && offset + kLanes <= reach ? load(bias + offset)
                                                                          : (Vec)_mm512_i32gather_ps((__m512i)offsets, bias, 4);
        dots = fused(biases, unscale, dots);
      }
      store(own + c, rule.scaled(dots));
    }
  }

  // Sets the scores of the keys that a row does not see to -infinity.
  FAITHSUM_INLINE void mask(int64_t row, float* own) const {
    const int32_t first = first_seen(positions[row]), end = end_seen(positions[row]);
    const bool tail_only = first <= left && !now->has_gaps;
    for (int32_t c = tail_only ? greater(left, end / kLanes * kLanes) : left, stop = right; c < stop; c += kLanes) {
      const Ints column = c + lane_index();
      const Vec present = read<Ints>(now->slots + c) >= 0 ? load(own + c) : splat(-kInfinity);
      store(own + c, (Bits)(column - first) < uint32_t(greater(0, end - first)) ? present : splat(-kInfinity));
    }
  }

  // Turns the dot products of up to kLanes rows of a band into weights, and joins their totals to the rows' results.
  __attribute__((noinline)) void weigh(int64_t band_row, int first, int count, int32_t fetches) {
    const float factor = plain ? a.scale : 1.f;
    const int32_t start = left, stop = right;
    Vec by_row[kLanes];
    alignas(64) float old_most[kLanes] = {}, old_total[kLanes] = {}, shifts[kLanes];
    for (int r = count; r < kLanes; ++r) by_row[r] = Vec{};
    for (int r = 0; r < count; ++r) {
      const int64_t row = band_row + first + r;
      float* const own = scores + (first + r) * kScoreStride;
      if (!plain) adjust(row, own);
      mask(row, own);
      Vec even = splat(-kInfinity), odd = even;
      for (int32_t c = start; c < stop; c += kRunKeys)
        even = _mm512_max_ps(even, load(own + c)), odd = _mm512_max_ps(odd, load(own + c + kLanes));
      by_row[r] = _mm512_max_ps(even, odd);
      old_most[r] = results[row].scale->most, old_total[r] = results[row].scale->total;
      if (a.key_weights)
        for (int64_t c = start, width = a.key_width - now->start; c < lesser<int64_t>(stop, width); c += kLanes)
          store(kept_scores(row) + now->start + c, load(own + c) * factor, width - c);
    }
    const Vec most = greater(splat(kNoScore), factor * reduce_each(by_row, [](Vec x, Vec y) -> Vec { return _mm512_max_ps(x, y); }));
    store(shifts, most * -kLog2E);
    for (int r = 0; r < count; ++r) {
      float* const own = scores + (first + r) * kScoreStride;
      const Vec slope = splat(factor * kLog2E), shift = splat(shifts[r]);
      if (results[band_row + first + r].sentences) {
        alignas(64) float weights[kSegmentKeys];
        by_row[r] = exponentiate<true>(own, start, stop, slope, shift, weights);
        pool(weights, mass + (first + r) * (end_sentence - first_sentence));
      } else {
        by_row[r] = exponentiate<false>(own, start, stop, slope, shift, nullptr);
      }
      ahead.steps(fetches);
    }
    const Joined joined = join(load(old_most), load(old_total), most, reduce_each(by_row, [](Vec x, Vec y) { return x + y; }));
    store(kept + first, joined.kept), store(added + first, joined.added);
    for (int r = 0; r < count; ++r) *results[band_row + first + r].scale = {joined.most[r], joined.total[r]};
  }

  // Writes 2^(slope * score + shift) in bf16, and in fp32 too if `Keep`. The lanes of the result add up to their sum.
  template <bool Keep>
  static FAITHSUM_INLINE Vec exponentiate(float* own, int32_t start, int32_t stop, Vec slope, Vec shift, float* weights) {
    Vec total = {};
    for (uint64_t c = start; c < uint64_t(stop); c += kRunKeys) {
      const Vec low = power_of_two(fused(load(own + c), slope, shift)), high = power_of_two(fused(load(own + c + kLanes), slope, shift));
      total += low + high;
      write(own + c / 2, _mm512_cvtne2ps_pbh(high, low));
      if constexpr (Keep) store(weights + c, low), store(weights + c + kLanes, high);
    }
    return total;
  }

  // Sums a row's weights over each of the segment's sentences.
  void pool(const float* weights, float* sums) const {
    for (int32_t s = first_sentence; s < end_sentence; ++s) {
      const int32_t first = greater(left, sentence(s).start - now->start), end = lesser(right, sentence(s).end - now->start);
      Vec sum = {};
      for (int32_t c = first / kLanes * kLanes; first < end && c < end; c += kLanes)
        sum += (Bits)(lane_index() + (c - first)) < uint32_t(end - first) ? load(weights + c) : Vec{};
      *sums++ = sum_lanes(sum);
    }
  }

  FAITHSUM_INLINE void add_band(int64_t first_row, int count) {
    const int64_t width = 2 * words, sentences = end_sentence - first_sentence;
    for (int r = 0; r < count; ++r) {
      const Sums result = results[first_row + r];
      const Sums later = {nullptr, value_sums + r * width, mass + r * sentences, result.sentences ? sentences : 0};
      add_scaled(result, kept[r], later, added[r], first_sentence, dim);
    }
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
