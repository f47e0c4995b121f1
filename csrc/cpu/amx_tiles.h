// The loops of a matrix product on AMX, for the panels of tiles.h: 16 words of half a panel are one tile register.
//
// Four registers hold the sums of 32 rows and one panel. A chunk of the panel stays in the first cache while the rows
// pass it. Whatever the number of rows, each sum is formed by the same instructions in the same order.
#pragma once

#include "amx.h"
#include "tiles.h"

namespace faithsum::cpu::FAITHSUM_ISA {

struct AmxLoops {
  static constexpr int kBlock = amx::kWords;
  static constexpr int kPairRows = 2 * amx::kRows, kPairSums = kPairRows * kPanel, kRowBytes = 4 * kPanel;
  static constexpr int kChunkWords = 256;      // 32 KiB of a panel
  static constexpr int kCacheBytes = 1 << 20;  // half of the second cache
  static constexpr int kMostPairs = 33, kLongRowPairs = 11, kGroupPanels = 16;
  static constexpr int64_t kScratch = kChunkWords * kPanel + (1 + kLongRowPairs * kGroupPanels) * kPairSums;
  static_assert(kMostPairs <= kLongRowPairs * kGroupPanels);

  // x is [tiles of rows, tiles of words, 16, 16].
  int64_t rows, words;
  int64_t size() const { return round_up(rows, amx::kRows) * round_up(words, kBlock); }
  int64_t start(int64_t row) const { return row / amx::kRows * amx::kRows * round_up(words, kBlock) + row % amx::kRows * kBlock; }
  int64_t block_stride() const { return amx::kSize; }

  // Finished sums. They are written out a few rows at a time, while the tile registers work on the next ones.
  struct Finished {
    const float* sums;
    int64_t row, end, column;
    template <class Args> FAITHSUM_INLINE void write_rows(const Args& a, int64_t count) {
      for (const int64_t stop = lesser(end, row + count); row < stop; ++row, sums += kPanel) {
        if (a.out_dtype == DType::bfloat16 && column + kPanel <= a.outputs) {
          const Vec left = a.results(row, column, kLanes, load(sums)), right = a.results(row, column + kLanes, kLanes, load(sums + kLanes));
          BF16* to = static_cast<BF16*>(a.out) + row * a.outputs + column;
          const __m512i both = (__m512i)_mm512_cvtne2ps_pbh(right, left);
          // Fetching the lines of an output too large for the caches would only take bandwidth from the weights.
          if (a.rows * a.outputs > kCacheBytes * 2 && (uintptr_t(a.out) | a.outputs * 2) % 64 == 0) _mm512_stream_si512((__m512i*)to, both);
          else write(to, both), __builtin_prefetch(to + kPanel, 0, 2);
        } else {
          write_output(a, row, column, load(sums)), write_output(a, row, column + kLanes, load(sums + kLanes));
        }
      }
    }
  };

  template <class T, int Sums, int A, int B> static FAITHSUM_INLINE void multiply_add() {
    if constexpr (std::is_same_v<T, BF16>) amx::multiply_add_bf16<Sums, A, B>();
    else amx::multiply_add_int8<Sums, A, B>();
  }

  // Adds one tile of words into the registers 0 to 3. `lower` is null where there are no more than 16 rows.
  template <class T> static FAITHSUM_INLINE void step(const float* upper, const float* lower, const char* weights) {
    amx::load<6>(weights, kRowBytes), amx::load_once<4>(upper, 64), multiply_add<T, 0, 4, 6>();
    amx::load<7>(weights + 64, kRowBytes), multiply_add<T, 1, 4, 7>();
    if (lower) amx::load_once<5>(lower, 64), multiply_add<T, 2, 5, 6>(), multiply_add<T, 3, 5, 7>();
  }

  static FAITHSUM_INLINE void begin_sums(const float* earlier) {
    if (!earlier) return amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    amx::load_once<0>(earlier, kRowBytes), amx::load_once<1>(earlier + kLanes, kRowBytes);
    amx::load_once<2>(earlier + kPairSums / 2, kRowBytes), amx::load_once<3>(earlier + kPairSums / 2 + kLanes, kRowBytes);
  }

  static FAITHSUM_INLINE void store_sums(float* to, bool lower) {
    amx::store<0>(to, kRowBytes), amx::store<1>(to + kLanes, kRowBytes);
    if (lower) amx::store<2>(to + kPairSums / 2, kRowBytes), amx::store<3>(to + kPairSums / 2 + kLanes, kRowBytes);
  }

  // One tile of words of a panel, [16, kPanel]. `room` can hold it.
  template <class Weights> static FAITHSUM_INLINE const char* tile_of(const Weights& weights, int64_t panel, int64_t word, float* room) {
    const int64_t depth = lesser<int64_t>(kBlock, weights.words - word);
    if (std::is_same_v<typename Weights::Weight, BF16> && depth < kBlock) {  // only bf16 is not padded to whole tiles
      __builtin_memset(room, 0, kBlock * kRowBytes);
      return static_cast<const char*>(__builtin_memcpy(room, weights.stored(panel, word), depth * kRowBytes));
    }
    return reinterpret_cast<const char*>(weights.block(panel, word, kBlock, room));
  }

