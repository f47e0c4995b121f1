"""What the stages share: documents, and `attribution-cd` on random weights.

Such weights repeat themselves, so speculation is off.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer, Summary
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.models.pretrained import LoadedModel
from faithsum_fast.profiling.random_models import TINY, random_model
from faithsum_fast.profiling.stand_ins import LLAMA_8B, small_tokenizer
from faithsum_fast.reference.methods import SAME_WORK
from faithsum_fast.summarizer import owning


def windows(tokenizer: Any, count: int, length: int) -> list[str]:
    """Runs of the samples' tokens. Each starts with its own number, so they share nothing but the instruction."""
    ids = tokenizer(" ".join(read_articles(SAMPLES)), add_special_tokens=False).input_ids
    looped = ids * (2 + length // len(ids))
    starts = (89 * index % len(ids) for index in range(count))
    return [f"{index} {tokenizer.decode(looped[start : start + length])}" for index, start in enumerate(starts)]


def sizes(tiny: bool) -> tuple[int, int]:
    """The tokens of a document, and those that a pass writes."""
    return (100, 3) if tiny else (900, 64)


def llama(device: torch.device, tiny: bool, **changes: Any) -> tuple[Any, Any]:
    """transformers' model of Llama-3.1-8B's shape in bf16, the same each time, and a tokenizer."""
    model = random_model("llama", TINY if tiny else LLAMA_8B | changes, torch.bfloat16, str(device))
    return model, small_tokenizer(model.config.vocab_size)


def own_llama(device: torch.device, tiny: bool, quantize: str | None = None) -> LoadedModel:
    """The same as loading it by name leaves it: with joined products, and no other copy."""
    return LoadedModel.consuming(*llama(device, tiny), quantize)


def without_replay(loaded: LoadedModel) -> Summarizer:
    with patch.object(EngineConfig, "of", return_value=replace(EngineConfig.of(loaded.model), recorded_rows=0)):
        return owning(loaded)


def lengths(count: int) -> dict[str, Any]:
    return {"max_new_tokens": count, "min_new_tokens": count}


def summarize(summarizer: Summarizer, texts: Sequence[str], new_tokens: int, **options: Any) -> list[Summary]:
    options = SAME_WORK | {"style": "brief", "speculate": False} | lengths(new_tokens) | options
    results = list(summarizer.summarize(texts, "attribution-cd", **options))
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return results
