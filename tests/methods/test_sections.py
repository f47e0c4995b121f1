"""The default style: its length, and how it covers a long document or several."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from faithsum_fast import Summarizer, Summary
from faithsum_fast.methods import sections
from faithsum_fast.methods.changes import Changes
from faithsum_fast.methods.coverage import narrowness, sections_of
from faithsum_fast.methods.keys import covering
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.options import Options
from faithsum_fast.summarizer import prepare_method
from faithsum_fast.text.sentences import Document, split_sentences
from tests.support import opening, tiny_model

LONG = " ".join(f"Boat {number} left the north quay at dawn with a crew of {number % 7}." for number in range(170))
SHORT = {"max_new_tokens": 192, "min_new_tokens": 12}


class Heard:
    def __init__(self):
        self.parts, self.texts = [], []

    def part(self, result, done, total):
        self.parts.append((done, total))

    def text(self, result, text):
        self.texts.append(text)


def heard(summarizer, document, **options):
    listener = Heard()
    (result,) = prepare_method(summarizer, replace(Options.parse(SUMMARIZE, options), listener=listener)).results(
        [document]
    )
    assert result.error is None
    return result, listener


@pytest.fixture(scope="module")
def real(smol):
    return Summarizer(*smol)


@pytest.mark.parametrize("options", [{"max_sentences": 1}, {"max_words": 45}, {"max_sentences": 2, "bullets": True}])
def test_a_real_model_stops_at_its_length(real, options):
    result, listener = heard(real, opening(3, 6), **options)
    for text in (result.summary, result.draft):
        assert len(split_sentences(text)) <= options.get("max_sentences", 9)
        assert len(text.split()) <= options.get("max_words", 999)
        assert all(line.startswith("- ") for line in text.splitlines()) == options.get("bullets", False)
    assert result.finish_reason == "stop" and result.summary.endswith(".") and listener.texts[-1] == result.summary
    assert [tuple(citation["span"]) for citation in result.citations] == split_sentences(result.summary)
    written = real._preparer.encoder.decode(result.token_ids)
    assert len(written.split()) <= options.get("max_words", len(result.summary.split())) + 2


def test_key_sentences_serve_each_sentence_of_the_draft():
    by_sentence = [[9, 8, 7, 0, 0], [0, 0, 0, 1, 2]]
    assert covering([9, 8, 7, 1, 2], by_sentence, 3) == [0, 1, 4]
    assert covering([9, 8, 7, 1, 2], [], 3) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(60))
def test_sections_cover_the_document_and_share_out_the_sentences(seed):
    rng = random.Random(seed)
    document = Document.joined(["word " * rng.choice([1, 5, 30, 900]) for _ in range(rng.randint(1, 40))])
    count, wanted = len(document.spans), rng.randint(1, 14)
    starts = sorted({0, *rng.sample(range(count), rng.randint(0, min(count, 6)))})
    members = list(pairwise([*starts, count])) if starts[1:] else []
    found = sections_of(document, members, wanted)
    assert [first for first, _, _ in found] == [0, *(end for _, end, _ in found[:-1])]
    assert found[-1].end == count and all(first < end and share > 0 for first, end, share in found)
    assert min(wanted, count) <= sum(section.sentences for section in found) <= wanted
    if len(members) <= wanted:
        assert set(starts) <= {section.first for section in found}


@pytest.mark.parametrize("context", [512, 16384])
def test_every_section_reaches_the_summary_whether_or_not_the_document_fits(tokenizer, context, monkeypatch):
    monkeypatch.setattr(sections, "whole_sentences", lambda text, _: text)  # a random model ends no sentence
    summarizer = Summarizer(tiny_model("llama", max_position_embeddings=context), tokenizer)
    result, listener = heard(summarizer, LONG, max_sentences=3, logprobs=True, **SHORT)
    bounds = [part["sentences"] for part in result.parts]
    assert len(bounds) == 3 and [first for first, _ in bounds] + [170] == [0, *(end for _, end in bounds)]
    for citation, part in zip(result.citations, result.parts, strict=True):
        assert result.summary[slice(*citation["span"])].startswith(part["summary"])
        assert all(index in range(*part["sentences"]) for index in citation["sources"])
        assert len(citation["weights"]) == len(citation["sources"])
    assert {sum(index >= first for first, _ in bounds) for index in result.key_sentences} == {1, 2, 3}
    assert len(result.scores) == 170 and len(result.logprobs) == len(result.token_ids) <= 192
    assert any("too long" in warning for warning in result.warnings) == (context == 512)
    assert listener.parts[0] == (0, 3) and listener.parts[-1][0] == listener.parts[-1][1]
    assert listener.texts[-1].replace(".", "").split() == result.summary.replace(".", "").split()


def test_sections_keep_to_a_limit_of_words(tokenizer):
    summarizer = Summarizer(tiny_model("llama", max_position_embeddings=16384), tokenizer)
    result = summarizer.summarize(LONG, "plain", max_words=60, max_new_tokens=260, min_new_tokens=260, bullets=True)
    assert len(result.parts) == 2 and 0 < len(result.summary.split()) <= 60
    assert [result.summary[slice(*each["span"])] for each in result.citations] == result.summary.split("\n")


def test_each_of_several_documents_has_its_sentence(llama, tokenizer):
    result = Summarizer(llama, tokenizer).summarize([opening(index, 2) for index in range(4)], together=True, **SHORT)
    assert [part["sentences"] for part in result.parts] == [[0, 2], [2, 4], [4, 6], [6, 8]]


def test_a_narrow_summary_is_named():
    def warning(text, *sources, locations=None):
        citations = [{"sources": list(own)} for own in sources]
        return narrowness(Document.split(text), Summary(0, {}, {}, citations=citations, locations=locations))

    assert (
        warning(LONG, [15, 160], [20], [])
        == "the summary draws on a small part of the document: sentences 15 to 20 of 170"
    )
    assert warning(LONG, [15], [140]) is None and warning(LONG[:4000], [1], [2]) is None
    places = [{"document": name} for name in "aabc"]
    assert "only 2 of the 3 documents" in warning("One. Two. Three. Four.", [0], [1, 3], locations=places)


def test_the_default_length_follows_what_is_read_and_the_minimum():
    def sentences(text, **options):
        row = Summary(0, {"question": 7}, {})  # a column of this name that is no question
        return Changes.of(Settings(**options), 1024, Document.split(text), row).max_sentences

    assert [sentences(LONG), sentences(LONG, long="truncate"), sentences("Hi.", min_new_tokens=100)] == [4, None, 5]


def test_a_low_limit_of_tokens_makes_fewer_sections(tokenizer):
    summarizer = Summarizer(tiny_model("llama", max_position_embeddings=16384), tokenizer)
    assert len(summarizer.summarize(LONG, "plain", max_new_tokens=96).parts) == 2
