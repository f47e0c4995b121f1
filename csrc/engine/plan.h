// Cuts a step's attention into pieces; faithsum_fast/ops/attention_plan.py says what a plan is.
#pragma once

#include <algorithm>
#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"

namespace faithsum::engine {

using cpu::Entry, cpu::kSegmentKeys, cpu::Piece, cpu::Row, cpu::Sentence, cpu::Span;

constexpr int kLeastSharedKeys = 64;  // below this, a piece of its own costs more than reading the keys twice
constexpr int kLeastSplitKeys = 256;
constexpr int kKeyBlock = 64;  // kernels read keys in blocks that divide this
constexpr int kMostSplitEntries = 2048;  // bounds the memory that splitting into segments adds

// Appends the parts of the spans at positions in [start, end), and returns how many keys they hold.
inline int64_t clip(const std::vector<Span>& spans, int32_t start, int32_t end, std::vector<Span>& clipped) {
  int64_t keys = 0;
  for (const Span& span : spans) {
    const int32_t low = std::max(span.position, start), high = std::min(span.position + span.length, end);
    if (low >= high) continue;
    clipped.push_back({span.slot + (low - span.position), high - low, low});
    keys += high - low;
  }
  return keys;
}

struct Pooling {
  int32_t first_sentence = 0, sentences = 0, head_set = -1;

  explicit operator bool() const { return head_set >= 0; }
  bool same_sentences(const Pooling& other) const { return first_sentence == other.first_sentence && sentences == other.sentences; }
};

struct Reader {
  bool starts_family;
  int32_t position, queries, end;  // a causal reader's queries stand from `position` to `end`; another's all at `position`
  std::vector<Span> spans;
  Pooling pooling;
};

struct Readers {
  std::vector<Reader> list;
  std::vector<Sentence> sentences;
  int64_t rows = 0, keys = 0, slot_start = 0, slot_end = 0;
  int32_t position_end = 0, mass_width = 0;

  // Returns the index of the first.
  int32_t add_sentences(const std::vector<Sentence>& more) {
    sentences.insert(sentences.end(), more.begin(), more.end());
    return int32_t(sentences.size() - more.size());
  }

  void add(Reader reader) {
    std::vector<Span> seen;
    keys += clip(reader.spans, 0, reader.end, seen);
    for (const Span& span : seen) {
      slot_start = std::min<int64_t>(slot_start, span.slot);
      slot_end = std::max(slot_end, int64_t(span.slot) + span.length);
    }
    rows += reader.queries;
    position_end = std::max(position_end, reader.end);
    mass_width = std::max(mass_width, reader.pooling.sentences);
    reader.spans = std::move(seen);
    list.push_back(std::move(reader));
  }

  void extend(const Readers& other) {
    const int32_t shift = add_sentences(other.sentences);
    for (Reader reader : other.list) {
      reader.pooling.first_sentence += shift;
      add(std::move(reader));
    }
  }
};

class Tables {
 public:
  std::vector<Piece> pieces;  // the costliest first, so that processors finish together
  std::vector<Span> spans;
  std::vector<Entry> entries;
  std::vector<Row> rows;
  std::vector<int32_t> links;

  // A piece has at most `tile` queries. Long keys are split until there are about `wanted_pieces`.
  // `in_segments` keeps the CPU's order of summation: a row's first piece holds whole segments, and each later one holds one.
  Tables(const Readers& readers, int32_t tile, int32_t wanted_pieces, bool in_segments)
      : sentences(readers.sentences), tile(tile), in_segments(in_segments) {
    for (auto first = readers.list.begin(), end = readers.list.end(); first != end;) {
      const auto last = std::find_if(first + 1, end, [](const Reader& reader) { return reader.starts_family; });
      add_family(&*first, &*first + (last - first));
      ++family;
      first = last;
    }
    int64_t keys = 0;
    for (const Task& task : tasks) keys += task.end - task.start;
    const int64_t blocks = (keys + int64_t(wanted_pieces) * kKeyBlock - 1) / (int64_t(wanted_pieces) * kKeyBlock);
    const int64_t most_keys = std::max<int64_t>(kLeastSplitKeys, blocks * kKeyBlock);
    for (const Task& task : tasks) {
      int64_t length = in_segments ? first_segments(task, most_keys) * kSegmentKeys : most_keys;
      for (int64_t start = task.start; start < task.end; start += length, length = in_segments ? kSegmentKeys : most_keys)
        add_pieces(task, int32_t(start), int32_t(std::min<int64_t>(start + length, task.end)));
    }
    sort_pieces();
    link_rows();
  }

 private:
  // Some consecutive rows against the keys at positions [start, end).
  struct Task {
    int32_t first_row, rows, start, end;
    const std::vector<Span>* spans;
    Pooling pooling;
    int32_t family = 0;
  };
  const std::vector<Sentence>& sentences;
  const int32_t tile;
  const bool in_segments;
  int32_t family = 0;
  int64_t spare_entries = kMostSplitEntries;
  std::vector<Task> tasks;
  std::vector<int32_t> positions, places;  // of each row
  std::vector<int64_t> costs;              // of each piece
  std::vector<int32_t> families;           // of each piece

