// The stepping rule of every generation whose prompt is cached: guessing, penalties, bans and accepting guesses.
// It is native so that a step runs no Python for a generation, unless Python watches its tokens.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>

#include "engine/lookup.h"
#include "engine/plan.h"

namespace faithsum::engine {

using Pair = std::array<int32_t, 2>;

struct Sequence {
  Tokens tokens;            // the prompt and what was written; all but the last are in the cache
  int32_t origin;           // the position of the first token
  std::vector<Span> spans;  // all its slots, those to come included

  int32_t end() const { return origin + int32_t(tokens.size()); }
};

// The sequences that write one text: a single one or some beams, then the negative one of a contrast.
struct SequenceGroup {
  std::vector<Sequence> sequences;
  int32_t beams;
  Lookup lookup;
  int32_t max_new_tokens, min_new_tokens, rule;
  Tokens end_tokens;
  int32_t first_penalised;  // an index into a beam's tokens, or -1 with no penalty
  int32_t no_repeat_ngram_size;
  std::vector<Sentence> sentences;
  int32_t head_set;  // -1 with no pooling
  bool speculates;
  bool chosen_outside;  // its tokens come through `follow`, and not through `record`
  bool watched;         // `record` names it whenever it has new tokens
  int32_t logged;       // how many columns it keeps of each token's row of log-probabilities
  std::optional<int64_t> first_draw;  // if it samples, the number of its first token's random draw

  int32_t written = 0;
  bool stopped = false;
  bool in_step = false;  // it has rows whose tokens are not chosen yet
  int32_t first_row = 0, first_choice = 0;
  Tokens guesses = {};                // in that step, and not yet judged
  std::vector<Guess> drafted = {};    // a draft model's guesses for the next step, in place of the look-up's
  std::optional<Pair> deferred = {};  // the row and choice that give its last token, while that is a placeholder
  std::vector<Pair> copies = {};      // from slot, to slot: the keys that reordered beams need before their next step
  std::vector<float> mass = {};       // [written, sentences]
  std::vector<float> logprobs = {};   // [written, logged]

  bool ended() const { return stopped || written >= max_new_tokens; }
  bool waits() const { return in_step || ended(); }
  bool can_guess() const { return speculates && beams == 1 && !waits() && !deferred; }
  int32_t rows_each() const { return 1 + int32_t(guesses.size()); }
};

// Tokens to pick.
struct Choices {
  std::vector<Pair> rows;  // the positive row, and the negative one or -1
  Tokens rules;
  std::vector<Pair> penalised, banned;  // choice, token
  std::vector<std::array<int64_t, 2>> draws;  // a choice that is sampled, and the number of its random draw
  std::vector<int32_t> logged;                // the choices whose log-probability is needed
};

// Where a group whose tokens are chosen outside stands in a step.
struct Placement {
  int64_t id;
  int32_t first_row, rows, first_choice, choices;
};

// What the groups put into one step.
struct Rows {
  Readers readers;
  Tokens tokens, positions, slots;
  std::vector<Pair> copies;
  Choices inside, outside;
  std::vector<Placement> placements;
};

class Decoding {
 public:
  int64_t sequences = 0;

  int64_t add(SequenceGroup group) {
    sequences += group.sequences.size();
    groups.emplace(next_id, std::move(group));
    return next_id++;
  }

  void remove(int64_t id) {
    sequences -= groups.at(id).sequences.size();
    groups.erase(id);
  }

  void allow_guesses(int64_t id) { groups.at(id).speculates = true; }

  const SequenceGroup& at(int64_t id) const { return groups.at(id); }

  // A copy of the groups that can guess, for a draft model to write on. It uses the same slots, and pools nothing.
  Decoding fork() const {
    Decoding copy;
    for (const auto& [id, group] : groups) {
      if (!group.can_guess() || group.written + 1 == group.max_new_tokens) continue;
      SequenceGroup& own = copy.groups.emplace(id, group).first->second;
      own.chosen_outside = true, own.head_set = -1, own.sentences.clear();
      --own.max_new_tokens;  // the last token is never a row, so it is never guessed
      copy.sequences += own.sequences.size();
    }
    return copy;
  }

  std::vector<int64_t> ids() const {
    std::vector<int64_t> all;
    for (const auto& each : groups) all.push_back(each.first);
    return all;
  }

  void offer(int64_t id, std::vector<Guess> guesses) { groups.at(id).drafted = std::move(guesses); }

  // Each sequence gets a row for its next token and one for each guess. Rows are numbered from `first_row`.
  // A group that still waits for a token from outside is left out.
  Rows read(int32_t first_row, double least_chance, int64_t spare_rows) {
    guess(least_chance, spare_rows);
    Rows rows;
    for (auto& [id, group] : groups) {
      if (group.waits()) continue;
      Choices& choices = group.chosen_outside ? rows.outside : rows.inside;
      group.in_step = true;
      group.first_row = first_row + int32_t(rows.tokens.size()), group.first_choice = int32_t(choices.rows.size());
      if (const int32_t each = group.rows_each(); group.chosen_outside)
        rows.placements.push_back({id, group.first_row, each * int32_t(group.sequences.size()), group.first_choice, each * group.beams});
      add_choices(group, choices);
      add_rows(group, rows);
    }
    return rows;
  }

