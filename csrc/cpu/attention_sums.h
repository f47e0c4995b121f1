// A softmax's sums over some of a row's keys, and the one way in which two of them are joined.
#pragma once

#include "simd.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr float kNoScore = -1e30f;  // a running maximum before any key; finite, so differences stay defined

// The highest score, which was subtracted before each exponential, and the sum of those exponentials.
struct Scale {
  float most = kNoScore, total = 0;
};

// None of it is divided by the total yet.
struct Sums {
  Scale* scale;
  float* values;  // [padded dim]
  float* mass;    // [sentences]
  int64_t sentences;
};

FAITHSUM_INLINE void clear(const Sums& sums, int64_t dim) {
  *sums.scale = {};
  for (int64_t i = 0; i < dim; i += kLanes) store(sums.values + i, Vec{});
  for (int64_t s = 0; s < sums.sentences; ++s) sums.mass[s] = 0;
}

// In each lane, the Scale over earlier and later keys together, and the factors for the earlier and the later sums.
struct Joined {
  Vec most, total, kept, added;
};

// Sums over no key change no bit, on either side. It is never inlined, so that every caller gets the same roundings.
__attribute__((noinline)) inline Joined join(Vec most, Vec total, Vec later_most, Vec later_total) {
  const Vec fade = exp_nonpositive(negative_magnitude(most - later_most)), one = splat(1);
  const Vec kept = later_most > most ? fade : one, added = later_most > most ? one : fade;
  return {greater(most, later_most), fused(later_total, added, total * kept), kept, added};
}

// The values and mass become kept * sums + added * later. The sentences of `later` begin at `column`.
FAITHSUM_INLINE void add_scaled(const Sums& sums, float kept, const Sums& later, float added, int64_t column, int64_t dim) {
  float *const values = sums.values, *const mass = sums.mass;
  const float* const later_values = later.values;
  for (int64_t i = 0; i < dim; i += kLanes) store(values + i, fused(load(later_values + i), splat(added), load(values + i) * kept));
  if (kept != 1)
    for (int64_t s = 0, count = sums.sentences; s < count; ++s) mass[s] *= kept;
  for (int64_t s = 0; s < later.sentences; ++s) mass[column + s] = fused(splat(later.mass[s]), splat(added), splat(mass[column + s]))[0];
}

inline void fold(const Sums& sums, const Sums& later, int64_t column, int64_t dim) {
  const Joined joined = join(splat(sums.scale->most), splat(sums.scale->total), splat(later.scale->most), splat(later.scale->total));
  *sums.scale = {joined.most[0], joined.total[0]};
  add_scaled(sums, joined.kept[0], later, joined.added[0], column, dim);
}

// What the sums are multiplied by in the end. A window can leave a row with no key.
FAITHSUM_INLINE float share_of(Scale scale) { return scale.total == 0 ? 0 : 1 / scale.total; }

template <class T> FAITHSUM_INLINE void write_output(const AttentionArgs& a, const Sums& sums, int64_t row, int64_t head) {
  const int64_t dim = a.dim;
  const float share = share_of(*sums.scale), *const values = sums.values;
  T* const out = static_cast<T*>(a.out) + (row * a.heads + head) * dim;
  for (int64_t i = 0; i < dim; i += kLanes) store(out + i, load(values + i) * share, dim - i);
}

// The sums of every piece. attention.h merges them.
struct Partials {
  Scale* scales;               // [entries, heads]
  float* values;               // [entries, heads, padded dim]
  float* mass;                 // for each piece, [its entries, heads, its sentences]
  int64_t* mass_starts;        // [pieces]
  float* scores;               // [rows, heads, key_width], not normalised; only for key_weights
  int64_t dim;                 // padded

  Sums of(const AttentionArgs& a, int64_t entry, int64_t head, bool pooled) const {
    const int64_t at = entry * a.heads + head, index = a.entries[entry].piece;
    if (!pooled) return {scales + at, values + at * dim, nullptr, 0};
    const Piece& piece = a.pieces[index];
    float* const own = mass + mass_starts[index] + (at - piece.first_entry * a.heads) * piece.sentences;
    return {scales + at, values + at * dim, own, piece.sentences};
  }
};

// What a head's attention counts for in a row's mass.
FAITHSUM_INLINE float head_weight(const AttentionArgs& a, int64_t row, int64_t head) {
  return a.head_weights && a.row_table[row].head_set >= 0 ? a.head_weights[a.row_table[row].head_set * a.heads + head] : 0;
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
