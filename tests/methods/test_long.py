"""Documents past the model's context, and prose that is wrapped at a width."""

import random
import textwrap
from itertools import pairwise

import pytest

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.checking.support import Checker, Verdict
from faithsum_fast.methods import parts
from faithsum_fast.methods.answers import AnswerRecipes
from faithsum_fast.methods.bart import BartRecipes
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.rows import MOST_CHARACTERS, FileText
from faithsum_fast.methods.table import METHODS
from faithsum_fast.text.sentences import Document, split_sentences
from tests.support import ARTICLES, opening, tiny_bart, tiny_model

LONG = " ".join(f"Boat {number} left the {('north', 'south', 'east')[number % 3]} pier." for number in range(150))
LENGTHS = {"max_new_tokens": 8, "min_new_tokens": 8}
SHORT = LENGTHS | {"style": "brief"}  # which reads a document whole if it fits, and else by notes on its parts


@pytest.fixture(scope="module")
def summarizer(tokenizer):
    return Summarizer(tiny_model("llama", max_position_embeddings=512), tokenizer)


@pytest.fixture
def read(monkeypatch):
    """Each document that a method was given, with its result."""
    seen = []
    for kind in (PromptedRecipes, BartRecipes):

        def summarize(self, document, result, keep=False, usual=kind.summarize):
            seen.append((document, result))
            return usual(self, document, result, keep)

        monkeypatch.setattr(kind, "summarize", summarize)
    return seen


def assert_whole(result, text):
    assert result.error is None and [tuple(span) for span in result.spans] == split_sentences(text)
    bounds = [part["sentences"] for part in result.parts]
    assert (bounds[0][0], bounds[-1][1]) == (0, len(result.spans))
    assert all(0 <= before[1] - after[0] <= 1 for before, after in pairwise(bounds))
    assert [tuple(citation["span"]) for citation in result.citations] == split_sentences(result.summary)
    assert all(c["sources"] and max(c["sources"]) < len(result.spans) for c in result.citations)
    assert f"read in {len(bounds)} parts" in result.warnings[0]


@pytest.mark.parametrize("method", [method for method in METHODS if method != "verified"])
def test_every_sentence_is_read_by_every_method(summarizer, read, method):
    result = summarizer.summarize(LONG, method, dola_layers=[1], **SHORT)
    assert_whole(result, LONG)
    assert " ".join(document.text for document, _ in read[: len(result.parts)]) == LONG
    assert [part["summary"] for part in result.parts] == [own.summary for _, own in read[: len(result.parts)]]
    assert result.token_ids == read[-1][1].token_ids


def test_citations_lead_back_through_the_rounds(summarizer, read, monkeypatch):
    monkeypatch.setattr(parts, "PART_TOKENS", 200)
    result = summarizer.summarize(LONG, "attribution-cd", key_sentences=3, **SHORT)
    assert "their notes in" in result.warnings[0] and len(result.scores) == 150

    def origin(position, index):
        """By the text alone: a source sentence is itself, and a written one is what it cited."""
        sentence = read[position][0].sentence(index)
        if sentence in LONG:
            return Document.split(LONG).sentences.index(sentence)
        return next(
            origin(earlier, citation["sources"][0])
            for earlier, (_, own) in enumerate(read[:position])
            for citation in own.citations
            if own.summary[slice(*citation["span"])] == sentence
        )

    for found, final in zip(result.citations, read[-1][1].citations, strict=True):
        assert found["sources"][0] == origin(len(read) - 1, final["sources"][0])
    assert result.key_sentences[0] == origin(len(read) - 1, read[-1][1].key_sentences[0])


@pytest.mark.parametrize("seed", range(8))
def test_any_text_fits_in_the_end(summarizer, seed):
    rng = random.Random(seed)
    pieces = ["It fell. ", "word " * 300, "地震" * 200, "\n" * 400, opening(0, 2), " ", "x" * 900, "<|im_end|>. "]
    text = "".join(rng.choices(pieces, k=5)) + LONG[:1500]
    method = rng.choice(["attribution-cd", "attribution-prefix", "attribution-cd-mask", "cad"])
    assert_whole(summarizer.summarize(text, method, key_sentences=rng.randint(1, 4), **SHORT), text)


