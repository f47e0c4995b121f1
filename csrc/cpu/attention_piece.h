// What both attention kernels know of a piece, which is some queries against some spans of one head's keys.
//
// A row's result must not depend on its company. So its sums start afresh in each segment of kSegmentKeys positions,
// run in one order within it, and are folded together from the first segment to the last.
#pragma once

#include "attention_sums.h"

namespace faithsum::cpu::FAITHSUM_ISA {

// Cuts aligned arrays from one allocation. With a null base it only adds up their sizes, to find how much to allocate.
struct Arena {
  float* base;
  int64_t used = 0;
  template <class Element = float> Element* take(int64_t count) {
    float* taken = base ? base + used : nullptr;
    used += round_up(count * sizeof(Element) / sizeof(float), 16);
    return reinterpret_cast<Element*>(taken);
  }
};

// Turns dot products into scores. Loops take a copy, which stays in registers.
struct Scoring {
  float scale, softcap;
  uint32_t window;

  FAITHSUM_INLINE Vec scaled(Vec dot) const {
    return softcap == 0 ? dot * scale : softcap * (2.f * sigmoid(dot * (2 * scale / softcap)) - 1.f);
  }
  FAITHSUM_INLINE Vec masked(Vec score, Ints distance) const {
    return (Bits)distance < window ? score : splat(-kInfinity);  // as unsigned, a later key is out of range too
  }
};

// A piece with one key head. `piece` is null if there is none.
struct Work {
  const Piece* piece;
  int64_t kv_head;
};

// The positions [first, end) of the keys that some of a piece's queries may see.
struct Reach {
  int32_t first, end;

  static Reach of(const AttentionArgs& a, const Piece& piece) {
    int32_t low = INT32_MAX, high = 0;
    for (const Entry *entry = a.entries + piece.first_entry, *end = entry + piece.entries; entry < end; ++entry)
      low = lesser(low, entry->position), high = greater(high, entry->position);
    return {int32_t(greater<int64_t>(0, low - a.window + 1)), high + 1};
  }
};

// A row is one (query, head) pair.
template <class T> class PieceRows {
 protected:
  const AttentionArgs& a;
  const Partials partials;
  const Scoring scoring;
  const int64_t group, dim;  // heads for each key head; a head's size, padded
  int32_t* positions;
  Sums* results;

  Piece piece;
  int64_t kv_head, rows;

  // Takes working memory for pieces of up to most_rows rows.
  PieceRows(const AttentionArgs& args, const Partials& partials, int64_t most_rows, Arena& arena)
      : a(args), partials(partials), scoring{args.scale, args.softcap, uint32_t(args.window)},
        group(args.heads / args.kv_heads), dim(round_up(args.dim, kLanes)) {
    positions = arena.take<int32_t>(most_rows), results = arena.take<Sums>(most_rows), whole_rows = arena.take(most_rows * dim);
  }

  const Entry& entry_of(int64_t row) const { return a.entries[piece.first_entry + row / group]; }
  int64_t head_of(int64_t row) const { return kv_head * group + row % group; }
  const Sentence& sentence(int32_t s) const { return a.sentences[piece.first_sentence + s]; }
  const T* of_head(const void* cache, int64_t head) const { return static_cast<const T*>(cache) + head * a.capacity * a.dim; }
  // The bias of a key at the row's own place. Those of a.bias_reach positions lie on each side.
  const float* bias_of(int64_t row) const { return a.position_bias + head_of(row) * (2 * a.bias_reach + 1) + a.bias_reach; }
  // By position. key_weights are computed from them.
  float* kept_scores(int64_t row) const { return partials.scores + (entry_of(row).row * a.heads + head_of(row)) * a.key_width; }

  // Empties the rows' sums, and calls take_query(row, its query) for each.
  template <class TakeQuery> FAITHSUM_INLINE void begin_rows(Work work, TakeQuery take_query) {
    piece = *work.piece, kv_head = work.kv_head, rows = piece.entries * group;
    bool pools = false;
    for_each_row([&](int64_t row, int64_t entry, int64_t head) {
      const int64_t query = a.entries[entry].row;
      take_query(row, static_cast<const T*>(a.query) + (query * a.heads + head) * a.dim);
      positions[row] = a.entries[entry].position;
      Sums& result = results[row] = partials.of(a, entry, head, head_weight(a, query, head) != 0);
      if (a.row_table[query].links == 1) result.values = whole_rows + row * dim;
      clear(result, dim);
      pools |= result.sentences > 0;
    });
    if (!pools) piece.sentences = 0;
  }

  // A row with no other piece is written out now, while its sums are in the processor's cache.
  void end_rows() const {
    for_each_row([&](int64_t row, int64_t entry, int64_t head) {
      if (const int64_t query = a.entries[entry].row; a.row_table[query].links == 1) write_output<T>(a, results[row], query, head);
    });
  }

 private:
  float* whole_rows;

  template <class Visit> FAITHSUM_INLINE void for_each_row(Visit visit) const {
    for (int64_t row = 0, entry = piece.first_entry; row < rows; ++entry)
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head, ++row) visit(row, entry, head);
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
