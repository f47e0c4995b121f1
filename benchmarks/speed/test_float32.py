"""In float32, rounding excuses nothing but a tie: the tokens must be the reference's, with speculation and without."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pytest

from benchmarks.harness.articles import spread_of
from benchmarks.harness.floor import common_length
from benchmarks.speed.conftest import Figures
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import load
from faithsum_fast.reference.agreement import SCORE_TOLERANCE, score_error, verdict
from faithsum_fast.reference.methods import SAME_PROMPTS, Decoded, Reference


@pytest.fixture(scope="module")
def exact(pytestconfig: pytest.Config) -> tuple[Any, Any]:
    return load(pytestconfig.getoption("model"), "float32", None)


@pytest.fixture(scope="module")
def expected(exact: tuple[Any, Any], lengths: dict[str, Any]) -> Callable[[str, str], Decoded]:
    reference = Reference(*exact, **lengths)
    draft = cache(reference.draft)

    @cache
    def decode(text: str, method: str) -> Decoded:
        if method == "plain":  # the draft is the plain summary
            return Decoded(draft(text).tokens, draft(text).margins)
        return reference.summarize(text, method, draft=draft(text))

    return decode


@pytest.mark.parametrize(
    "side", ["plain", "attribution-cd", "attribution-cd, no speculation"], ids=["plain", "guessing", "stepwise"]
)
def test_float32(
    side: str,
    pytestconfig: pytest.Config,
    figures: Figures,
    articles: list[str],
    lengths: dict[str, Any],
    exact: tuple[Any, Any],
    expected: Callable[[str, str], Decoded],
) -> None:
    texts, (method, _, stepwise) = spread_of(articles, pytestconfig.getoption("check_articles")), side.partition(",")
    # Two at a time: a batch, yet small enough for the engine to guess.
    results = Summarizer(*exact).summarize(
        texts, method, batch_size=2, speculate=not stepwise, **SAME_PROMPTS, **lengths
    )
    pairs = [(result, expected(text, method)) for result, text in zip(results, texts, strict=True)]
    verdicts = [verdict(result.token_ids, decoded) for result, decoded in pairs]
    errors = [score_error(result, decoded, "attention") for result, decoded in pairs]
    assert "different" not in verdicts
    assert all(error <= SCORE_TOLERANCE["attention"] for error in errors), errors
    same = sum(common_length([result.token_ids or (), decoded.tokens]) for result, decoded in pairs)
    figures["equal_summaries"] = verdicts.count("equal"), len(texts)
    figures["equal_tokens"] = same, len(texts) * lengths["max_new_tokens"]
    if method != "plain":
        figures["error"] = max(errors)
