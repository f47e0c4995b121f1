"""One article alone, plain: the time to its first token, and then the speed of decoding, prefill left out."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch

from benchmarks.harness.articles import spread_of
from benchmarks.harness.floor import Sizes, decoding_work
from benchmarks.harness.machine import wait_for_device
from benchmarks.speed.conftest import Figures, Timer
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.engine.requests import Generate, Recipe
from faithsum_fast.models.info import end_tokens
from faithsum_fast.reference.methods import Reference


@pytest.mark.sides("ours", "llama.cpp", "llama.cpp look-up", "ours, no speculation", "transformers")
def test_one_article(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    figures: Figures,
    need: Callable[[str], None],
    articles: list[str],
    loaded: tuple[Any, Any],
    prompt_of: Callable[[str], list[int]],
) -> None:
    """Each round takes another article. On every side, each token that is timed has been through the model."""
    need(side)
    option, fixture = request.config.getoption, request.getfixturevalue
    texts = spread_of(articles, option("rounds"))
    text, count = texts[turn % len(texts)], option("new_tokens")
    prompt = prompt_of(text)
    figures.update(tokens=1, prompt_tokens=len(prompt))
    if side.startswith("llama.cpp"):
        peer, prompts = fixture("llama_cpp"), Reference(*loaded)
        tries = {"batch 1": partial(peer.batch, len(prompt), count, 1)}
        if side != "llama.cpp":
            lookup = partial(peer.lookup, prompts.render(prompts.base(text)), len(prompt), count)
            tries = {f"guesses of up to {draft}": partial(lookup, draft) for draft in option("llama_drafts")}
        tried = timed(
            lambda: [(run(flash), name) for name, run in tries.items() for flash in peer.flash], count, "token"
        )
        # The settings that decode fastest need not prefill fastest, and the peer gets its best of each.
        timing, name = min(tried, key=lambda each: each[0].decoding)
        timing.book(figures, timing.decoding, name)
        figures["first_token_seconds"] = min(each.prefill for each, _ in tried)
        return
    decode = _transformers(*fixture("tuned")) if side == "transformers" else _ours(*loaded, speculate=side == "ours")
    decode(prompt[-8:], 2)
    start, first, last = timed(lambda: decode(prompt, count), count, "token")
    figures.update(first_token_seconds=first - start, seconds=(last - first) / count)
    if side != "transformers":
        fixture("book_floor")(decoding_work(Sizes.of(loaded[0]), [[[prompt]]], count, 1).per(count))


# From a prompt and a count, the clock at the start, at the first token, and when that many more are written.
Decoder = Callable[[list[int], int], list[float]]


def _now() -> float:
    wait_for_device()
    return time.perf_counter()


def _ours(model: Any, tokenizer: Any, speculate: bool) -> Decoder:
    engine, ends = engine_for(model), end_tokens(model, tokenizer)

    def recipe(prompt: list[int], count: int) -> Recipe[list[float]]:
        start = _now()
        yield [Generate(prompt, 1, 1, ends, pin_prompt=True)]
        first = _now()
        (result,) = yield [Generate(prompt, count, count, ends)]  # from the kept prompt's last token
        assert len(result.tokens) == count
        return [start, first, _now()]

    def decode(prompt: list[int], count: int) -> list[float]:
        return engine.run(recipe(prompt, count), engine.quota(speculate=speculate))

    return decode


def _transformers(model: Any, tokenizer: Any) -> Decoder:
    def decode(prompt: list[int], count: int) -> list[float]:
        clock = [_now()]

        def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            clock.append(_now())
            return scores

        reference = Reference(model, tokenizer, max_new_tokens=count + 1, min_new_tokens=count + 1)
        reference.generate(torch.tensor([prompt], device=model.device), logits_processor=[note_time])
        assert len(clock) == count + 2
        return [*clock[:2], clock[-1]]

    return decode
