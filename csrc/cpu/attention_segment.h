// Finds a piece's keys one segment at a time, and lays them out as AMX's tiles need them.
#pragma once

#include "attention_piece.h"
#include "words.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int kRunKeys = 32;  // one tile of weights holds this many
static_assert(kSegmentKeys % kRunKeys == 0);

// Transposes kLanes rows of `words` words, a multiple of 4. Word j of row i goes to to[j * to_stride + i].
FAITHSUM_INLINE void transpose(const float* from, int64_t stride, int64_t words, float* to, int64_t to_stride) {
  for (int64_t j = 0; j < words; j += 4) {
    Vec columns[4];
    load_columns(columns, [&](int lane) { return from + lane * stride + j; });
    FAITHSUM_UNROLL for (int n = 0; n < 4; ++n) store(to + (j + n) * to_stride, columns[n]);
  }
}

// From kRunKeys rows of 32 values to two tiles, [kRunKeys / 2, 16] each, in which a word holds the values of two rows.
// It calls between() after each pair of rows.
template <class Between> FAITHSUM_INLINE void pair_rows(const float* from, int64_t stride, float* to, int64_t to_second, Between between) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);  // unpacking works within each 16 bytes
  for (int pair = 0; pair < kRunKeys / 2; ++pair, from += 2 * stride, to += kLanes) {
    const __m512i even = _mm512_permutexvar_epi64(order, read<__m512i>(from));
    const __m512i odd = _mm512_permutexvar_epi64(order, read<__m512i>(from + stride));
    write(to, _mm512_unpacklo_epi16(even, odd)), write(to + to_second, _mm512_unpackhi_epi16(even, odd));
    between(pair);
  }
}

// Fetches a segment's keys and values from memory a little at a time. A loop takes a copy, which stays in registers.
struct Prefetcher {
  static constexpr int kStep = 64;  // numbers of each
  // Offsets in a head's cache. An empty stretch ends the list.
  struct Stretch {
    int64_t start, end;
  };
  const BF16 *keys, *values;
  Stretch now;
  const Stretch* later;

  FAITHSUM_INLINE void step() {
    if (now.start >= now.end) {
      if (later->start == later->end) return;
      now = *later++;
    }
    FAITHSUM_UNROLL for (int i = 0; i < kStep; i += 32)
      __builtin_prefetch(keys + now.start + i, 0, 2), __builtin_prefetch(values + now.start + i, 0, 2);
    now.start += kStep;
  }
  FAITHSUM_INLINE void steps(int64_t count) {
    for (int64_t i = 0; i < count; ++i) step();
  }
  FAITHSUM_INLINE void finish() {
    while (now.start < now.end || later->start != later->end) step();
  }
};

// Column c is the key at position start + c, wherever it lies in the cache. A column with no key reads as zeros.
class KeySegment {
 public:
  int32_t start, first, end;  // the first and last key are in columns `first` and `end` - 1; with no keys, end is 0
  bool has_gaps;              // between those
  alignas(64) int32_t slots[kSegmentKeys];  // -1 for no key

  // Becomes the first segment that has some of the spans' keys at positions in `reach`.
  void find(const Span* spans, const Span* spans_end, Reach reach, const BF16* head_keys, const BF16* head_values, int64_t size) {
    while (spans < spans_end && spans->position + spans->length <= reach.first) ++spans;
    rest = spans, keys = head_keys, values = head_values, dim = size, first = end = 0, stretches[0] = {};
    const int32_t position = spans < spans_end ? greater(reach.first, spans->position) : reach.end;
    if (position >= reach.end) return;
    start = position / kSegmentKeys * kSegmentKeys, first = position - start;
    __builtin_memset(slots, -1, sizeof slots);
    int32_t count = 0, listed = 0;
    for (const int32_t stop = lesser(reach.end - start, kSegmentKeys); spans < spans_end && spans->position - start < stop; ++spans) {
      const int32_t column = spans->position - start, low = greater(first, column), shift = spans->slot - column;
      const int32_t high = end = lesser(stop, column + spans->length);
      for (int32_t c = low; c < high; ++c) slots[c] = shift + c;
      if (listed < kMostStretches) stretches[listed++] = {(shift + low) * dim, (shift + high) * dim};
      count += high - low;
    }
    has_gaps = count < end - first, stretches[listed] = {};
  }

  void follow(const KeySegment& before, const Span* spans_end, int32_t reach_end) {
    find(before.rest, spans_end, {before.start + kSegmentKeys, reach_end}, before.keys, before.values, before.dim);
  }

  Prefetcher prefetcher() const { return {keys, values, {}, stretches}; }

  // kRunKeys columns as rows of DotWords<BF16>::count(dim) words: in the cache if they lie so there, or else in `copy`.
  FAITHSUM_INLINE const float* key_rows(int32_t column, float* copy) const { return rows_of(keys, column, copy); }
  FAITHSUM_INLINE const float* value_rows(int32_t column, float* copy) const { return rows_of(values, column, copy); }

 private:
  static constexpr int kMostStretches = 16;  // any others are not prefetched
  const Span* rest;                          // no span before it has keys in this segment or a later one
  const BF16 *keys, *values;
  int64_t dim;
  Prefetcher::Stretch stretches[kMostStretches + 1];

  FAITHSUM_INLINE const float* rows_of(const BF16* cache, int32_t column, float* copy) const {
    const Ints in_turn = slots[column] + lane_index();
    const Ints apart = (read<Ints>(slots + column) ^ in_turn) | (read<Ints>(slots + column + kLanes) ^ (in_turn + kLanes));
    if (dim % 32 || slots[column] < 0 || _mm512_test_epi32_mask((__m512i)apart, (__m512i)apart)) return gather(cache, column, copy);
    return reinterpret_cast<const float*>(cache + slots[column] * dim);
  }

  __attribute__((noinline)) const float* gather(const BF16* cache, int32_t column, float* copy) const {
    const int64_t size = dim, words = DotWords<BF16>::count(size);
    for (int64_t i = 0; i < size; i += 32) {
      const __mmask32 inside = size - i >= 32 ? ~0u : (1u << (size - i)) - 1;
      for (int k = 0; k < kRunKeys; ++k) {
        const int32_t slot = slots[column + k];
        write(copy + k * words + i / 2, slot < 0 ? _mm512_setzero_si512() : _mm512_maskz_loadu_epi16(inside, cache + slot * size + i));
      }
    }
    return copy;
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