def test_fit_is_judged_on_the_longest_prompt(summarizer):
    lengths = range(400, 1100, 35)
    kept = {
        m: [not r.parts for r in summarizer.summarize([LONG[:n] for n in lengths], m, **SHORT)]
        for m in list(METHODS)[::7]
    }
    assert kept["plain"].count(True) > kept["attribution-cd"].count(True) > 0
    for result in summarizer.summarize([LONG[:n] for n in lengths], "attribution-cd", **SHORT):
        assert result.error is None


def test_checking_reads_the_original(summarizer, monkeypatch):
    claims = []

    class Fake(Checker):
        def __init__(self):
            self.sizes = {}

        def verdicts(self, asked):
            claims.extend(asked)
            return [Verdict(0.95, [], [0], False) for _ in asked]

    monkeypatch.setattr(Checker, "load", lambda *_: Fake())
    result = summarizer.summarize(LONG, "plain", check=True, **SHORT)
    assert [(claim.document.text, claim.cited) for claim in claims] == [(LONG, c["sources"]) for c in result.citations]
    assert_whole(result := summarizer.summarize(LONG, "verified", **SHORT), LONG)
    assert claims[-1].document.text == LONG and all(citation["support"] == 0.95 for citation in result.citations)


def test_bart_and_cite(summarizer, bart_tokenizer):
    bart = Summarizer(tiny_bart(), bart_tokenizer)
    assert_whole(bart.summarize(LONG, num_beams=2, **LENGTHS), LONG)
    for each in (summarizer, bart):
        assert_whole(each.cite(LONG, "Boat 7 left. It was south."), LONG)


def test_truncate_says_what_it_dropped(summarizer, read):
    result = summarizer.summarize(LONG, "attribution-cd", long="truncate", **SHORT)
    ((document, _),) = read
    kept = len(document.spans)
    assert LONG.startswith(document.text) and f"cut after {kept} of its 150 sentences" in result.warnings[0]
    assert all(result.scores[:kept]) and result.scores[kept:] == [0] * (150 - kept)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LONG, {"long": "error"}, "exceed the model's context of 512"),
        (LONG * 20, {"long": "error"}, "characters exceed a context"),
        (LONG, {"max_new_tokens": 500, "style": "brief"}, "too little room"),
        (LONG, {"max_new_tokens": 300, "min_new_tokens": 300, "style": "cnndm"}, "too little room"),
        ("a" * (MOST_CHARACTERS + 1), {}, "over 10,000,000 characters"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused(summarizer, text, options, message):
    with pytest.raises(FaithsumError, match=message):
        summarizer.summarize(text, "plain", **options)


@pytest.mark.parametrize("width", [40, 60, 72, 100])
@pytest.mark.parametrize("article", [0, 2, 4])
def test_wrapped_prose_has_the_clean_texts_sentences(article, width):
    clean = "\n\n".join(" ".join(line.split()) for line in ARTICLES[article].splitlines() if line.strip())
    fill = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False).fill
    wrapped = Document.split("\n\n".join(map(fill, clean.split("\n\n"))).replace("\n", "\r\n"))
    assert wrapped.tidied(by_line=False).sentences == Document.split(clean).sentences


def test_headings_lists_and_the_papers_rule_keep_their_lines(summarizer):
    lines = ["# A storm that closed the harbour", "The storm closed the harbour on a cold", "and wet Friday."]
    lines += ["Things that were lost to the sea", "- two ferries and a small fishing boat", "- a crane"]
    text = "\n".join(lines)
    assert Document.split(text).sentences == [lines[0], "\n".join(lines[1:3]), *lines[3:]]
    assert len(summarizer.summarize(text, preset="paper", **LENGTHS).spans) == len(lines)
    prompt = summarizer.summarize(FileText(text), "plain", show_prompts=True, **SHORT).prompts["positive"]
    assert "on a cold and wet Friday.\nThings" in prompt


@pytest.mark.parametrize("answered", [False, True])
def test_a_question_gets_only_source_sentences_for_notes(summarizer, read, monkeypatch, answered):
    def decide(self, document, result):
        return answered, (), False
        yield

    monkeypatch.setattr(AnswerRecipes, "_decide", decide)
    result = summarizer.summarize(LONG, question="Who?", **LENGTHS)
    assert len(result.parts) > 1 and (result.summary == "The document does not say.") != answered
    assert bool(read) == answered and all(each in LONG for document, _ in read for each in document.sentences)
