// Attention over a plan: every piece on its own, then each row's pieces folded together in order of position.
// Only a row's first piece may hold several segments, so the result is the same however the plan cut its keys.
#pragma once

#include "attention_vectors.h"
#ifdef FAITHSUM_AMX
#include "attention_amx.h"
#endif

namespace faithsum::cpu::FAITHSUM_ISA {

template <class T> struct KernelFor {
  using Type = VectorAttention<T>;
};
#ifdef FAITHSUM_AMX
template <> struct KernelFor<BF16> {
  using Type = TileAttention;
};
#endif

FAITHSUM_INLINE void add_key_weights(const AttentionArgs& a, const float* scores, int64_t row, float lse) {
  float* const out = a.key_weights + row * a.key_width;
  const Vec share = splat(1.f / a.heads);
  for (int64_t k = 0, width = a.key_width; k < width; k += kLanes)
    store(out + k, fused(share, exp_nonpositive(load(scores + k, width - k) - lse), load(out + k, width - k)), width - k);
}

// `values` [padded dim] and `mass` [mass_width] are working memory.
template <class T> void merge_pieces(const AttentionArgs& a, const Partials& partials, int64_t row, float* values, float* mass) {
  const Row links = a.row_table[row];
  const int32_t* entries = a.links + links.first_link;
  for (int64_t head = 0; head < a.heads; ++head) {
    const float weight = head_weight(a, row, head);
    const bool written = links.links == 1;  // by its one piece
    if (written && weight == 0 && !a.key_weights) continue;
    Scale scale;
    const Sums sums = {&scale, values, mass, weight == 0 ? 0 : a.mass_width};
    const int64_t dim = written ? 0 : partials.dim;
    clear(sums, dim);
    for (int i = 0; i < links.links; ++i)
      fold(sums, partials.of(a, entries[i], head, weight != 0), a.pieces[a.entries[entries[i]].piece].mass_column, dim);

    if (!written) write_output<T>(a, sums, row, head);
    if (a.key_weights && scale.total != 0)
      add_key_weights(a, partials.scores + (row * a.heads + head) * a.key_width, row, scale.most + __builtin_logf(scale.total));
    for (int64_t s = 0; s < sums.sentences; s += kLanes) {
      float* const to = a.mass + row * a.mass_width + s;
      const int64_t left = sums.sentences - s;
      store(to, fused(splat(weight * share_of(scale)), load(mass + s, left), load(to, left)), left);
    }
  }
}

template <class T> void attention(const AttentionArgs& a, int threads) {
  using Kernel = typename KernelFor<T>::Type;
  const int64_t dim = Words<T>::count(a.dim), results = a.entry_count * a.heads;
  const int64_t scores_size = round_up(a.rows * a.heads * a.key_width, kLanes);
  const auto sentences = [&](int64_t p) -> int64_t { return a.head_weights ? a.pieces[p].sentences : 0; };
  int64_t pieces = 0, most_rows = 0, most_sentences = 0, mass_size = 0;
  for (int64_t p = 0; p < a.piece_count && a.pieces[p].entries; pieces = ++p) {  // empty pieces at the end are padding
    most_rows = greater(most_rows, a.pieces[p].entries * a.heads / a.kv_heads);
    most_sentences = greater(most_sentences, sentences(p));
    mass_size += a.pieces[p].entries * a.heads * sentences(p);
  }
  const auto take_partials = [&](Arena& arena) -> Partials {
    return {arena.take<Scale>(results), arena.take(results * dim), arena.take(mass_size), arena.take<int64_t>(a.piece_count),
            arena.take(scores_size), dim};
  };

  Arena shared = {nullptr}, per_thread = {nullptr};
  take_partials(shared);
  per_thread.take(dim + a.mass_width);
  Kernel(a, {}, most_rows, most_sentences, per_thread);
  shared = {workspace(shared.used + threads * per_thread.used)};
  const Partials partials = take_partials(shared);
  for (int64_t p = 0, start = 0; p < pieces; start += a.pieces[p].entries * a.heads * sentences(p), ++p)
    partials.mass_starts[p] = start;

  // A thread takes several pieces in a row. It can then fetch the next one's keys early, and a family's are still cached.
  const int64_t works = a.kv_heads * pieces, share = works / threads;
  const int64_t run = greater<int64_t>(1 + share / 32, most_rows <= kLanes ? lesser<int64_t>(4, share / 4) : 1);
  const auto work = [&](int64_t index) -> Work { return {a.pieces + index % pieces, index / pieces}; };

#pragma omp parallel num_threads(threads)
  {
    Arena arena = {shared.base + shared.used + omp_get_thread_num() * per_thread.used};
    float* const merged = arena.take(dim + a.mass_width);
    [[maybe_unused]] const typename Kernel::ThreadState state{};
    Kernel worker(a, partials, most_rows, most_sentences, arena);
    if (a.key_weights) {
#pragma omp for
      for (int64_t i = 0; i < scores_size; i += kLanes) store(partials.scores + i, splat(-kInfinity));
    }
#pragma omp for schedule(dynamic)
    for (int64_t first = 0; first < works; first += run)
      for (int64_t index = first, end = lesser(first + run, works); index < end; ++index)
        worker.run(work(index), index + 1 < end ? work(index + 1) : Work{});
#pragma omp for nowait
    for (int64_t row = 0; row < a.rows; ++row) merge_pieces<T>(a, partials, row, merged, merged + dim);
  }
}

}  // namespace faithsum::cpu::FAITHSUM_ISA
