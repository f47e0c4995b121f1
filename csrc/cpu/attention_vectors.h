// Attention on vector registers, by an online softmax. Keys and values are read a block at a time for all of a piece's rows.
//
// Both layouts below sum in the same order. A dot product runs through the dimensions in turn. Weights and values are
// added key by key, and rescaled once a block.
#pragma once

#include "attention_block.h"
#include "attention_piece.h"
#include "words.h"

namespace faithsum::cpu::FAITHSUM_ISA {

template <class T> class VectorAttention : PieceRows<T> {
  using Base = PieceRows<T>;
  using Base::a, Base::scoring, Base::dim, Base::positions, Base::results, Base::piece, Base::rows, Base::sentence;

 public:
  struct ThreadState {};

  VectorAttention(const AttentionArgs& args, const Partials& partials, int64_t most_rows, int64_t most_sentences, Arena& arena)
      : Base(args, partials, round_up(most_rows, kPanelRows), arena), words(Dot::count(args.dim)) {
    const int64_t padded = round_up(most_rows, kPanelRows);
    keys = arena.take(kBlockKeys * words), values = arena.take(kBlockKeys * dim);
    weights = arena.take(kBlockKeys * kPanelRows), queries = arena.take(padded * words);
    value_sums = arena.take(padded * dim), highest = arena.take(padded), totals = arena.take(padded);
    mass = arena.take(padded * most_sentences), row_mass = arena.take(most_sentences);
  }

  void run(Work work, Work /* following */) {
    begin(work);
    const Reach reach = Reach::of(a, piece);
    block.start(a.spans + piece.first_span, piece.spans, reach.first, reach.end, a.dim);
    for (bool more = block.advance(); more;) {
      const int32_t segment = block.positions[0] / kSegmentKeys;
      begin_segment();
      do attend_block();
      while ((more = block.advance()) && block.positions[0] / kSegmentKeys == segment);
      end_segment();
    }
    Base::end_rows();
  }

 private:
  using Dot = DotWords<T>;
  // There are two layouts. A piece with many rows is `wide`: its rows are grouped
  // in panels, one row in each vector lane. A piece with few reads the cache in place, with one key in each lane for
  // the scores and one dimension for the values.
  static constexpr int kPanelVectors = 3, kPanelRows = kPanelVectors * kLanes, kTile = kLanes == 16 ? 8 : 4;
  // With bf16 instructions, softmax weights are rounded to bf16 and multiply the values two keys at a time.
  static constexpr bool kPaired = Dot::kPerWord == 2;
  static constexpr int kFewRows = kLanes == 4 ? 3 : 6;

  const int64_t words;
  float *keys, *values, *weights, *queries, *row_mass;
  // The present segment's sums. `mass` is [sentences from first_sentence, padded_rows].
  float *value_sums, *highest, *totals, *mass;

  int64_t padded_rows;
  bool wide;
  const T *cached_keys, *cached_values;
  KeyBlock block;
  // Of the piece's sentences: the segment's first, the block's first, and the one after the last of both.
  int32_t first_sentence, block_sentence, end_sentence;
  const char *next_keys, *next_values;
  int64_t next_bytes;

  float* mass_on(int32_t s) const { return mass + (s - first_sentence) * padded_rows; }

  // Where a row's array of `size` starts. In a panel its elements lie kPanelRows apart.
  int64_t row_start(int64_t row, int64_t size) const {
    return wide ? row / kPanelRows * kPanelRows * size + row % kPanelRows : row * size;
  }

  void begin(Work work) {
    // The code for a few rows reads keys in whole vectors, and up to eight values at a time.
    wide = work.piece->entries * Base::group > kLanes * 3 / 4 || a.dim != words * Dot::kPerWord || a.dim % 8;
    cached_keys = Base::of_head(a.keys, work.kv_head), cached_values = Base::of_head(a.values, work.kv_head);
    const auto place_query = [&](int64_t row) {
      float* const query = queries + row_start(row, words);
      for (int64_t i = 0, step = wide ? kPanelRows : 1; i < words; ++i) query[i * step] = keys[i];
    };
    Base::begin_rows(work, [&](int64_t row, const T* query) { Dot::fill(keys, query, a.dim), place_query(row); });
    padded_rows = wide ? round_up(rows, kPanelRows) : rows, block_sentence = 0;
    for (int64_t row = rows; row < padded_rows; ++row) positions[row] = positions[rows - 1], place_query(row);  // repeats the last
  }

  void pass_sentences() {
    while (block_sentence < piece.sentences && sentence(block_sentence).end <= block.positions[0]) ++block_sentence;
  }

  void begin_segment() {
    __builtin_memset(value_sums, 0, padded_rows * dim * sizeof(float));
    for (int64_t row = 0; row < padded_rows; ++row) highest[row] = kNoScore, totals[row] = 0;
    pass_sentences();
    first_sentence = end_sentence = block_sentence;
  }

  void end_segment() {
    for (int64_t row = 0; row < rows; ++row) {
      float* own_values = value_sums + row_start(row, dim);
      if (wide) {
        if (row % 4 == 0) unpack_four_rows(own_values, values);
        own_values = values + row % 4 * dim;
      }
      const int64_t sentences = results[row].sentences ? end_sentence - first_sentence : 0;
      for (int64_t s = 0; s < sentences; ++s) row_mass[s] = mass[s * padded_rows + row];
      Scale scale = {highest[row], totals[row]};
      fold(results[row], {&scale, own_values, row_mass, sentences}, first_sentence, dim);
    }
  }

  // From a panel's [dim, kPanelRows] to [4, dim].
  void unpack_four_rows(const float* from, float* to) const {
    for (int64_t i = 0, width = dim; i < width; i += kLanes) {
      Vec unpacked[4];
      load_columns(unpacked, [&](int lane) { return from + (i + lane) * kPanelRows; });
      FAITHSUM_UNROLL for (int r = 0; r < 4; ++r) store(to + r * width + i, unpacked[r]);
    }
  }

  void attend_block() {
    pass_sentences();
    for (; end_sentence < piece.sentences && sentence(end_sentence).start <= block.positions[block.count - 1]; ++end_sentence)
      __builtin_memset(mass_on(end_sentence), 0, padded_rows * sizeof(float));
    next_keys = reinterpret_cast<const char*>(cached_keys + block.next_offset);
    next_values = reinterpret_cast<const char*>(cached_values + block.next_offset);
    next_bytes = block.next_count * a.dim * sizeof(T);
    if (wide) {
      widen_block();
      for (int64_t row = 0; row < rows; row += kPanelRows)
        with_constant<kPanelVectors>(ceil_div(rows - row, kLanes), [&](auto n) { attend_panel<n>(row); });
    } else {
      for (int64_t row = 0; row < rows; row += kFewRows)
        with_constant<kFewRows>(rows - row, [&](auto n) { attend_rows<n>(row); });
    }
  }

  // Adds the position bias to a row's dot products, which lie `stride` apart and are not scaled yet.
  __attribute__((noinline)) void add_bias(int64_t row, float* dots, int64_t stride, int32_t count) const {
    const int32_t reach = a.bias_reach, place = Base::entry_of(row).place;
    const float *const bias = Base::bias_of(row), unscale = 1 / a.scale;
    for (int32_t k = 0; k < count; ++k) {
      const float own = bias[lesser(reach, greater(-reach, block.positions[k] - place))];
      dots[k * stride] = fused(splat(own), splat(unscale), splat(dots[k * stride]))[0];
    }
  }

  // Saves a row's scores for this block, from which key_weights are computed.
  FAITHSUM_INLINE void keep_scores(int64_t row, const float* scores, int64_t stride, int32_t count) const {
    float* const kept = Base::kept_scores(row);
    for (int32_t k = 0; k < count; ++k) kept[block.positions[k]] = scores[k * stride];
  }

  // The layout for few rows. `weights` is [Rows, kBlockKeys].

  template <int Rows> __attribute__((noinline)) void attend_rows(int64_t row) {
    score_rows<Rows>(queries + row * words);
    float fade[Rows], sums[Rows];
    for (int r = 0; r < Rows; ++r) fade[r] = weigh_row(row + r, weights + r * kBlockKeys);
    sum_weights(sums, 0, block.count);
    for (int r = 0; r < Rows; ++r) totals[row + r] = fused(splat(totals[row + r]), splat(fade[r]), splat(sums[r]))[0];
    for (int32_t s = first_sentence; s < end_sentence; ++s) {
      sum_weights(sums, block.keys_before(sentence(s).start), block.keys_before(sentence(s).end));
      float* const own = mass_on(s) + row;
      for (int r = 0; r < Rows; ++r) own[r] = fused(splat(own[r]), splat(fade[r]), splat(sums[r]))[0];
    }
    if constexpr (kPaired)
      for (int r = 0; r < Rows; ++r)
        for (int32_t k = 0; k < block.count; k += 2 * kLanes) {
          float* const own = weights + r * kBlockKeys;
          const Vec low = load(own + k), high = load(own + k + kLanes);
          store(own + k / 2, paired(evens(low, high), odds(low, high)));
        }
    constexpr int kVectors = kLanes == 16 || Rows <= 3 ? 4 : 2;  // as many sums as the registers hold
    for (int64_t i = 0; i < dim; i += kVectors * kLanes)
      with_constant<kVectors>((dim - i) / kLanes, [&](auto n) { add_values<Rows, n>(row, i, fade); });
  }

  // Keys are transposed as they are loaded, four words at a time. Each step also prefetches as much of the next block.
  template <int Rows> FAITHSUM_INLINE void score_rows(const float* query) {
    constexpr int kVectors = Rows == 1 ? 4 : kLanes == 16 || Rows <= 4 ? 2 : 1;  // enough sums to hide their latency
    constexpr bool kBf16 = std::is_same_v<T, BF16>;
    constexpr int kStep = kBf16 ? 8 : 4, kStepBytes = kVectors * kLanes * kStep * sizeof(T);
    const int64_t size = words, width = a.dim;
    const char* ahead = next_keys;
    for (int32_t first = 0; first < block.count; first += kVectors * kLanes) {
      Vec dots[kVectors][Rows] = {};
      for (int64_t i = 0; i < width; i += kStep, ahead += kStepBytes) {
        FAITHSUM_UNROLL for (int line = 0; line < kStepBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        const T* const from = cached_keys + i;
        FAITHSUM_UNROLL for (int v = 0; v < kVectors; ++v) {
          const auto add = [&](int word, Vec key) __attribute__((always_inline)) {
            FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
              dots[v][r] = Dot::multiply_add(dots[v][r], key, splat(query[r * size + i / Dot::kPerWord + word]));
          };
          Vec columns[4];
          load_columns(columns, [&](int lane) { return from + block.offsets[first + v * kLanes + lane]; });
          FAITHSUM_UNROLL for (int j = 0; j < 4; ++j) {
            if constexpr (kBf16 && !kPaired) add(2 * j, (Vec)((Bits)columns[j] << 16)), add(2 * j + 1, (Vec)((Bits)columns[j] & 0xffff0000));
            else add(j, columns[j]);
          }
        }
      }
      FAITHSUM_UNROLL for (int v = 0; v < kVectors; ++v)
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) store(weights + r * kBlockKeys + first + v * kLanes, dots[v][r]);
    }
  }

  // Turns a row's dot products into softmax weights in place. Returns the factor by which its earlier sums fade.
  FAITHSUM_INLINE float weigh_row(int64_t row, float* const own) {
    const int32_t count = round_up(block.count, Dot::kPerWord * kLanes), position = positions[row];
    const Scoring rule = scoring;
    const float old_most = highest[row];
    if (a.position_bias) add_bias(row, own, 1, block.count);
    Vec most = splat(old_most);
    for (int32_t k = 0; k < count; k += kLanes) {
      const Vec score = rule.masked(rule.scaled(load(own + k)), position - read<Ints>(block.positions + k));
      store(own + k, score);
      most = greater(most, score);
    }
    if (a.key_weights) keep_scores(row, own, 1, block.count);
    const float new_most = highest[row] = max_lanes(most);
    for (int32_t k = 0; k < count; k += kLanes) store(own + k, exp_nonpositive(load(own + k) - new_most));
    return exp_nonpositive(splat(old_most - new_most))[0];
  }

  template <int Rows> FAITHSUM_INLINE void sum_weights(float (&sums)[Rows], int32_t start, int32_t end) const {
    FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = 0;
    for (int32_t k = start; k < end; ++k)
      FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) sums[r] += weights[r * kBlockKeys + k];
  }

