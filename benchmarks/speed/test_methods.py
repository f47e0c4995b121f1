"""Times our methods against themselves: with and without speculation, at two scales, and over `plain`."""

from collections.abc import Iterator
from typing import Any

import pytest

from benchmarks.harness.articles import numbered_copies, spread_of
from benchmarks.harness.ratios import SPECULATION_BATCHES
from benchmarks.speed.conftest import Timer
from faithsum_fast import Summarizer
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.engine.requests import Generate, Recipe
from faithsum_fast.models.info import end_tokens
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.reference.methods import SAME_PROMPTS
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.prompts import STYLES
from faithsum_fast.text.sentences import split_sentences


@pytest.mark.sides(*(f"{state}, batch {n}" for n in SPECULATION_BATCHES for state in ("on", "off")), alternate=True)
def test_speculation(
    timed: Timer, turn: int, side: str, articles: list[str], lengths: dict[str, Any], summarizer: Summarizer
) -> None:
    """`attribution-cd` on one batch, prefill included. Each round takes the next articles."""
    size, options = int(side.split()[-1]), lengths | {"speculate": side.startswith("on")}
    batch = numbered_copies(articles, (turn + 1) * size)[-size:]
    _time_summaries(timed, summarizer, batch, options)


@pytest.mark.sides("base", "tenfold", alternate=True)
def test_scale(
    timed: Timer,
    turn: int,
    side: str,
    pytestconfig: pytest.Config,
    articles: list[str],
    lengths: dict[str, Any],
    summarizer: Summarizer,
) -> None:
    """`attribution-cd` on some articles, and on ten copies of each, at the same batch size."""
    base = spread_of(articles, pytestconfig.getoption("scale_articles"))
    size = min(len(base), pytestconfig.getoption("scale_batch_size"))
    texts = numbered_copies(base, len(base) * (10 if side == "tenfold" else 1))
    _time_summaries(timed, summarizer, texts, lengths | {"batch_size": size}, settings=f"batch {size}")


def _time_summaries(
    timed: Timer, summarizer: Summarizer, texts: list[str], options: dict[str, Any], **more: Any
) -> None:
    def written() -> set[int]:  # no result is kept, as in a long run that writes to a file
        return {
            len(result.token_ids or ())
            for result in summarizer.summarize(texts, "attribution-cd", **SAME_PROMPTS, **options)
        }

    assert timed(written, len(texts), tokens=options["max_new_tokens"], **more) == {options["max_new_tokens"]}


@pytest.mark.sides("plain", "pooled draft", "citations", "cad")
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
        engine = engine_for(loaded[0])
        weights = head_weights(engine.model.config, "all")

        def draft(text: str, _: int) -> Recipe[list[int]]:
            prompt = encoder.encode(wording.base(text))
            pooling = Pooling(prompt.token_ranges(split_sentences(text), len(wording.base(""))), weights)
            (result,) = yield [Generate(prompt.ids, **lengths, end_tokens=ends, pooling=pooling)]
            assert result.mass.sum() > 0
            return result.tokens

        return in_order(engine, engine.quota(), articles, draft)

    if side == "pooled draft":
        tokens = timed(lambda: list(pooled_drafts()), len(articles))
    else:
        method, options = (
            "cad" if side == "cad" else "plain",
            lengths | {"style": "brief", "citations": side == "citations"},
        )
        tokens = timed(lambda: [r.token_ids for r in summarizer.summarize(articles, method, **options)], len(articles))
    assert {len(ids) for ids in tokens} == {lengths["max_new_tokens"]}
