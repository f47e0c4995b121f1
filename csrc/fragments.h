// Extractive fragments, as the Newsroom data set defines them.
#pragma once

#include <cstdint>
#include <vector>

namespace faithsum {

// The lengths of the summary's fragments in the source. Each word is given as an integer id.
inline std::vector<int64_t> fragment_lengths(const std::vector<int32_t>& summary, const std::vector<int32_t>& source) {
  std::vector<int64_t> lengths;
  for (size_t i = 0; i < summary.size();) {
    size_t longest = 0;
    for (size_t j = 0; j < source.size();) {
      size_t length = 0;
      while (i + length < summary.size() && j + length < source.size() && summary[i + length] == source[j + length]) ++length;
      if (length > longest) longest = length;
      j += length ? length : 1;  // the scan resumes past a match, so it can miss a longer one that overlaps it
    }
    if (longest) lengths.push_back(longest);
    i += longest ? longest : 1;
  }
  return lengths;
}

// For each sentence, the lengths of its fragments in the rest of the text. `ends` says where each sentence ends.
inline std::vector<std::vector<int64_t>> fragment_lengths_in_rest(const std::vector<int32_t>& words, const std::vector<size_t>& ends) {
  std::vector<std::vector<int64_t>> lengths;
  size_t start = 0;
  for (size_t end : ends) {
    end = end < start ? start : end > words.size() ? words.size() : end;
    std::vector<int32_t> rest(words.begin(), words.begin() + start);
    rest.insert(rest.end(), words.begin() + end, words.end());
    lengths.push_back(fragment_lengths({words.begin() + start, words.begin() + end}, rest));
    start = end;
  }
  return lengths;
}

}  // namespace faithsum
