// The loops of a matrix product, on weights packed once into panels of kPanel output columns.
//
// A tile is kTileRows rows of x times one panel, summed in registers. The inputs are taken kDepth words at a time
// (words.h). To widen weights is to convert them to such words, which is done once for many tiles.
#pragma once

#include "words.h"

namespace faithsum::cpu::FAITHSUM_ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // as many rows of sums as the vector registers hold
constexpr int kDepth = 160;                       // words per block: a widened weight block stays in L1
constexpr int kBlockRows = 264;                   // rows that share one widening of the weights
constexpr int kGroupPanels = 8;                   // panels that share a block of x while it is in L2

// The element type of a packed panel, [words, kPanel]: the weights that meet one word of inputs.
template <class T> using Packed = typename DotWords<T>::Packed;
template <class T> FAITHSUM_INLINE int64_t input_words(int64_t inputs) { return ceil_div(inputs, DotWords<T>::kPerWord); }

// Weights that are stored as the tiles read them. Int4Panels offers the same for weights that must be unpacked first.
template <class T> struct PlainPanels {
  using Weight = T;
  static constexpr int kWordBytes = kPanel * sizeof(Packed<T>);  // stored for each word of inputs
  const char* data;
  int64_t words;
  FAITHSUM_INLINE const char* stored(int64_t panel, int64_t word) const { return data + (panel * words + word) * kWordBytes; }
  // [depth, kPanel] from `word` on. `room` can hold as many words.
  FAITHSUM_INLINE const Packed<T>* block(int64_t panel, int64_t word, int64_t /*depth*/, float* /*room*/) const {
    return reinterpret_cast<const Packed<T>*>(stored(panel, word));
  }
};

// A product's arguments also say how a vector of sums becomes results, and in which dtype those are written.
struct FloatProduct : LinearArgs {
  DType out_dtype;
  FAITHSUM_INLINE Vec results(int64_t /*row*/, int64_t column, int64_t left, Vec sum) const {
    return bias ? sum + load(bias + column, left) : sum;
  }
};

template <class Args> FAITHSUM_INLINE void write_output(const Args& a, int64_t row, int64_t column, Vec sum) {
  const int64_t left = a.outputs - column, at = row * a.outputs + column;
  if (left <= 0) return;
  const Vec y = a.results(row, column, left, sum);
  if (a.out_dtype == DType::float32) store(static_cast<float*>(a.out) + at, y, left);
  else if (a.out_dtype == DType::bfloat16) store(static_cast<BF16*>(a.out) + at, y, left);
  else store(static_cast<FP16*>(a.out) + at, y, left);
}

// Writes the sums [rows, vectors] of a product of few rows. All the sizes of such a product share this one copy.
template <class Args> __attribute__((noinline)) void write_outputs(const Args& a, int64_t column, int vectors, const Vec* sums) {
  for (int64_t r = 0; r < a.rows; ++r)
    for (int v = 0; v < vectors; ++v) write_output(a, r, column + v * kLanes, sums[r * vectors + v]);
}

template <class T> FAITHSUM_INLINE void load_panel(const T* from, Vec& left, Vec& right) {
  if constexpr (std::is_same_v<T, BF16>) {
    const Bits words = read<Bits>(from);
    left = (Vec)(words << 16), right = (Vec)(words & 0xffff0000);
  } else {
    left = load(from), right = load(from + kLanes);
  }
}

// A product of few rows is bound by memory, so it reads the weights once, and from several panels at a time to keep
// more loads in flight. x is [blocks, Rows, kDepth].
template <int Rows, int Panels, class T, class Args>
void stream_panels(const PlainPanels<T>& weights, const Args& a, const float* x, int64_t panel) {
  const int64_t words = weights.words, panel_size = words * kPanel;
  const Packed<T>* weight = weights.block(panel, 0, words, nullptr);
  typename DotWords<T>::Sum sums[Rows][2 * Panels] = {};
  for (int64_t block = 0; block < words; block += kDepth, x += Rows * kDepth) {
    const int64_t depth = lesser<int64_t>(kDepth, words - block);
    for (int64_t k = 0; k < depth; ++k, weight += kPanel) {
      FAITHSUM_UNROLL for (int p = 0; p < Panels; ++p) {
        const char* ahead = reinterpret_cast<const char*>(weight + p * panel_size) + 2048;
        FAITHSUM_UNROLL for (size_t line = 0; line < kPanel * sizeof *weight; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        Vec left, right;
        load_panel(weight + p * panel_size, left, right);
        FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec input = splat(x[r * kDepth + k]);
          sums[r][2 * p] = DotWords<T>::multiply_add(sums[r][2 * p], left, input);
          sums[r][2 * p + 1] = DotWords<T>::multiply_add(sums[r][2 * p + 1], right, input);
        }
      }
    }
  }
  Vec results[Rows][2 * Panels];  // a copy, so that the sums above stay in registers
  FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
    FAITHSUM_UNROLL for (int v = 0; v < 2 * Panels; ++v) results[r][v] = (Vec)sums[r][v];
  write_outputs(a, panel * kPanel, 2 * Panels, results[0]);
}

template <int Rows, class Weights, class Args> void multiply_few_rows(const Weights& weights, const Args& a, const float* x) {
  constexpr int kPanels = kTileRows / Rows > 4 ? 4 : kTileRows / Rows;
  const int64_t panels = ceil_div(a.outputs, kPanel), threads = omp_get_num_threads(), thread = omp_get_thread_num();
  int64_t panel = panels * thread / threads;
  const int64_t end = panels * (thread + 1) / threads;
  while (panel < end) {
    const int64_t count = lesser<int64_t>(kPanels, end - panel);
    with_constant<kPanels>(count, [&](auto n) { stream_panels<Rows, n>(weights, a, x, panel); });
    panel += count;
  }
}