  // Lets the next `read` come before this step's `record`, unless the step could guess. Until then a group chosen inside
  // ends in a placeholder: a negative token, which counts back from the end of the step's `count` picked tokens.
  bool defer(int32_t count) {
    if (could_guess) return false;
    for (auto& [id, group] : groups) {
      if (!group.in_step || group.chosen_outside) continue;
      for (Sequence& sequence : group.sequences) sequence.tokens.push_back(group.first_choice - count);
      group.deferred = Pair{group.first_row, group.first_choice}, group.in_step = false, ++group.written;
    }
    return behind = true;
  }

  // Takes the `count` tokens picked inside in the oldest step not yet recorded, with their log-probabilities
  // [count, columns], if any group keeps them, and the step's mass [rows, width]. A negative token says that none could
  // be picked, and ends its group. Returns the groups that have ended, which the caller must remove, and the watched
  // ones with new tokens.
  std::vector<int64_t> record(const int64_t* picked, const float* logprobs, size_t count, size_t columns, const float* mass, size_t mass_rows, size_t width) {
    const auto take = [&](SequenceGroup& group, size_t row, size_t choice) {
      const size_t sentences = group.sentences.size();
      if (choice >= count) throw std::invalid_argument("there must be one token for each choice");
      if (sentences && (row >= mass_rows || sentences > width)) throw std::invalid_argument("the mass lacks rows or sentences");
      if (size_t(group.logged) > columns) throw std::invalid_argument("the log-probabilities are missing");
      if (sentences) group.mass.insert(group.mass.end(), mass + row * width, mass + row * width + sentences);
      if (group.logged) group.logprobs.insert(group.logprobs.end(), logprobs + choice * columns, logprobs + choice * columns + group.logged);
      const int32_t token = int32_t(picked[choice]);
      group.stopped = token < 0 || std::count(group.end_tokens.begin(), group.end_tokens.end(), token);
      return token;
    };
    const bool late = std::exchange(behind, false);
    std::vector<int64_t> named;
    for (auto& [id, group] : groups) {
      if (group.chosen_outside || !(late ? group.deferred.has_value() : group.in_step)) continue;
      if (const auto place = std::exchange(group.deferred, std::nullopt)) {
        const int32_t token = take(group, (*place)[0], (*place)[1]);
        for (Sequence& sequence : group.sequences) sequence.tokens.back() = token;
        group.lookup.append(token);
      }
      for (size_t ahead = 0; !late && group.in_step && !group.ended(); ++ahead) {
        const int32_t token = take(group, group.first_row + ahead, group.first_choice + ahead);
        accept(group, &token);
      }
      if (group.watched || group.ended()) named.push_back(id);
    }
    return named;
  }

  // Takes, for each beam, the beam that it continues and its next token. Returns whether that token was guessed, so
  // that the same step holds the scores for the one after it.
  bool follow(int64_t id, const std::vector<Pair>& moves) {
    SequenceGroup& group = groups.at(id);
    if (!group.in_step || int32_t(moves.size()) != group.beams) throw std::invalid_argument("there must be one move for each beam");
    Tokens tokens;
    for (const auto& [parent, token] : moves) {
      if (parent < 0 || parent >= group.beams) throw std::invalid_argument("a move names no beam");
      tokens.push_back(token);
    }
    if (group.beams > 1) reorder(group, moves);
    accept(group, tokens.data());
    return group.in_step;
  }

 private:
  std::map<int64_t, SequenceGroup> groups;  // oldest first
  int64_t next_id = 0;
  bool could_guess = false;  // in the last step that was read
  bool behind = false;       // a step is deferred

  // The likeliest guesses of all groups get the spare rows.
  void guess(double least_chance, int64_t spare_rows) {
    std::vector<std::pair<Guess, SequenceGroup*>> offers;
    could_guess = false;
    for (auto& [id, group] : groups) {
      std::vector<Guess> own = std::exchange(group.drafted, {});
      if (!group.speculates || !Lookup::can_exceed(least_chance)) continue;
      could_guess = true;
      if (!group.can_guess()) continue;
      if (own.empty()) own = group.lookup.guesses(group.max_new_tokens - group.written - 1, least_chance);
      for (const Guess& guess : own) offers.push_back({guess, &group});
    }
    std::stable_sort(offers.begin(), offers.end(), [](auto& a, auto& b) { return a.first.chance > b.first.chance; });
    for (const auto& [guess, group] : offers) {
      if ((spare_rows -= int64_t(group->sequences.size())) < 0) break;
      group->guesses.push_back(guess.token);
    }
  }

