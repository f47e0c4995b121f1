"""Times beam search on BART against CTranslate2, and PROM against BART. All follow the checkpoint's settings."""

import copy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.speed.conftest import Timer
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import load
from faithsum_fast.prom import PromForConditionalGeneration
from faithsum_fast.reference.methods import SAME_WORK


@pytest.fixture(scope="session")
def bart(pytestconfig: pytest.Config) -> tuple[Any, Any]:
    return load(pytestconfig.getoption("bart"), "float32", None)


@pytest.fixture(scope="session")
def converted(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Path:
    from ctranslate2 import converters

    folder = tmp_path_factory.mktemp("ctranslate2") / "model"
    converters.TransformersConverter(pytestconfig.getoption("bart")).convert(str(folder))
    return folder


@pytest.mark.sides("BART, float32", "CTranslate2, float32", "CTranslate2, int8", "BART, bfloat16", "PROM, bfloat16")
def test_beam_search(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    articles: list[str],
    bart: tuple[Any, Any],
    notes: list[str],
    need: Callable[[str], None],
) -> None:
    (model, tokenizer), (engine, dtype) = bart, side.split(", ")
    need(engine)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))  # CTranslate2 changes OpenMP's count for everyone
    if engine == "CTranslate2":
        summarize = _ctranslate2(request.getfixturevalue("converted"), dtype, model, tokenizer, request.config)
    else:
        # With its gate open PROM does all its work and writes what BART does, so the two take the same steps.
        model = PromForConditionalGeneration.from_bart(model, True) if engine == "PROM" else copy.deepcopy(model)
        summarizer = Summarizer(model.to(getattr(torch, dtype)), tokenizer)

        def summarize(texts: list[str]) -> list[str]:
            return [str(result) for result in summarizer.summarize(texts, long="truncate", **SAME_WORK)]

    summarize([articles[0][:200]])
    summaries = timed(lambda: summarize(articles), len(articles))
    assert len(summaries) == len(articles) and all(summaries)
    if turn == 0:
        tokens = statistics.mean(map(len, tokenizer(summaries).input_ids))
        notes.append(f"{side}: {tokens:.1f} tokens a summary, on {threads} threads")


def _ctranslate2(folder: Path, dtype: str, model: Any, tokenizer: Any, options: pytest.Config) -> Any:
    from ctranslate2 import Translator

    config, workers = model.generation_config, options.getoption("ctranslate2_workers")
    threads = {"inter_threads": workers, "intra_threads": max(1, torch.get_num_threads() // workers)}
    translator = Translator(str(folder), model.device.type, compute_type=dtype, **threads)

    def summarize(texts: list[str]) -> list[str]:
        encoded = tokenizer(texts, truncation=True, max_length=model.config.max_position_embeddings).input_ids
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in encoded],
            target_prefix=[[tokenizer.bos_token]] * len(texts),  # the forced first token
            max_batch_size=options.getoption("ctranslate2_batch_size"),  # it sorts them by length first
            beam_size=config.num_beams,
            length_penalty=config.length_penalty,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            min_decoding_length=config.min_length - 1,  # transformers counts the decoder's start token
            max_decoding_length=config.max_length - 2,
        )
        tokens = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return summarize