struct Tile {
  const float* x;  // [rows, kDepth]
  float* widened;  // [kDepth, kPanel]
  float* sums;     // [rows, kPanel]
  int64_t depth;
  bool first_block;
  const char* ahead;  // this tile's share of the next weight block, to prefetch
  int64_t ahead_step;
};

// With Widen, the tile reads packed weights and leaves them widened for the tiles after it.
template <class Product, int Rows, bool Widen, class Weight>
__attribute__((noinline)) void multiply_tile(const Tile& tile, const Weight* weight) {
  using Sum = typename Product::Sum;
  Sum sums[Rows][2];
  FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
    FAITHSUM_UNROLL for (int v = 0; v < 2; ++v)
      sums[r][v] = tile.first_block ? Sum{} : (Sum)load(tile.sums + r * kPanel + v * kLanes);
  const float *x = tile.x, *const end = x + tile.depth;
  const char* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  float* widened = tile.widened;
#pragma GCC unroll 2
  for (; x < end; ++x, widened += kPanel, weight += kPanel, ahead += ahead_step) {
    __builtin_prefetch(ahead, 0, 2);
    Vec left, right;
    if constexpr (Widen) {
      load_panel(weight, left, right);
      store(widened, left), store(widened + kLanes, right);
    } else {
      load_panel(widened, left, right);
    }
    FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec input = splat(x[r * kDepth]);
      sums[r][0] = Product::multiply_add(sums[r][0], left, input);
      sums[r][1] = Product::multiply_add(sums[r][1], right, input);
    }
  }
  float* const out = tile.sums;
  FAITHSUM_UNROLL for (int r = 0; r < Rows; ++r)
    FAITHSUM_UNROLL for (int v = 0; v < 2; ++v) store(out + r * kPanel + v * kLanes, (Vec)sums[r][v]);
}

constexpr int64_t kLinearScratch = (2 * kDepth + kGroupPanels * kBlockRows) * kPanel;

// Rows [row, row + rows) times panels [panel, panel + panels). x is [blocks, all rows, kDepth].
template <class Weights, class Args>
void multiply_block(const Weights& weights, const Args& a, const float* x, int64_t row, int64_t rows, int64_t panel,
                    int64_t panels, float* scratch) {
  using Product = typename DotWords<typename Weights::Weight>::Widened;
  const int64_t words = weights.words;
  float *const unpacked = scratch + kDepth * kPanel, *const sums = unpacked + kDepth * kPanel;
  const int64_t ahead_step = ceil_div(Weights::kWordBytes, ceil_div(rows, kTileRows));
  for (int64_t block = 0; block < words; block += kDepth) {
    const int64_t depth = lesser<int64_t>(kDepth, words - block);
    for (int64_t p = 0; p < panels; ++p) {
      const auto* weight = weights.block(panel + p, block, depth, unpacked);
      const char* next = p + 1 < panels ? weights.stored(panel + p + 1, block) : weights.stored(panel, block + depth);
      for (int64_t r = 0; r < rows; r += kTileRows) {
        const Tile tile = {x + block * a.rows + (row + r) * kDepth,
                           scratch,
                           sums + (p * rows + r) * kPanel,
                           depth,
                           block == 0,
                           next + r / kTileRows * kDepth * ahead_step,
                           ahead_step};
        if (r == 0 && rows >= kTileRows) multiply_tile<Product, kTileRows, true>(tile, weight);
        else with_constant<kTileRows>(rows - r, [&](auto n) { multiply_tile<Product, n, false>(tile, scratch); });
      }
    }
  }
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t v = 0; v < 2 * panels; ++v)
      write_output(a, row + r, panel * kPanel + v * kLanes, load(sums + (v / 2 * rows + r) * kPanel + v % 2 * kLanes));
}

// Each thread of a parallel region calls this for its share. x is [blocks, rows, kDepth] words, and `scratch` the
// thread's own kLinearScratch floats.
template <class Weights, class Args> void multiply(const Weights& weights, const Args& a, const float* x, float* scratch) {
  if (a.rows <= kTileRows) return with_constant<kTileRows>(a.rows, [&](auto n) { multiply_few_rows<n>(weights, a, x); });
  // Rows are split between blocks in whole tiles, since a block's first tile widens the weights and must be full.
  const int64_t tiles = ceil_div(a.rows, kTileRows), row_blocks = ceil_div(a.rows, kBlockRows);
  const int64_t panels = ceil_div(a.outputs, kPanel);
  const int64_t groups = lesser(panels, round_up(ceil_div(panels, kGroupPanels), omp_get_num_threads()));
#pragma omp for collapse(2) schedule(dynamic) nowait
  for (int64_t block = 0; block < row_blocks; ++block)
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t row = tiles * block / row_blocks * kTileRows, panel = panels * group / groups;
      const int64_t row_end = lesser(a.rows, tiles * (block + 1) / row_blocks * kTileRows);
      multiply_block(weights, a, x, row, row_end - row, panel, panels * (group + 1) / groups - panel, scratch);
    }
}

// How these loops want x laid out, and how to run them. AmxLoops offers the same.
struct VectorLoops {
  static constexpr int kBlock = kDepth;  // words of a row that lie together
  static constexpr int64_t kScratch = kLinearScratch;
  int64_t rows, words;
  int64_t size() const { return round_up(words, kBlock) * rows; }
  int64_t start(int64_t row) const { return row * kBlock; }
  int64_t block_stride() const { return rows * kBlock; }
  template <class Weights, class Args> static void run(const Weights& weights, const Args& a, const float* x, float* scratch) {
    multiply(weights, a, x, scratch);
  }
};

}  // namespace faithsum::cpu::FAITHSUM_ISA
