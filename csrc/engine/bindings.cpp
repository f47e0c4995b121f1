// Python's view of the planner and the decoding state. Tables leave as NumPy arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <omp.h>

#include <cstring>

#include "engine/decoding.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace faithsum::engine {
namespace {

// Structs of int32 fields, as Python's sequences of numbers.
template <class Record> using Listed = std::vector<std::array<int32_t, sizeof(Record) / sizeof(int32_t)>>;

template <class Record> std::vector<Record> records(const Listed<Record>& listed) {
  std::vector<Record> out(listed.size());
  if (!out.empty()) std::memcpy(out.data(), listed.data(), out.size() * sizeof(Record));
  return out;
}

// [records, fields], or [records] for plain numbers.
template <class Field = int32_t, class Record> nb::object array(std::vector<Record> values) {
  const size_t shape[] = {values.size(), sizeof(Record) / sizeof(Field)};
  auto* held = new std::vector<Record>(std::move(values));
  const nb::capsule owner(held, [](void* vector) noexcept { delete static_cast<std::vector<Record>*>(vector); });
  held->reserve(1);  // an empty array needs an address too
  return nb::cast(nb::ndarray<nb::numpy, Field>(held->data(), shape[1] > 1 ? 2 : 1, shape, owner));
}

nb::dict arrays(const Choices& choices) {
  nb::dict named;
  named["pairs"] = array(choices.rows), named["kinds"] = array(choices.rules);
  named["penalised"] = array(choices.penalised), named["banned"] = array(choices.banned);
  return named;
}

void define_readers(nb::module_& module) {
  nb::class_<Readers>(module, "Readers")
      .def(nb::init<>())
      .def_ro("rows", &Readers::rows)
      .def_ro("keys", &Readers::keys)
      .def_ro("slot_start", &Readers::slot_start)
      .def_ro("slot_end", &Readers::slot_end)
      .def_ro("position_end", &Readers::position_end)
      .def_ro("mass_width", &Readers::mass_width)
      .def("add_sentences", [](Readers& self, const Listed<Sentence>& more) { return self.add_sentences(records<Sentence>(more)); })
      .def("add",
           [](Readers& self, bool starts_family, int32_t position, int32_t queries, int32_t end, const Listed<Span>& spans,
              int32_t first_sentence, int32_t sentences, int32_t head_set) {
             self.add({starts_family, position, queries, end, records<Span>(spans), {first_sentence, sentences, head_set}});
           })
      .def("extend", &Readers::extend)
      .def("listed",
           [](const Readers& self) {
             nb::list listed;
             for (const Reader& each : self.list) {
               const auto first = self.sentences.begin() + each.pooling.first_sentence;
               const nb::object sentences = array(std::vector<Sentence>(first, first + each.pooling.sentences));
               listed.append(nb::make_tuple(each.position, each.queries, array(each.spans), sentences, each.pooling.head_set));
             }
             return listed;
           })
      .def("tables", [](const Readers& self, int32_t tile, int32_t wanted_pieces, bool in_segments) {
        const Tables tables(self, tile, wanted_pieces, in_segments);
        return nb::make_tuple(array(tables.pieces), array(tables.spans), array(tables.entries), array(tables.rows),
                              array(tables.links), array(self.sentences.empty() ? std::vector<Sentence>(1) : self.sentences));
      });
}

void define_decoding(nb::module_& module) {
  using Picked = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  using Logprobs = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  using Mass = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  nb::class_<Lookup>(module, "Lookup")
      .def(nb::init<const Tokens&, const Tokens&>(), "prompt"_a, "draft_hint"_a)
      .def("append", &Lookup::append)
      .def("guesses", [](const Lookup& self, int most, double least_chance) {
        Tokens tokens;
        for (const Guess& guess : self.guesses(most, least_chance)) tokens.push_back(guess.token);
        return tokens;
      });
  nb::class_<Rows>(module, "Rows")
      .def_ro("readers", &Rows::readers)
      .def_prop_ro("inputs", [](const Rows& self) { return nb::make_tuple(array(self.tokens), array(self.positions), array(self.slots)); })
      .def_prop_ro("copies", [](const Rows& self) { return array(self.copies); })
      .def_prop_ro("inside",
                   [](const Rows& self) {
                     nb::dict named = arrays(self.inside);
                     named["draws"] = array<int64_t>(self.inside.draws), named["logged"] = array(self.inside.logged);
                     return named;
                   })
      .def_prop_ro("outside", [](const Rows& self) { return arrays(self.outside); })
      .def_ro("placements", &Rows::placements, nb::rv_policy::copy);
  nb::class_<Placement>(module, "Placement")
      .def_ro("id", &Placement::id)
      .def_ro("first_row", &Placement::first_row)
      .def_ro("rows", &Placement::rows)
      .def_ro("first_choice", &Placement::first_choice)
      .def_ro("choices", &Placement::choices);
  nb::class_<Decoding>(module, "Decoding")
      .def(nb::init<>())
      .def_ro("sequences", &Decoding::sequences)
      .def(
          "add",
          [](Decoding& self, const std::vector<std::tuple<Tokens, int32_t, Listed<Span>>>& listed, int32_t beams,
             const Tokens& draft_hint, int32_t most, int32_t least, int32_t rule, const Tokens& end_tokens, int32_t first_penalised,
             int32_t ngram, const Listed<Sentence>& sentences, int32_t head_set, bool speculates, bool chosen_outside,
             bool watched, int32_t logged, std::optional<int64_t> first_draw) {
            std::vector<Sequence> sequences;
            for (const auto& [tokens, origin, spans] : listed) sequences.push_back({tokens, origin, records<Span>(spans)});
            return self.add({sequences, beams, Lookup(sequences.at(0).tokens, draft_hint), most, least, rule, end_tokens,
                             first_penalised, ngram, records<Sentence>(sentences), head_set, speculates, chosen_outside, watched,
                             logged, first_draw});
          },
          nb::kw_only(), "sequences"_a, "beams"_a, "draft_hint"_a, "max_new_tokens"_a, "min_new_tokens"_a, "rule"_a, "end_tokens"_a,
          "first_penalised"_a, "no_repeat_ngram_size"_a, "sentences"_a, "head_set"_a, "speculates"_a, "chosen_outside"_a,
          "watched"_a, "logged"_a, "first_draw"_a.none())
      .def("remove", &Decoding::remove)
      .def("allow_guesses", &Decoding::allow_guesses)
      .def("read", &Decoding::read, "first_row"_a, "least_chance"_a, "spare_rows"_a)
      .def("follow", &Decoding::follow)
      .def("defer", &Decoding::defer)
      .def("fork", &Decoding::fork)
      .def("ids", &Decoding::ids)
      .def("tokens", [](const Decoding& self, int64_t id, size_t index) { return array(self.at(id).sequences.at(index).tokens); })
      .def("offer", [](Decoding& self, int64_t id, const std::vector<std::tuple<int32_t, double>>& listed) {
        std::vector<Guess> guesses;
        for (const auto& [token, chance] : listed) guesses.push_back({token, chance});
        self.offer(id, std::move(guesses));
      })
      .def("mass", [](const Decoding& self, int64_t id) { return array<float>(self.at(id).mass); })
      .def("logprobs", [](const Decoding& self, int64_t id) { return self.at(id).logprobs; })
      .def(
          "record",
          [](Decoding& self, Picked picked, std::optional<Logprobs> logprobs, Mass mass) {
            if (logprobs && logprobs->shape(0) != picked.size()) throw std::invalid_argument("there must be a row of log-probabilities for each token");
            const size_t columns = logprobs ? logprobs->shape(1) : 0;
            nb::list named;
            for (const int64_t id : self.record(picked.data(), logprobs ? logprobs->data() : nullptr, picked.size(), columns, mass.data(), mass.shape(0), mass.shape(1))) {
              const SequenceGroup& group = self.at(id);
              const Tokens& tokens = group.sequences[0].tokens;
              named.append(nb::make_tuple(id, Tokens(tokens.end() - group.written, tokens.end()), group.stopped));
            }
            return named;
          },
          "picked"_a, "logprobs"_a.none(), "mass"_a);
}

}  // namespace

void define_bindings(nb::module_& module) {
  define_readers(module);
  define_decoding(module);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace faithsum::engine
