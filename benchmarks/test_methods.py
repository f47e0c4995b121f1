"""Times the methods against transformers and against each other."""

from collections.abc import Iterator
from typing import Any

import pytest

from benchmarks.conftest import SPECULATION_BATCHES, Timer
from benchmarks.reference import Reference
from benchmarks.tuned_reference import TunedReference
from faithsum_fast import Summarizer
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.engine.loop import Limits, Run
from faithsum_fast.engine.requests import Generate, Recipe
from faithsum_fast.models.prepare import end_tokens, prepare
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.prompts import STYLES
from faithsum_fast.text.sentences import split_sentences


@pytest.mark.sides("attribution-cd", "attribution-cd, reference", "attribution-cd, tuned reference")
def test_attribution_cd(
    timed: Timer,
    turn: int,
    side: str,
    pytestconfig: pytest.Config,
    articles: list[str],
    lengths: dict[str, Any],
    summarizer: Summarizer,
    loaded: tuple[Any, Any],
    tuned: tuple[Any, Any],
) -> None:
    """We take all articles in every round. The peers take a share with the same spread of lengths."""
    rounds, by_length = pytestconfig.getoption("rounds"), sorted(articles, key=len)
    if count := pytestconfig.getoption("tuned_articles" if "tuned" in side else "reference_articles"):
        by_length = [by_length[(2 * i + 1) * len(articles) // (2 * count)] for i in range(count)]
    # Dealt back and forth, so that no round always gets the longer article.
    share = [text for i, text in enumerate(by_length) if i % (2 * rounds) in (turn, 2 * rounds - 1 - turn)]
    if side == "attribution-cd":
        results = timed(lambda: list(summarizer.summarize(articles, "attribution-cd", **lengths)), len(articles))
        tokens = [result.token_ids for result in results]
    elif side == "attribution-cd, reference":
        usual = Reference(*loaded, **lengths)
        tokens = timed(lambda: [usual.summarize(text, "attribution-cd").tokens for text in share], len(share))
    else:
        batched = TunedReference(*tuned, **lengths, batch_size=4 if tuned[0].device.type == "cpu" else 32)
        tokens = [result.tokens for result in timed(lambda: batched.summarize_all(share), len(share))]
    assert {len(ids) for ids in tokens} == {lengths["max_new_tokens"]}


@pytest.mark.sides(*(f"{who}, batch {n}" for n in SPECULATION_BATCHES for who in ("speculation", "no speculation")))
def test_speculation(
    timed: Timer, turn: int, side: str, articles: list[str], lengths: dict[str, Any], summarizer: Summarizer
) -> None:
    """`attribution-cd` on one batch, prefill included. Each round takes the next articles."""
    size, speculate = int(side.split()[-1]), side.startswith("speculation")
    batch = [articles[(turn * size + i) % len(articles)] for i in range(size)]
    results = timed(lambda: list(summarizer.summarize(batch, speculate=speculate, **lengths)), size)
    assert {len(result.token_ids) for result in results} == {lengths["max_new_tokens"]}


@pytest.mark.sides("plain", "pooled draft", "cad")
def test_cost_over_plain(
    timed: Timer,
    turn: int,
    side: str,
    articles: list[str],
    lengths: dict[str, Any],
    summarizer: Summarizer,
    loaded: tuple[Any, Any],
) -> None:
    encoder, wording, ends = ChatEncoder(loaded[1], enable_thinking=False), STYLES["brief"], end_tokens(*loaded)

    def pooled_drafts() -> Iterator[list[int]]:
        model = prepare(loaded[0])
        weights = head_weights(model.shape, "all")

        def draft(text: str) -> Recipe[list[int]]:
            prompt = encoder.encode(wording.base(text))
            pooling = Pooling(prompt.token_ranges(split_sentences(text), wording.document_start), weights)
            (result,) = yield [Generate(prompt.ids, **lengths, end_tokens=ends, pooling=pooling)]
            assert result.mass.sum() > 0
            return result.tokens

        return iter(Run(model, map(draft, articles), Limits.of(model)))

    if side == "pooled draft":
        tokens = timed(lambda: list(pooled_drafts()), len(articles))
    else:
        tokens = timed(lambda: [r.token_ids for r in summarizer.summarize(articles, side, **lengths)], len(articles))
    assert {len(ids) for ids in tokens} == {lengths["max_new_tokens"]}