  // Up to 32 rows are bound by memory, so each thread reads its share of the weights from end to end.
  template <class Weights, class Args> static void run_few_rows(const Weights weights, const Args a, const float* x, float* scratch) {
    const int64_t panels = ceil_div(a.outputs, kPanel), threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const int64_t lower = a.rows > amx::kRows ? round_up(weights.words, kBlock) * amx::kRows : 0;
    constexpr int kTileBytes = kBlock * Weights::kWordBytes;
    float* const sums = scratch + 2 * kBlock * kPanel;
    Finished finished = {};
    for (int64_t panel = panels * thread / threads; panel < panels * (thread + 1) / threads; ++panel) {
      begin_sums(nullptr);
      for (int64_t word = 0; word < weights.words; word += kBlock) {
        const char* ahead = weights.stored(panel, word) + 8192;
        FAITHSUM_UNROLL for (int line = 0; line < kTileBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        const float* upper = x + word * amx::kRows;
        step<typename Weights::Weight>(upper, lower ? upper + lower : nullptr, tile_of(weights, panel, word, scratch + (word & kBlock) * kPanel));
        finished.write_rows(a, 2);
      }
      finished.write_rows(a, kPairRows);
      store_sums(sums, lower);
      finished = {sums, 0, a.rows, panel * kPanel};
    }
    finished.write_rows(a, kPairRows);
  }

  // Rows [row, end) times panels [panel, panel + panels), of which `together` take each chunk of words in turn.
  template <class Weights, class Args>
  static void run_block(const Weights weights, const Args a, const float* x, int64_t row, int64_t end, int64_t panel, int64_t panels,
                        int64_t together, float* scratch) {
    const int64_t words = weights.words, padded = round_up(words, kBlock), pairs = ceil_div(end - row, kPairRows);
    const int64_t chunk = round_up(ceil_div(words, ceil_div(words, kChunkWords)), kBlock);
    float *const last_sums = scratch + kChunkWords * kPanel, *const partial_sums = last_sums + kPairSums;
    const int64_t lines = ceil_div(kBlock * Weights::kWordBytes / 64, pairs), rows_a_step = ceil_div(kPairRows * kBlock, chunk);
    Finished finished = {};
    for (int64_t group = panel; group < panel + panels; group += together) {
      const int64_t group_end = lesser(group + together, panel + panels);
      for (int64_t first = 0; first < words; first += chunk) {
        const int64_t last = lesser(first + chunk, words);
        for (int64_t p = group; p < group_end; ++p) {
          const char* ahead = p + 1 < group_end ? weights.stored(p + 1, first) : last < words ? weights.stored(group, last) : weights.stored(p + 1, 0);
          const char* tiles[kChunkWords / kBlock];
          for (int64_t word = first; word < last; word += kBlock)
            tiles[(word - first) / kBlock] = tile_of(weights, p, word, scratch + (word - first) * kPanel);
          for (int64_t r = row; r < end; r += kPairRows) {
            float* const partial = partial_sums + ((p - group) * pairs * kPairRows + r - row) * kPanel;
            const bool lower = end - r > amx::kRows;
            const float* upper = x + r * padded + first * amx::kRows;
            begin_sums(first ? partial : nullptr);
            for (int64_t s = 0; s < ceil_div(last - first, kBlock); ++s, upper += amx::kSize) {
              step<typename Weights::Weight>(upper, lower ? upper + padded * amx::kRows : nullptr, tiles[s]);
              for (int64_t line = 0; line < lines; ++line, ahead += 64) __builtin_prefetch(ahead, 0, 2);
              finished.write_rows(a, rows_a_step);
            }
            finished.write_rows(a, kPairRows);
            store_sums(last < words ? partial : last_sums, lower);
            if (last == words) finished = {last_sums, r, lesser(r + kPairRows, end), p * kPanel};
          }
        }
      }
    }
    finished.write_rows(a, kPairRows);
  }

  template <class Weights, class Args> static void run_many_rows(const Weights& weights, const Args& a, const float* x, float* scratch) {
    // A block of rows should stay in the second cache. Long rows do so a chunk at a time, for several panels together.
    const int64_t fit = kCacheBytes / (4 * weights.words * kPairRows), pairs = ceil_div(a.rows, kPairRows);
    const bool whole = fit >= lesser<int64_t>(pairs, 4);
    const int64_t row_blocks = ceil_div(pairs, whole ? lesser<int64_t>(fit, kMostPairs) : kLongRowPairs);
    const int64_t panels = ceil_div(a.outputs, kPanel);
    const int64_t groups = lesser(panels, round_up(ceil_div(panels, kGroupPanels), omp_get_num_threads()));
    // In this order a thread tends to get the rows that it laid out, which its own cache still holds.
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t block = 0; block < row_blocks; ++block)
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t row = pairs * block / row_blocks * kPairRows, end = lesser(a.rows, pairs * (block + 1) / row_blocks * kPairRows);
        const int64_t panel = panels * group / groups;
        run_block(weights, a, x, row, end, panel, panels * (group + 1) / groups - panel, whole ? 1 : kGroupPanels, scratch);
      }
  }

  // Each thread of a parallel region calls this for its share, with kScratch floats of its own.
  template <class Weights, class Args> static void run(const Weights& weights, const Args& a, const float* x, float* scratch) {
    const amx::InUse tiles;
    if (a.rows <= kPairRows) run_few_rows(weights, a, x, scratch);
    else run_many_rows(weights, a, x, scratch);
    _mm_sfence();  // other threads must see the stores that passed the caches by
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
