// Guesses a sequence's next tokens from where its last ones stood before. A wrong guess costs time, nothing else.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace faithsum::engine {

using Tokens = std::vector<int32_t>;

struct Guess {
  int32_t token;
  double chance;  // that it and those before it are right
};

class Lookup {
 public:
  // `draft_hint` is a continuation that the sequence's own may resemble, such as a draft.
  Lookup(const Tokens& prompt, const Tokens& draft_hint) {
    if (!draft_hint.empty()) text.assign(prompt.end() - std::min<size_t>(prompt.size(), kLongestMatch), prompt.end());
    text.insert(text.end(), draft_hint.begin(), draft_hint.end());
    text.push_back(kBreak);
    text.insert(text.end(), prompt.begin(), prompt.end());
  }

  void append(int32_t token) { text.push_back(token); }

  static bool can_exceed(double least_chance) { return chance(kLongestMatch) > least_chance; }

  // What may come next, as far as all of it has more than `least_chance` of being right.
  std::vector<Guess> guesses(int most, double least_chance) const {
    if (!can_exceed(least_chance)) return {};
    const int size = int(text.size());
    int matched = 0, next = size;
    // Of equal matches the first wins, since summaries draw on the start of a document.
    for (int end = 1; end < size && matched < kLongestMatch; ++end) {
      int length = 0;
      while (length < std::min(end, kLongestMatch) && text[end - 1 - length] == text[size - 1 - length]) ++length;
      if (length > matched) matched = length, next = end;
    }
    std::vector<Guess> found;
    for (double all_right = 1; int(found.size()) < most && next < size && text[next] != kBreak; ++next) {
      all_right *= chance(matched + int(found.size()));
      if (all_right <= least_chance) break;
      found.push_back({text[next], all_right});
    }
    return found;
  }

 private:
  static constexpr int kLongestMatch = 16;
  static constexpr int32_t kBreak = -1;
  Tokens text;  // the prompt's end and the hint; a break; the prompt and what the sequence has written

  // That a match of this many tokens goes on for one more.
  static double chance(int matched) {
    matched = std::min(matched, kLongestMatch);
    return matched / (matched + 2.0);
  }
};

}  // namespace faithsum::engine