  static void add_choices(const SequenceGroup& group, Choices& choices) {
    const int32_t each = group.rows_each(), negative = group.first_row + group.beams * each;
    for (int32_t beam = 0; beam < group.beams; ++beam)
      for (int32_t ahead = 0; ahead < each; ++ahead) {
        const Tokens& tokens = group.sequences[beam].tokens;
        const auto mark = [choice = int32_t(choices.rows.size())](std::vector<Pair>& marks, auto first, auto end) {
          for (; first < end; ++first) marks.push_back({choice, *first});
        };
        if (group.first_penalised >= 0) {
          mark(choices.penalised, tokens.begin() + group.first_penalised, tokens.end());
          mark(choices.penalised, group.guesses.begin(), group.guesses.begin() + ahead);
        }
        if (group.written + ahead < group.min_new_tokens) mark(choices.banned, group.end_tokens.begin(), group.end_tokens.end());
        // A token is banned if it followed the last size - 1 tokens before.
        if (const size_t size = group.no_repeat_ngram_size; size && size <= tokens.size())
          for (auto token = tokens.begin() + (size - 1); token != tokens.end(); ++token)
            if (std::equal(token - (size - 1), token, tokens.end() - (size - 1))) mark(choices.banned, token, token + 1);
        if (group.first_draw) choices.draws.push_back({int64_t(choices.rows.size()), *group.first_draw + group.written + ahead});
        if (group.logged) choices.logged.push_back(int32_t(choices.rows.size()));
        const bool contrasted = int32_t(group.sequences.size()) > group.beams;
        choices.rows.push_back({group.first_row + beam * each + ahead, contrasted ? negative + ahead : -1});
        choices.rules.push_back(group.rule);
      }
  }

  static void add_rows(SequenceGroup& group, Rows& rows) {
    const Pooling pooling = {rows.readers.add_sentences(group.sentences), int32_t(group.sentences.size()), group.head_set};
    for (int32_t index = 0, each = group.rows_each(); index < int32_t(group.sequences.size()); ++index) {
      const Sequence& sequence = group.sequences[index];
      const int32_t first = sequence.end() - 1;
      for (int32_t position = first; position < first + each; ++position) {
        rows.slots.push_back(slot_at(sequence, position));
        rows.positions.push_back(position);
      }
      rows.tokens.push_back(sequence.tokens.back());
      rows.tokens.insert(rows.tokens.end(), group.guesses.begin(), group.guesses.end());
      rows.readers.add({index == 0, first, each, first + each, sequence.spans, index < group.beams ? pooling : Pooling{}});
    }
    rows.copies.insert(rows.copies.end(), group.copies.begin(), group.copies.end());
    group.copies.clear();
  }

  static int32_t slot_at(const Sequence& sequence, int32_t position) {
    for (auto span = sequence.spans.rbegin(); span != sequence.spans.rend(); ++span)
      if (span->position <= position && position < span->position + span->length) return span->slot + position - span->position;
    throw std::invalid_argument("a sequence ran past its slots");
  }

  // A beam's first continuation keeps its slots. Another takes those of a beam that nothing continues, and copies only
  // the keys from where the two differ.
  static void reorder(SequenceGroup& group, const std::vector<Pair>& moves) {
    std::vector<int32_t> places(group.beams, -1), unused;
    for (int32_t beam = 0; beam < group.beams; ++beam) {
      const auto first = std::find_if(moves.begin(), moves.end(), [beam](Pair move) { return move[0] == beam; });
      if (first == moves.end()) unused.push_back(beam);
      else places[first - moves.begin()] = beam;
    }
    for (int32_t beam = 0; beam < group.beams; ++beam) {
      if (places[beam] >= 0) continue;
      places[beam] = unused.back(), unused.pop_back();
      const Sequence& parent = group.sequences[moves[beam][0]];
      Sequence& heir = group.sequences[places[beam]];
      const auto same = std::mismatch(heir.tokens.begin(), heir.tokens.end(), parent.tokens.begin()).first - heir.tokens.begin();
      for (int32_t position = heir.origin + int32_t(same); position < heir.end(); ++position)
        group.copies.push_back({slot_at(parent, position), slot_at(heir, position)});
      heir.tokens = parent.tokens;
    }
    std::vector<Sequence> beams;
    for (const int32_t place : places) beams.push_back(std::move(group.sequences[place]));
    std::move(beams.begin(), beams.end(), group.sequences.begin());
  }

  // Appends a token to each beam. The group stays in its step while the tokens are those that it guessed. After a
  // wrong guess, the keys of the later ones are overwritten before anything reads them.
  static void accept(SequenceGroup& group, const int32_t* tokens) {
    for (int32_t index = 0; index < int32_t(group.sequences.size()); ++index)
      group.sequences[index].tokens.push_back(tokens[index < group.beams ? index : 0]);
    group.lookup.append(tokens[0]);
    ++group.written;
    group.in_step = !group.guesses.empty() && group.guesses.front() == tokens[0];
    group.guesses.erase(group.guesses.begin(), group.in_step ? group.guesses.begin() + 1 : group.guesses.end());
  }
};

}  // namespace faithsum::engine
