"""An unexpected exception costs the row that it came from, and no other."""

import logging
from collections import UserDict

import pytest

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.engine.requests import Call, Finished, advance
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.sharing import together
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.options import Options
from faithsum_fast.summarizer import prepare_method, summarize_variants

GOOD = ["The river rose. The town was flooded.", "Prices fell in May. Shops were full."]
BAD = "Poison is here. It spoils one row."
SHORT = {"max_new_tokens": 3}


@pytest.fixture
def summarizer(llama, tokenizer):
    return Summarizer(llama, tokenizer)


@pytest.fixture
def poisoned(monkeypatch):
    """`cad` fails on a text with that word, after the engine has worked on it."""
    end = PromptedRecipes._end

    def failing(self, document, *rest):
        if "Poison" in document.text and self.settings.method == "cad":
            raise KeyError("no antidote")
        return end(self, document, *rest)

    monkeypatch.setattr(PromptedRecipes, "_end", failing)


def between_good_rows(summarizer, row):
    first, failed, last = summarizer.summarize([GOOD[0], row, GOOD[1]], "cad", **SHORT)
    assert [first.token_ids, last.token_ids] == [summarizer.summarize(text, "cad", **SHORT).token_ids for text in GOOD]
    assert failed.id == 1 and failed.summary is None
    with pytest.raises(FaithsumError) as raised:
        summarizer.summarize(row, "cad", **SHORT)
    assert str(raised.value) == failed.error
    return failed


def test_in_a_recipe(summarizer, poisoned, caplog):
    with caplog.at_level(logging.DEBUG, "faithsum_fast"):
        failed = between_good_rows(summarizer, BAD)
    assert (failed.error, failed.input) == ("unexpected KeyError: 'no antidote'", {"document": BAD})
    assert {(each.levelno, each.exc_info[0]) for each in caplog.records if each.exc_info} == {(logging.DEBUG, KeyError)}


def test_in_an_id_that_cannot_be_compared(summarizer):
    row = {"id": pytest.importorskip("pandas").NA, "document": GOOD[0]}
    assert between_good_rows(summarizer, row).error.startswith("unexpected TypeError: boolean value of NA")


def test_in_reading_a_row(summarizer):
    class Closed(UserDict):
        def __getitem__(self, name):
            raise OSError("the table is closed")

    assert between_good_rows(summarizer, Closed(document=BAD)).error == "unexpected OSError: the table is closed"


def test_in_a_part_of_a_long_document(summarizer, poisoned):
    text = " ".join([BAD, *(f"The river rose {number} feet that day." for number in range(200))])
    error = between_good_rows(summarizer, text).error
    assert error.startswith("in part 1 of ") and error.endswith(": unexpected KeyError: 'no antidote'")


def test_in_one_variant(summarizer, poisoned):
    variants = [Options.parse(SUMMARIZE, {"method": method, **SHORT}) for method in ("cad", "plain")]
    (failed, plain), others = summarize_variants(summarizer, [BAD, GOOD[0]], variants)
    assert failed.error == "unexpected KeyError: 'no antidote'" and [each.error for each in others] == [None, None]
    assert plain.token_ids == summarizer.summarize(BAD, "plain", **SHORT).token_ids


def test_raised_in_a_recipe_by_the_engine(summarizer):
    recipe = prepare_method(summarizer, Options.parse(SUMMARIZE, SHORT)).recipe({"id": "a", "document": BAD}, 0)
    advance(recipe, None)
    result = advance(recipe, RuntimeError("the checker broke")).value
    assert (result.id, result.error) == ("a", "unexpected RuntimeError: the checker broke")


def test_raised_by_the_engine_for_one_variants_request():
    def inverse(number):
        try:
            return (yield [Call(lambda items: [1 / item for item in items], [number])])
        except ZeroDivisionError:
            return "failed"

    recipe, answer = together([inverse(2), inverse(0), inverse(4)]), None
    while not isinstance(calls := advance(recipe, answer), Finished):
        try:
            answer = [call.function(call.items) for call in calls]
        except ZeroDivisionError as error:
            answer = error
    assert calls.value == [[[0.5]], "failed", [[0.25]]]
