"""One article alone, plain: the time to its first token, and then the speed of decoding, prefill left out."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch

from benchmarks.harness.articles import spread_of
from benchmarks.harness.floor import Sizes, decoding_work
from benchmarks.harness.machine import wait_for_device
from benchmarks.peers.base import ALONE, Peer, Prompt
from benchmarks.peers.catalogue import PEER_SIDES
from benchmarks.speed.conftest import Figures, Timer, in_every_mode
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, Recipe
from faithsum_fast.models.pretrained import LoadedModel
from faithsum_fast.reference.methods import Reference


@pytest.mark.sides(*in_every_mode("ours"), *PEER_SIDES.values(), "ours, no speculation", "transformers", alternate=True)
def test_one_article(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    figures: Figures,
    need: Callable[[str], None],
    articles: list[str],
    fastest_peer: Callable[[str], Peer],
    prompt_of: Callable[[str], Prompt],
) -> None:
    """Each round takes another article. On every side, each token that is timed has been through the model."""
    need(side)
    option, fixture = request.config.getoption, request.getfixturevalue
    texts = spread_of(articles, option("rounds"))
    text, count = texts[turn % len(texts)], option("new_tokens")
    prompt = prompt_of(text)
    figures.update(tokens=1, prompt_tokens=len(prompt.tokens))
    if side in PEER_SIDES.values():
        peer = fastest_peer(ALONE)
        (timing := timed(lambda: peer.alone(prompt, count), count, "token")).book(figures)
        first_token, token = timing.first_token_seconds, timing.token_seconds(count)
    else:
        if side == "transformers":
            decode = _transformers(*fixture("tuned"))
        else:
            decode = _ours(ours := fixture("ours")(side), speculate=side != "ours, no speculation")
            figures["weight_bytes"] = ours.model.weight_bytes
        decode(prompt.tokens[-8:], 2)
        start, first, last = timed(lambda: decode(prompt.tokens, count), count, "token")
        first_token, token = first - start, (last - first) / count
    figures.update(first_token_seconds=first_token, seconds=token, count=count)
    figures["article_seconds"] = first_token + (count - 1) * token
    if side in ("ours", "ours, no speculation"):
        fixture("book_floor")(decoding_work(Sizes.of(fixture("loaded")[0]), [[[prompt.tokens]]], count, 1).per(count))


# From a prompt and a count, the clock at the start, at the first token, and when that many more are written.
Decoder = Callable[[Sequence[int], int], list[float]]


def _now() -> float:
    wait_for_device()
    return time.perf_counter()


def _ours(ours: LoadedModel, speculate: bool) -> Decoder:
    engine, ends = Engine(ours.model), ours.info.end_tokens

    def recipe(prompt: Sequence[int], count: int) -> Recipe[list[float]]:
        start = _now()
        yield [Generate(prompt, 1, 1, ends, pin_prompt=True)]
        first = _now()
        (result,) = yield [Generate(prompt, count, count, ends)]  # from the kept prompt's last token
        assert len(result.tokens) == count
        return [start, first, _now()]

    def decode(prompt: Sequence[int], count: int) -> list[float]:
        return engine.run(recipe(prompt, count), engine.quota(speculate=speculate))

    return decode


def _transformers(model: Any, tokenizer: Any) -> Decoder:
    def decode(prompt: Sequence[int], count: int) -> list[float]:
        clock = [_now()]

        def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            clock.append(_now())
            return scores

        reference = Reference(model, tokenizer, max_new_tokens=count + 1, min_new_tokens=count + 1)
        reference.generate(torch.tensor([prompt], device=model.device), logits_processor=[note_time])
        assert len(clock) == count + 2
        return [*clock[:2], clock[-1]]

    return decode