  // How many segments a task's first piece gets.
  int64_t first_segments(const Task& task, int64_t most_keys) {
    if (task.start) return 1;
    const int64_t segments = (task.end - 1) / kSegmentKeys + 1, wanted = (most_keys - 1) / kSegmentKeys + 1;
    const int64_t split = std::clamp<int64_t>(segments - wanted, 0, spare_entries / task.rows);
    spare_entries -= split * task.rows;
    return segments - split;
  }

  // The position up to which all the readers see the same keys, or 0 if that is too few to be worth sharing.
  static int32_t shared_end(const Reader* first, const Reader* last) {
    int32_t end = 0, keys = 0;
    bool goes_on = last - first > 1;
    for (size_t index = 0; goes_on && index < first->spans.size(); ++index) {
      const Span lead = first->spans[index];
      int32_t length = lead.length;
      for (const Reader* reader = first + 1; reader != last; ++reader) {
        const Span span = index < reader->spans.size() ? reader->spans[index] : Span{};
        const int32_t common = span.slot == lead.slot && span.position == lead.position ? span.length : 0;
        goes_on &= common == lead.length;
        length = std::min(length, common);
      }
      if (length) end = lead.position + length, keys += length;
    }
    for (const Reader* reader = first; reader != last; ++reader) end = std::min(end, reader->position);
    return keys >= kLeastSharedKeys ? end : 0;
  }

  void add_family(const Reader* first, const Reader* last) {
    int32_t row = int32_t(rows.size()), shared = shared_end(first, last);
    if (in_segments) shared -= shared % kSegmentKeys;
    Pooling pooling;
    for (const Reader* reader = first; reader != last; ++reader) {
      if (in_segments && reader->end / 4 > shared) shared = 0;  // its many later pieces would cost more than sharing saves
      for (int32_t query = 0; query < reader->queries; ++query) {
        positions.push_back(std::min(reader->position + query, reader->end - 1));
        places.push_back(reader->end - reader->queries + query);
        rows.push_back({0, 0, reader->pooling.head_set});
      }
      if (!reader->pooling) continue;
      if (pooling && !pooling.same_sentences(reader->pooling)) shared = 0;  // a piece holds one list of sentences
      pooling = reader->pooling;
    }
    if (shared) add_tiles({row, int32_t(rows.size()) - row, 0, shared, &first->spans, pooling});
    for (const Reader* reader = first; reader != last; row += reader->queries, ++reader)
      add_tiles({row, reader->queries, shared, reader->end, &reader->spans, reader->pooling});
  }

  void add_tiles(const Task& whole) {
    for (int32_t done = 0; done < whole.rows; done += tile) {
      Task task = whole;
      task.family = family, task.first_row += done, task.rows = std::min(tile, whole.rows - done);
      const auto own = positions.begin() + task.first_row;
      task.end = std::min(task.end, *std::max_element(own, own + task.rows) + 1);
      tasks.push_back(task);
    }
  }

  // One piece, or more where the positions touch more sentences than one of Triton's holds.
  void add_pieces(const Task& task, int32_t start, int32_t end) {
    const Sentence* const begin = sentences.data() + task.pooling.first_sentence;
    const Sentence* const stop = begin + task.pooling.sentences;
    for (int32_t cut; start < end; start = cut) {
      const Sentence* first = std::partition_point(begin, stop, [&](Sentence each) { return each.end <= start; });
      cut = !in_segments && stop - first > cpu::kPieceSentences ? std::min(end, first[cpu::kPieceSentences].start) : end;
      const Sentence* last = std::partition_point(first, stop, [&](Sentence each) { return each.start < cut; });
      const int32_t first_span = int32_t(spans.size());
      const int64_t keys = clip(*task.spans, start, cut, spans);
      if (!keys) continue;
      costs.push_back(keys * task.rows), families.push_back(task.family);
      pieces.push_back({int32_t(entries.size()), task.rows, first_span, int32_t(spans.size()) - first_span,
                        int32_t(first - sentences.data()), int32_t(last - first), int32_t(first - begin)});
      for (int32_t row = task.first_row; row < task.first_row + task.rows; ++row) entries.push_back({row, positions[row], 0, places[row]});
    }
  }

  void sort_pieces() {
    std::vector<int32_t> order(pieces.size());
    std::iota(order.begin(), order.end(), 0);
    // On the CPU a family's pieces stay together, since they read some of the same keys.
    std::vector<int64_t> most(family);
    for (const int32_t index : order) most[families[index]] = std::max(most[families[index]], costs[index]);
    const auto rank = [&](int32_t index) {
      return std::tuple(in_segments ? most[families[index]] : 0, in_segments ? families[index] : 0, costs[index]);
    };
    std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return rank(a) > rank(b); });
    const std::vector<Piece> unsorted = pieces;
    for (int32_t index = 0; index < int32_t(order.size()); ++index) {
      const Piece piece = pieces[index] = unsorted[order[index]];
      for (int32_t entry = 0; entry < piece.entries; ++entry) entries[piece.first_entry + entry].piece = index;
    }
  }

  void link_rows() {
    for (const Entry& entry : entries) ++rows[entry.row].links;
    int32_t total = 0;
    for (Row& row : rows) row.first_link = total, total += row.links, row.links = 0;
    links.resize(entries.size());
    for (int32_t entry = 0; entry < total; ++entry) {
      Row& row = rows[entries[entry].row];
      links[row.first_link + row.links++] = entry;
    }
  }
};

}  // namespace faithsum::engine
