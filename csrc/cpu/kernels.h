// What the CPU kernels take. Nothing is checked here: faithsum_fast/ops checks every tensor first,
// and its docstrings give the formulas.
#pragma once

#include <cstddef>
#include <cstdint>

namespace faithsum::cpu {

enum class DType { float32, bfloat16, float16 };

struct Launch {
  DType dtype;
  int threads;
};

struct PackArgs {
  const void* weight;  // [outputs, inputs]
  void* packed;        // room for [ceil(outputs / panel_width), inputs rounded up to even, panel_width]
  int64_t outputs, inputs;
};

struct LinearArgs {
  const void* x;  // [rows, inputs]
  const void* packed;
  const float* bias;  // [outputs] or null
  void* out;          // [rows, outputs]
  int64_t rows, outputs, inputs;
  bool float_out;
};

// What is multiplied is x; or with `gate`, silu(gate) times x; or with `residual`, its RMS norm after x is added to it.
struct Int8LinearArgs {
  const void* x;              // [rows, inputs], rows strided; with `residual` it may be null
  const void* gate;           // [rows, inputs] at the same stride, or null
  float* residual;            // [rows, inputs], updated in place, or null
  const void* norm;           // [inputs], the norm's weight
  const void* packed;         // bytes [panels, inputs rounded up to 64 / per_word, panel_width, per_word]; half as deep in int4
  const int8_t* multipliers;  // in int4 [panels, groups of 32 inputs, panel_width], else null
  const float* scales;        // [outputs]
  const float* bias;          // [outputs] or null
  void* out;                  // [rows, outputs]
  int64_t rows, outputs, inputs, stride;
  float eps;
  bool float_out;
};

struct MultiplierArgs {
  const float* weights;  // [groups, 32], divided by their row's scale
  int8_t* multipliers;   // [groups]
  int64_t groups;
};
constexpr float kLeastMagnitude = 1e-30f;  // stands for the largest value of a row of zeros

struct NormArgs {
  float* residual;     // [rows, width], updated in place
  const void* update;  // [rows, width] or null
  const void* weight;  // [width]
  void* out;           // [rows, width]
  int64_t rows, width;
  float eps;
};

struct LayerNormArgs {
  float* residual;            // [rows, width], replaced by the result
  const void* update;         // [rows, width] or null
  const void *weight, *bias;  // [width]
  void* out;                  // [rows, width]
  int64_t rows, width;
  float eps;
};

struct RotaryArgs {
  const void *query, *key, *value;  // [rows, heads * dim], rows strided
  int64_t query_stride, key_stride, value_stride;
  const float *cos, *sin;              // [rows, dim / 2]
  const void *query_norm, *key_norm;   // [dim] or null
  const int32_t* slots;                // [rows]
  void *out, *key_cache, *value_cache;  // [rows, heads, dim]; [kv_heads, capacity, dim]
  int64_t rows, heads, kv_heads, dim, capacity;
  float eps;
};

struct GateArgs {
  const void *gate, *up;  // [rows, width], rows strided
  void* out;              // [rows, width]
  int64_t rows, width, gate_stride, up_stride;
};

// The tables of faithsum_fast/ops/attention_plan.py. The Triton kernel names the same columns.
constexpr int kPieceSentences = 32;  // the most in a piece for Triton
constexpr int kSegmentKeys = 256;    // the CPU's pieces are cut only at multiples of this position
// Keys in consecutive cache slots, at consecutive positions.
struct Span {
  int32_t slot, length, position;
};
// One unit of work: some entries against some spans. Its sentences begin at `mass_column` of a row's mass.
struct Piece {
  int32_t first_entry, entries, first_span, spans, first_sentence, sentences, mass_column;
};
// One query's part in one piece. It sees keys up to `position`, and a position bias counts from `place`.
struct Entry {
  int32_t row, position, piece, place;
};
// One query. Its run of the `links` table lists its entries. `head_set` is -1 if it pools no attention.
struct Row {
  int32_t first_link, links, head_set;
};
// A range of positions.
struct Sentence {
  int32_t start, end;
};

struct AttentionArgs {
  const void *query, *keys, *values;  // [rows, heads, dim]; [kv_heads, capacity, dim]
  void* out;                          // [rows, heads, dim]
  const Piece* pieces;
  const Span* spans;
  const Entry* entries;
  const Row* row_table;
  const int32_t* links;
  const Sentence* sentences;
  const float* head_weights;  // [head sets, heads], or null for no pooling
  float* mass;                // [rows, mass_width], added to
  float* key_weights;         // [rows, key_width] or null
  const float* position_bias;  // [heads, 2 * bias_reach + 1] or null
  int64_t piece_count, entry_count, rows, heads, kv_heads, dim, capacity, mass_width, key_width, window, bias_reach;
  float scale, softcap;
};

struct RowPair {
  int32_t first, second;
};
struct PickRule {
  float positive_weight, negative_weight, penalty, normalise, log_cutoff;
};
enum Mark : uint8_t { kPenalised = 1, kBanned = 2 };

struct PickArgs {
  const void* logits;    // [any, vocabulary]
  const RowPair* pairs;  // [rows]; second is -1 with no contrast
  const PickRule* rules;
  const uint8_t* marks;  // [rows, vocabulary] or null
  int64_t* tokens;       // [rows]
  float* scores;         // [rows, vocabulary] or null
  int64_t rows, vocabulary;
};

struct DivergenceArgs {
  const void* logits;
  const RowPair* pairs;
  float* out;  // [rows]
  int64_t rows, vocabulary;
  bool from_mixture;
};

// The kernels of one instruction set.
struct Kernels {
  const char* name;
  int panel_width;
  int tile_rows;  // a product of up to this many rows is one pass over the weights
  void (*pack)(Launch, const PackArgs&);
  void (*linear)(Launch, const LinearArgs&);
  void (*add_norm)(Launch, const NormArgs&);
  void (*add_layer_norm)(Launch, const LayerNormArgs&);
  void (*rotate_and_store)(Launch, const RotaryArgs&);
  void (*gated_silu)(Launch, const GateArgs&);
  void (*gated_gelu)(Launch, const GateArgs&);
  void (*attention)(Launch, const AttentionArgs&);
  void (*pick)(Launch, const PickArgs&);
  void (*divergence)(Launch, const DivergenceArgs&);
};

// The sets that this processor can run, best first, ending in null.
const Kernels* const* supported_kernels();

// The int8 and int4 products of one instruction set.
struct Int8Kernels {
  const char* name;
  int panel_width, per_word;
  int weight_offset;  // is added to each packed weight
  void (*linear)(Launch, const Int8LinearArgs&);
  void (*choose_multipliers)(Launch, const MultiplierArgs&);
};

const Int8Kernels* const* supported_int8_kernels();

// Aligned memory owned by the calling thread, valid until it next calls this. Kernels call it before
// they start their threads, so that a failed allocation is an exception and not an abort.
float* workspace(size_t floats);

}  // namespace faithsum::cpu
