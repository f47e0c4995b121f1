// Walks a piece's keys in blocks. Blocks start at fixed positions, wherever the keys lie in the cache.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int kBlockKeys = 64;
static_assert(kSegmentKeys % kBlockKeys == 0);

// The keys among kBlockKeys positions. Hidden positions are left out, so there may be fewer.
class KeyBlock {
 public:
  int32_t count;
  // Past `count` the last offset repeats, at a position that no query sees.
  alignas(64) int32_t positions[kBlockKeys];
  alignas(64) int64_t offsets[kBlockKeys];  // in one head's cache, in elements
  int64_t next_offset, next_count;          // the run of slots that the next block starts with, to prefetch

  // Covers the spans' keys at positions [first, end), and any before them in the same block.
  void start(const Span* first_span, int64_t spans, int64_t first, int64_t end, int64_t key_size) {
    span = first_span, spans_end = first_span + spans, stop = end, dim = key_size;
    seek(first / kBlockKeys * kBlockKeys);
  }

  // False once no key is left.
  bool advance() {
    if (!next_count) return false;
    const int64_t end = (position / kBlockKeys + 1) * kBlockKeys, size = dim;
    int32_t listed = 0;
    for (; next_count && position < end; seek(position + next_count)) {
      int64_t offset = next_offset;
      for (int32_t at = position, last = listed + next_count; listed < last; ++listed, ++at, offset += size)
        positions[listed] = at, offsets[listed] = offset;
    }
    count = listed;
    for (const int64_t last = offsets[count - 1]; listed < kBlockKeys; ++listed) positions[listed] = INT32_MAX, offsets[listed] = last;
    if (!next_count) next_offset = offsets[0];
    return true;
  }

  // How many of its keys stand before a position.
  FAITHSUM_INLINE int32_t keys_before(int32_t end) const {
    int32_t keys = lesser(count, greater(0, end - positions[0]));
    while (keys && positions[keys - 1] >= end) --keys;
    return keys;
  }

 private:
  const Span *span, *spans_end;
  int64_t position, stop, dim;

  // Finds the first key at or after a position, and how many of its block follow it in consecutive slots.
  void seek(int64_t from) {
    while (span < spans_end && span->position + span->length <= from) ++span;
    next_count = 0;
    if (span == spans_end) return;
    position = greater<int64_t>(from, span->position);
    const int64_t end = lesser<int64_t>(span->position + span->length, (position / kBlockKeys + 1) * kBlockKeys);
    next_count = greater<int64_t>(0, lesser(end, stop) - position);
    next_offset = (span->slot + position - span->position) * dim;
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
