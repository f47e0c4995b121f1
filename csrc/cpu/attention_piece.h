// One piece of attention for one key head: its queries against its key spans, by an online softmax.
// Keys and values are read once, a block at a time, for all the piece's queries.
#pragma once

#include "words.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int kBlockKeys = 64;
constexpr float kNoScore = -1e30f;  // a running maximum before any key; finite, so differences stay defined

// Each piece's results, normalised over that piece's keys alone. attention.h merges them.
struct Partials {
  float* out;   // [entries, heads, padded dim]
  float* lse;   // [entries, heads]
  float* mass;  // [entries, heads, kPieceSentences]
  float* scores;  // [rows, heads, key_width], not normalised; only for key_weights
};

// Cuts aligned arrays from one allocation. With a null base it only adds up their sizes, to find how much to allocate.
struct Arena {
  float* base;
  int64_t used = 0;
  float* take(int64_t floats) {
    float* taken = base ? base + used : nullptr;
    used += round_up(floats, 16);
    return taken;
  }
};

template <class T> class PieceAttention {
 public:
  // Takes working memory for pieces of up to most_rows (query, head) pairs.
  PieceAttention(const AttentionArgs& args, const Partials& partials, int64_t most_rows, Arena& arena)
      : a(args), partials(partials), group(args.heads / args.kv_heads), words(DotWords<T>::count(args.dim)),
        dim(Words<T>::count(args.dim)) {
    const int64_t padded = round_up(most_rows, kPanelRows);
    keys = arena.take(kBlockKeys * words), values = arena.take(kBlockKeys * dim);
    weights = arena.take(kBlockKeys * kPanelRows);
    queries = arena.take(padded * words), positions = reinterpret_cast<int32_t*>(arena.take(padded));
    state = arena.take(padded * state_size());
  }

  void run(const Piece& to_run, int64_t head) {
    piece = to_run, kv_head = head, rows = piece.entries * group, passed_sentences = 0;
    if (!a.head_weights) piece.sentences = 0;
    wide = rows > kLanes * 3 / 4 || a.dim != words * DotWords<T>::kPerWord;
    begin();
    int64_t first = INT32_MAX, last = 0;
    for (int64_t row = 0; row < rows; ++row)
      first = lesser<int64_t>(first, positions[row]), last = greater<int64_t>(last, positions[row]);
    for (const Span* span = a.spans + piece.first_span; span < a.spans + piece.first_span + piece.spans; ++span) {
      const int64_t end = lesser<int64_t>(span->length, last + 1 - span->position);
      for (int64_t at = greater<int64_t>(0, first - a.window + 1 - span->position); at < end; at += kBlockKeys) {
        find_block(span->slot + at, span->position + at, end - at);
        if (wide) {
          widen_block();
          for (int64_t row = 0; row < rows; row += kPanelRows)
            with_constant<kPanelVectors>(ceil_div(rows - row, kLanes), [&](auto n) { attend_panel<n>(row); });
        } else {
          for (int64_t row = 0; row < rows; row += kFewRows)
            with_constant<kFewRows>(rows - row, [&](auto n) { attend_rows<n>(row); });
        }
      }
    }
    finish();
  }

 private:
  // A row is one (query, head) pair, and there are two layouts. A piece with many rows is `wide`: its rows are grouped
  // in panels, one row in each vector lane. A piece with few reads the cache in place, one dimension in each lane.
  static constexpr int kPanelVectors = 3, kPanelRows = kPanelVectors * kLanes, kTile = kLanes == 16 ? 8 : 4;
  // With bf16 instructions, a panel's softmax weights are rounded to bf16 and multiply the values two keys at a time.
  static constexpr bool kPaired = DotWords<T>::kPerWord == 2;
  static constexpr int kFewRows = kLanes == 16 ? 6 : 3, kFewVectors = kLanes == 16 ? 4 : 2;

  const AttentionArgs& a;
  const Partials partials;
  const int64_t group, words, dim;
  float *keys, *values, *weights, *queries, *state;
  int32_t* positions;

  Piece piece;
  int64_t kv_head, rows;
  bool wide;
  int32_t block_position, block_keys, passed_sentences;
  const T *cached_keys, *cached_values;
  const char *next_keys, *next_values;
  int64_t next_bytes;

  // Offsets in a row's softmax state. It holds the weighted sum of values, the weight on each sentence, the total
  // weight, and the highest score so far, which was subtracted before each exponential.
  int64_t mass_at() const { return dim; }
  int64_t total_at() const { return dim + kPieceSentences; }
  int64_t max_at() const { return total_at() + 1; }
  int64_t state_size() const { return total_at() + kLanes; }

  // Where a row's array of `size` starts, and the distance between its elements.
  int64_t row_start(int64_t row, int64_t size) const {
    return wide ? row / kPanelRows * kPanelRows * size + row % kPanelRows : row * size;
  }
  int64_t step() const { return wide ? kPanelRows : 1; }

  void begin() {
    const int64_t padded = wide ? round_up(rows, kPanelRows) : rows;
    __builtin_memset(state, 0, padded * state_size() * sizeof(float));
    for (int64_t row = 0; row < padded; ++row) {
      const int64_t source = lesser(row, rows - 1);  // padding repeats the last row
      const Entry entry = a.entries[piece.first_entry + source / group];
      const int64_t head = kv_head * group + source % group;
      DotWords<T>::fill(keys, static_cast<const T*>(a.query) + (entry.row * a.heads + head) * a.dim, a.dim);
      float* query = queries + row_start(row, words);
      for (int64_t i = 0, stride = step(); i < words; ++i) query[i * stride] = keys[i];
      positions[row] = entry.position;
      state[row_start(row, state_size()) + max_at() * step()] = kNoScore;
    }
  }

  void finish() {
    const int64_t stride = step();
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = state + row_start(row, state_size());
      const int64_t at = (piece.first_entry + row / group) * a.heads + kv_head * group + row % group;
      const float total = from[total_at() * stride], share = total == 0 ? 0 : 1 / total;
      partials.lse[at] = total == 0 ? kNoScore : from[max_at() * stride] + __builtin_logf(total);
      for (int64_t i = 0; i < dim; ++i) partials.out[at * dim + i] = from[i * stride] * share;
      for (int64_t s = 0; s < piece.sentences; ++s)
        partials.mass[at * kPieceSentences + s] = from[(mass_at() + s) * stride] * share;
    }
  }

  void find_block(int64_t slot, int64_t position, int64_t keys_left) {
    block_position = position, block_keys = lesser<int64_t>(kBlockKeys, keys_left);
    while (passed_sentences < piece.sentences && a.sentences[piece.first_sentence + passed_sentences].end <= position)
      ++passed_sentences;
    const int64_t at = (kv_head * a.capacity + slot) * a.dim;
    cached_keys = static_cast<const T*>(a.keys) + at, cached_values = static_cast<const T*>(a.values) + at;
    next_keys = reinterpret_cast<const char*>(cached_keys + block_keys * a.dim);
    next_values = reinterpret_cast<const char*>(cached_values + block_keys * a.dim);
    next_bytes = lesser<int64_t>(kBlockKeys, keys_left - block_keys) * a.dim * sizeof(T);
  }

  void widen_block() {
    for (int64_t k = 0, count = block_keys, width = a.dim; k < count; ++k) {
      DotWords<T>::fill(keys + k * words, cached_keys + k * width, width);
      if constexpr (!kPaired) Words<T>::fill(values + k * dim, cached_values + k * width, width);
    }
    if constexpr (kPaired)
      for (int64_t k = 0, count = block_keys, width = a.dim; k < count; k += 2)
        for (int64_t i = 0; i < width; i += kLanes) {
          const T* value = cached_values + k * width + i;
          store(values + k / 2 * dim + i, paired(load(value, width - i), k + 1 < count ? load(value + width, width - i) : Vec{}));
        }
    // Scores are computed for whole tiles of keys; those past the end are not used.
    __builtin_memset(keys + block_keys * words, 0, (round_up(block_keys, kTile) - block_keys) * words * sizeof(float));
  }

  // Prefetches some of the next block of keys and values. Calls are spread through the arithmetic to hide the wait.
  FAITHSUM_INLINE void prefetch_lines(int64_t lines) {
    const int64_t bytes = lesser(next_bytes, lines * 64);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(next_keys + i, 0, 2), __builtin_prefetch(next_values + i, 0, 2);
    next_keys += bytes, next_values += bytes, next_bytes -= bytes;
  }

  FAITHSUM_INLINE Vec scaled(Vec dot) const {
    return a.softcap == 0 ? dot * a.scale : a.softcap * (2.f * sigmoid(dot * (2 * a.scale / a.softcap)) - 1.f);
  }

  FAITHSUM_INLINE Vec masked(Vec score, Ints distance) const {
    return (Bits)distance < uint32_t(a.window) ? score : splat(-kInfinity);  // as unsigned, a later key is out of range too
  }

  // Calls add(s, start, end) with the part of the block, in keys, that lies in the piece's sentence s.
  template <class Add> FAITHSUM_INLINE void for_block_sentences(Add add) const {
    for (int s = passed_sentences; s < piece.sentences; ++s) {
      const Sentence sentence = a.sentences[piece.first_sentence + s];
      const int32_t start = sentence.start - block_position, end = sentence.end - block_position;
      if (start >= block_keys) break;
      add(s, greater(start, 0), lesser(end, block_keys));
    }
  }

  // Adds the position bias to a row's dot products, which lie `stride` apart and are not scaled yet.
  __attribute__((noinline)) void add_bias(int64_t row, float* dots, int64_t stride, int32_t count) const {
    const int32_t reach = a.bias_reach, offset = block_position - a.entries[piece.first_entry + row / group].place;
    const float *const bias = a.position_bias + (kv_head * group + row % group) * (2 * reach + 1) + reach, unscale = 1 / a.scale;
    for (int32_t k = 0; k < count; ++k) dots[k * stride] += bias[lesser(reach, greater(-reach, offset + k))] * unscale;
  }

  // Saves a row's raw scores for this block, from which key_weights are computed. They lie `stride` apart in `scores`.
  FAITHSUM_INLINE void keep_scores(int64_t row, const float* scores, int64_t stride, int32_t count) const {
    const int64_t at = a.entries[piece.first_entry + row / group].row * a.heads + kv_head * group + row % group;
    float* const kept = partials.scores + at * a.key_width + block_position;
    for (int32_t k = 0; k < count; ++k) kept[k] = scores[k * stride];
  }

  // Attends a few rows to the block, reading the cache in place. Each load also prefetches its match in the next block.
  template <int Rows> __attribute__((noinline)) void attend_rows(int64_t row) {
    constexpr int kKeys = 4, kRuns = kLanes / kKeys;  // a run is kKeys dot products; kRuns fill one vector
    const int64_t count = block_keys, width = dim, ahead = kBlockKeys * width;
    const float* const query = queries + row * words;
    for (int64_t first = 0; first < count; first += kLanes) {
      Vec runs[Rows][kRuns];
      for (int run = 0; run < kRuns; ++run) {
        const T* key[kKeys];
        FAITHSUM_UNROLL for (int j = 0; j < kKeys; ++j) key[j] = cached_keys + lesser(first + run * kKeys + j, count - 1) * width;
        Vec dots[Rows][kKeys] = {};
        for (int64_t i = 0, size = words; i < size; i += kLanes)
          FAITHSUM_UNROLL for (int j = 0; j < kKeys; ++j) {
            const T* from = key[j] + i * DotWords<T>::kPerWord;
            __builtin_prefetch(from + ahead, 0, 2);
            const Vec part = DotWords<T>::vector(from);
            FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
              dots[r][j] = DotWords<T>::multiply_add(dots[r][j], part, load(query + r * size + i));
          }
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) runs[r][run] = sum_each<kKeys>(dots[r]);
      }
      FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) store(weights + r * kBlockKeys + first, sum_each<kRuns>(runs[r]));
    }
    for (int r = 0; r < Rows; ++r) weigh_row(row + r, weights + r * kBlockKeys);
    for (int64_t i = 0; i < width; i += kFewVectors * kLanes)
      with_constant<kFewVectors>((width - i) / kLanes, [&](auto n) { add_values<Rows, n>(row, i); });
  }

  // Turns a row's dot products into softmax weights in place, and adds them to its total and its sentences.
  FAITHSUM_INLINE void weigh_row(int64_t row, float* const weights) {
    float* const mine = state + row * state_size();
    const int32_t count = block_keys;
    const Ints distance = positions[row] - block_position - lane_index();
    if (a.position_bias) add_bias(row, weights, 1, count);
    Vec most = splat(mine[max_at()]);
    for (int32_t k = 0; k < count; k += kLanes) {
      const Vec score = fill_past(masked(scaled(load(weights + k)), distance - k), count - k, -kInfinity);
      store(weights + k, score);
      most = greater(most, score);
    }
    if (a.key_weights) keep_scores(row, weights, 1, count);
    const float new_max = max_lanes(most);
    if (new_max > mine[max_at()]) {
      const Vec fade = exp_nonpositive(splat(mine[max_at()] - new_max));
      for (int64_t i = 0; i < state_size(); i += kLanes) store(mine + i, load(mine + i) * fade);
      mine[max_at()] = new_max;
    }
    Vec total = {};
    for (int32_t k = 0; k < count; k += kLanes) {
      const Vec weight = exp_nonpositive(load(weights + k) - new_max);
      store(weights + k, weight);
      total += weight;
    }
    mine[total_at()] += sum_lanes(total);

    for_block_sentences([&](int s, int32_t start, int32_t end) {
      Vec sum = {};
      for (int32_t k = start / kLanes * kLanes; k < end; k += kLanes)
        sum += (Bits)(lane_index() + (k - start)) < uint32_t(end - start) ? load(weights + k) : Vec{};
      mine[mass_at() + s] += sum_lanes(sum);
    });
  }

  template <int Rows, int Vectors> FAITHSUM_INLINE void add_values(int64_t row, int64_t first) {
    const int64_t width = dim, size = state_size();
    float* const out = state + row * size + first;
    const T* value = cached_values + first;
    Vec sums[Rows][Vectors] = {};
    for (const float *weight = weights, *end = weight + block_keys; weight < end; ++weight, value += width) {
      FAITHSUM_UNROLL for (size_t i = 0; i < Vectors * kLanes; i += 64 / sizeof(T))
        __builtin_prefetch(value + kBlockKeys * width + i, 0, 2);
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec part = load(value + v * kLanes);
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += weight[r * kBlockKeys] * part;
      }
    }
    FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v)
        store(out + r * size + v * kLanes, load(out + r * size + v * kLanes) + sums[r][v]);
  }

  // sums[t][v] += scalars[t * across + i * along] * panel[i][v], for i below depth.
  template <class Product, int Vectors>
  static FAITHSUM_INLINE void multiply_panel(Vec (&sums)[kTile][Vectors], const float* scalars, int64_t across,
                                             int64_t along, const float* panel, int64_t depth) {
    for (int64_t i = 0; i < depth; ++i, scalars += along, panel += kPanelRows) {
      Vec columns[Vectors];
      FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(panel + v * kLanes);
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t) {
        const Vec scalar = splat(scalars[t * across]);
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = Product::multiply_add(sums[t][v], scalar, columns[v]);
      }
    }
  }

  template <int Vectors> __attribute__((noinline)) void score_panel(const float* query, int32_t count) {
    for (int32_t k = 0; k < count; k += kTile) {
      prefetch_lines(8);
      Vec dots[kTile][Vectors] = {};
      multiply_panel<DotWords<T>>(dots, keys + k * words, words, 1, query, words);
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
      multiply_panel<DotWords<T>>(sums, values + i, 1, dim, weights, ceil_div(count, DotWords<T>::kPerWord));
      FAITHSUM_UNROLL for (int t = 0; t < kTile; ++t)
        FAITHSUM_UNROLL for (int v = 0; v < Vectors; ++v) store(out + t * kPanelRows + v * kLanes, sums[t][v]);
    }
  }

  template <int Vectors> void attend_panel(int64_t row) {
    int32_t first = INT32_MAX, last = 0;
    for (int i = 0; i < Vectors * kLanes; ++i) first = lesser(first, positions[row + i]), last = greater(last, positions[row + i]);
    const int32_t count = lesser(block_keys, last + 1 - block_position);
    if (count <= 0) return;
    const bool all_visible = block_position + count - 1 <= first && last - block_position < a.window;
    float* const mine = state + row * state_size();
    score_panel<Vectors>(queries + row * words, count);
    if (a.position_bias)
      for (int64_t i = 0; i < lesser<int64_t>(Vectors * kLanes, rows - row); ++i) add_bias(row + i, weights + i, kPanelRows, count);

    Vec fade[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      float *const column = weights + v * kLanes, *const lanes = mine + v * kLanes;
      const Ints distance = read<Ints>(positions + row + v * kLanes) - block_position;
      const Vec old_max = load(lanes + max_at() * kPanelRows);
      Vec most = old_max, total = {};
      for (int32_t k = 0; k < count; ++k) {
        Vec score = scaled(load(column + k * kPanelRows));
        if (!all_visible) score = masked(score, distance - k);
        store(column + k * kPanelRows, score);
        most = greater(most, score);
      }
      if (a.key_weights)
        for (int64_t i = v * kLanes; i < lesser<int64_t>((v + 1) * kLanes, rows - row); ++i)
          keep_scores(row + i, weights + i, kPanelRows, count);
      for (int32_t k = 0; k < count; ++k) {
        const Vec weight = exp_nonpositive(load(column + k * kPanelRows) - most);
        store(column + k * kPanelRows, weight);
        total += weight;
      }
      fade[v] = exp_nonpositive(old_max - most);
      store(lanes + max_at() * kPanelRows, most);
      store(lanes + total_at() * kPanelRows, load(lanes + total_at() * kPanelRows) * fade[v] + total);

      float* const mass = lanes + mass_at() * kPanelRows;
      for (int s = 0; s < piece.sentences; ++s) store(mass + s * kPanelRows, load(mass + s * kPanelRows) * fade[v]);
      for_block_sentences([&](int s, int32_t start, int32_t end) {
        Vec sum = load(mass + s * kPanelRows);
        for (int32_t k = start; k < lesser(end, count); ++k) sum += load(column + k * kPanelRows);
        store(mass + s * kPanelRows, sum);
      });
      if constexpr (kPaired)
        for (int32_t k = 0; k < count; k += 2) {
          const Vec second = k + 1 < count ? load(column + (k + 1) * kPanelRows) : Vec{};
          store(column + k / 2 * kPanelRows, paired(load(column + k * kPanelRows), second));
        }
    }
    add_panel_values<Vectors>(mine, fade, count);
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
