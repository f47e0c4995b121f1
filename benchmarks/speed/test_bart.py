"""Times beam search against CTranslate2, and PROM against BART. All follow the checkpoint's settings."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from benchmarks.harness.articles import spread_of
from benchmarks.harness.machine import seconds_of
from benchmarks.harness.probe import Settings, described, first_of
from benchmarks.peers.ctranslate import CTranslate2, convert
from benchmarks.speed.conftest import Figures, Timer, in_every_mode, mode_of
from faithsum_fast.models.loading import load, load_tokenizer
from faithsum_fast.models.pretrained import LoadedModel, load_model
from faithsum_fast.prom import PromForConditionalGeneration
from faithsum_fast.reference.methods import SAME_WORK
from faithsum_fast.summarizer import owning

WARMING = ["A first call. It warms the kernels."]


@pytest.fixture(scope="module")
def tokenizer(pytestconfig: pytest.Config) -> Any:
    return load_tokenizer(pytestconfig.getoption("bart"))


@pytest.fixture(scope="module")
def model_of(pytestconfig: pytest.Config) -> Callable[[str], LoadedModel]:
    """By our side's name."""
    name, dtype = pytestconfig.getoption("bart"), pytestconfig.getoption("dtype")

    def loaded(side: str) -> LoadedModel:
        if side != "PROM":
            return load_model(name, "float32" if side == "ours, float32" else dtype, quantize=mode_of(side))
        bart, tokenizer = load(name, dtype, None)
        if bart.config.model_type != "bart":
            pytest.skip("PROM is built on BART")
        # With its gate open PROM does all its work and writes what BART does, so the two take the same steps.
        return LoadedModel.consuming(PromForConditionalGeneration.from_bart(bart, True).to(bart.dtype), tokenizer)

    return cache(loaded)


@pytest.fixture(scope="module")
def converted(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Path:
    if (folder := pytestconfig.getoption("ctranslate2_model")) is None:
        convert(pytestconfig.getoption("bart"), folder := tmp_path_factory.mktemp("ctranslate2") / "model")
    return folder


@pytest.fixture(scope="module")
def ctranslate2(
    request: pytest.FixtureRequest, articles: list[str], tokenizer: Any, model_of: Callable[[str], LoadedModel]
) -> Callable[[str], tuple[CTranslate2, str]]:
    """By dtype, the peer at its fastest settings, and those in words."""
    option, fixture = request.config.getoption, request.getfixturevalue
    flags = {"workers": "ctranslate2_workers", "batch": "ctranslate2_batch_size"}
    choices = {key: list(map(str, option(flag))) for key, flag in flags.items()}

    def loaded(dtype: str, settings: Settings) -> CTranslate2:
        ours = model_of("ours")
        cut_at = ours.info.trained_length or ours.model.config.context
        return CTranslate2(fixture("converted"), dtype, settings, tokenizer, ours.info, cut_at)

    def fastest(dtype: str) -> tuple[CTranslate2, str]:
        name, best = f"CTranslate2, {Path(option('bart')).name}, {dtype}", first_of(choices)
        texts = spread_of(articles, option("probe_articles"))

        def trial(settings: Settings) -> dict[str, float]:
            (peer := loaded(dtype, settings)).summarize(WARMING)
            return {"seconds": seconds_of(lambda: peer.summarize(texts)) / len(texts)}

        if any(len(values) > 1 for values in choices.values()):
            _, best = fixture("probe").fastest("beam search", name, choices, trial)
        return loaded(dtype, best), described(name, best)

    return cache(fastest)


@pytest.mark.sides(
    *in_every_mode("ours"), "CTranslate2, int8", "ours, float32", "CTranslate2, float32", "PROM", alternate=True
)
def test_beam_search(
    timed: Timer,
    turn: int,
    side: str,
    figures: Figures,
    articles: list[str],
    tokenizer: Any,
    model_of: Callable[[str], LoadedModel],
    ctranslate2: Callable[[str], tuple[CTranslate2, str]],
    need: Callable[[str], None],
) -> None:
    engine, _, dtype = side.partition(", ")
    need(engine)
    summarize: Callable[[Sequence[str]], list[str]]
    if engine == "CTranslate2":
        peer, figures["settings"] = ctranslate2(dtype)
        summarize = peer.summarize
    else:
        summarizer, figures["weight_bytes"] = owning(model_of(side)), model_of(side).model.weight_bytes

        def summarize(texts: Sequence[str]) -> list[str]:
            return [str(result) for result in summarizer.summarize(texts, long="truncate", **SAME_WORK)]

    if turn == 0:
        summarize(WARMING)
    summaries = timed(lambda: summarize(articles), len(articles))
    assert len(summaries) == len(articles) and all(summaries)
    figures["tokens"] = figures["summary_tokens"] = statistics.mean(map(len, tokenizer(summaries).input_ids))