  template <int Rows, int Vectors> FAITHSUM_INLINE void add_values(int64_t row, int64_t first, const float* fade) {
    const int64_t width = dim;
    float* const out = value_sums + row * width + first;
    const T *const from = cached_values + first, *ahead = reinterpret_cast<const T*>(next_values) + first;
    Vec sums[Rows][Vectors];
    FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(out + r * width + v * kLanes) * fade[r];
    const int64_t* offset = block.offsets;
    for (const float *weight = weights, *end = weight + ceil_div(block.count, Dot::kPerWord); weight < end; ++weight) {
      FAITHSUM_UNROLL for (int k = 0; k < Dot::kPerWord; ++k, ahead += width)
        FAITHSUM_UNROLL for (size_t i = 0; i < Vectors * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(ahead + i, 0, 2);
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) {
        const T* const value = from + v * kLanes;
        Vec part;
        if constexpr (kPaired) part = (Vec)(load_halves(value + offset[0]) | load_halves(value + offset[1]) << 16);
        else part = load(value + offset[0]);
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = Dot::multiply_add(sums[r][v], part, splat(weight[r * kBlockKeys]));
      }
      offset += Dot::kPerWord;
    }
    FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * width + v * kLanes, sums[r][v]);
  }

  // The wide layout. `weights` is [kBlockKeys, kPanelRows].

  void widen_block() {
    // Scores are computed for whole tiles of keys; those past the end are not used.
    for (int64_t k = 0, count = round_up(block.count, kTile), width = a.dim; k < count; ++k) {
      const T* const value = cached_values + block.offsets[k];
      Dot::fill(keys + k * words, cached_keys + block.offsets[k], width);
      if constexpr (!kPaired) Words<T>::fill(values + k * dim, value, width);
      else if (k % 2 == 0)
        for (int64_t i = 0; i < width; i += kLanes)
          store(values + k / 2 * dim + i, paired(load(value + i, width - i), load(cached_values + block.offsets[k + 1] + i, width - i)));
    }
  }

  // Prefetches some of the next block of keys and values. Calls are spread through the arithmetic to hide the wait.
  FAITHSUM_INLINE void prefetch_lines(int64_t lines) {
    const int64_t bytes = lesser(next_bytes, lines * 64);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(next_keys + i, 0, 2), __builtin_prefetch(next_values + i, 0, 2);
    next_keys += bytes, next_values += bytes, next_bytes -= bytes;
  }

  // sums[t][v] += scalars[t * across + i * along] * panel[i][v], for i below depth.
  template <int Vectors>
  static FAITHSUM_INLINE void multiply_panel(Vec (&sums)[kTile][Vectors], const float* scalars, int64_t across,
                                             int64_t along, const float* panel, int64_t depth) {
    for (int64_t i = 0; i < depth; ++i, scalars += along, panel += kPanelRows) {
      Vec columns[Vectors];
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(panel + v * kLanes);
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t) {
        const Vec scalar = splat(scalars[t * across]);
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = Dot::multiply_add(sums[t][v], scalar, columns[v]);
      }
    }
  }

  template <int Vectors> __attribute__((noinline)) void score_panel(const float* query, int32_t count) {
    for (int32_t k = 0; k < count; k += kTile) {
      prefetch_lines(8);
      Vec dots[kTile][Vectors] = {};
      multiply_panel(dots, keys + k * words, words, 1, query, words);
      float* const out = weights + k * kPanelRows;
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t)
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) store(out + t * kPanelRows + v * kLanes, dots[t][v]);
    }
  }

  template <int Vectors> __attribute__((noinline)) void add_panel_values(float* out, const Vec* fade, int32_t count) {
    for (int64_t i = 0; i < dim; i += kTile, out += kTile * kPanelRows) {
      Vec sums[kTile][Vectors];
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t)
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = load(out + t * kPanelRows + v * kLanes) * fade[v];
      multiply_panel(sums, values + i, 1, dim, weights, ceil_div(count, Dot::kPerWord));
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t)
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) store(out + t * kPanelRows + v * kLanes, sums[t][v]);
    }
  }

  template <int Vectors> void attend_panel(int64_t first_row) {
    int32_t first = INT32_MAX, last = 0;
    for (int i = 0; i < Vectors * kLanes; ++i)
      first = lesser(first, positions[first_row + i]), last = greater(last, positions[first_row + i]);
    const int32_t count = block.keys_before(last + 1);
    if (!count) return;
    const bool all_visible = block.positions[count - 1] <= first && last - block.positions[0] < a.window;
    const int64_t real_rows = lesser<int64_t>(Vectors * kLanes, rows - first_row);
    const Scoring rule = scoring;
    score_panel<Vectors>(queries + first_row * words, count);
    if (a.position_bias)
      for (int64_t i = 0; i < real_rows; ++i) add_bias(first_row + i, weights + i, kPanelRows, count);

    Vec fade[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      const int64_t row = first_row + v * kLanes;
      float* const column = weights + v * kLanes;
      const Ints position = read<Ints>(positions + row);
      const Vec old_most = load(highest + row);
      Vec most = old_most, total = {};
      for (int32_t k = 0; k < count; ++k) {
        Vec score = rule.scaled(load(column + k * kPanelRows));
        if (!all_visible) score = rule.masked(score, position - block.positions[k]);
        store(column + k * kPanelRows, score);
        most = greater(most, score);
      }
      if (a.key_weights)
        for (int64_t i = v * kLanes; i < lesser<int64_t>((v + 1) * kLanes, real_rows); ++i)
          keep_scores(first_row + i, weights + i, kPanelRows, count);
      for (int32_t k = 0; k < count; ++k) {
        const Vec weight = exp_nonpositive(load(column + k * kPanelRows) - most);
        store(column + k * kPanelRows, weight);
        total += weight;
      }
      fade[v] = exp_nonpositive(old_most - most);
      store(highest + row, most);
      store(totals + row, fused(load(totals + row), fade[v], total));

      for (int32_t s = first_sentence; s < end_sentence; ++s) {
        Vec sum = {};
        for (int32_t k = block.keys_before(sentence(s).start), end = lesser(count, block.keys_before(sentence(s).end)); k < end; ++k)
          sum += load(column + k * kPanelRows);
        store(mass_on(s) + row, fused(load(mass_on(s) + row), fade[v], sum));
      }
      if constexpr (kPaired)
        for (int32_t k = 0; k < count; k += 2) {
          const Vec second = k + 1 < count ? load(column + (k + 1) * kPanelRows) : Vec{};
          store(column + k / 2 * kPanelRows, paired(load(column + k * kPanelRows), second));
        }
    }
    add_panel_values<Vectors>(value_sums + first_row * dim, fade, count);
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
