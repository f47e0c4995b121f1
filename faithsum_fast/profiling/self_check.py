"""Runs every kernel, and whole models with their steps replayed, against plain PyTorch on one device."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, Generation, Request, Rule, Search, single
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.models.prepare import convert
from faithsum_fast.ops import cases
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.ops.backend import TRITON, TWIN, backend_for, quantize_obstacle, use_backend
from faithsum_fast.ops.copy import cuda_obstacle
from faithsum_fast.profiling.random_models import TINY, TINY_BART, random_model

# The heads of most large models, and other sizes that no tile divides. It needs little of a small card's memory.
SHAPE = {
    "vocab_size": 50257,
    "hidden_size": 960,
    "intermediate_size": 2600,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
DOCUMENTS = 2
PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"


class Outcome(NamedTuple):
    name: str
    status: str
    error: float | None = None  # relative to the largest value
    tolerance: float | None = None
    note: str = ""

    @classmethod
    def of(cls, name: str, error: float, tolerance: float, note: str = "") -> "Outcome":
        return cls(name, PASSED if error <= tolerance else FAILED, error, tolerance, note)


def self_check(
    device: torch.device, dtype: torch.dtype, shape: cases.Shape = SHAPE, keys: int = 300
) -> Iterator[Outcome]:
    """Each check runs when its outcome is asked for. One that raises has failed, and the others go on."""
    if backend_for(device) == TWIN:
        raise FaithsumError(f"FAITHSUM_KERNELS={TWIN} leaves no kernel to check")
    return chain(_kernels(device, dtype, shape, keys), _replays(device))


def print_table(outcomes: Iterable[Outcome], write: Callable[[str], Any]) -> bool:
    """Writes each row as it comes, and says whether nothing failed."""
    counts = Counter[str]()
    write(f"{'Check':<47}{'Result':<9}{'Error':<9}Allowed")
    for name, status, *figures, note in outcomes:
        counts[status] += 1
        columns = "".join(f"{figure:<9.1e}" for figure in figures if figure is not None)
        write(f"{name:<47}{status:<9}{columns}{note}".rstrip())
    write(f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[SKIPPED]} skipped")
    return not counts[FAILED]


def _raised(name: str, error: Exception) -> Outcome:
    return Outcome(name, FAILED, note=f"{type(error).__name__}: {' '.join(str(error).split())}")


def _kernels(device: torch.device, dtype: torch.dtype, shape: cases.Shape, keys: int) -> Iterator[Outcome]:
    torch.manual_seed(0)
    yield from _compare("attention", cases.attention_cases(shape, dtype, device, DOCUMENTS, keys))
    yield from _compare("contrast", cases.vocabulary_cases(shape, device, DOCUMENTS))
    yield from _compare("layer steps", cases.layer_cases(shape, dtype, device, 2 * DOCUMENTS))
    yield from _compare("products", cases.product_cases(shape["hidden_size"], shape["hidden_size"], dtype, device))
    if obstacle := quantize_obstacle(device):
        yield Outcome("quantised products", SKIPPED, note=obstacle)
    if device.type == "cuda" and (obstacle := cuda_obstacle(device)):
        yield Outcome("copy mixture", SKIPPED, note=obstacle)
    else:
        yield from _compare("copy mixture", cases.copy_cases(device, keys, shape["vocab_size"]))


def _compare(group: str, each_case: Iterator[cases.Case]) -> Iterator[Outcome]:
    try:
        for case in each_case:
            try:
                yield Outcome.of(case.name, case.error(), case.tolerance)
            except Exception as error:
                yield _raised(case.name, error)
    except Exception as error:
        yield _raised(f"inputs for {group}", error)


def _replays(device: torch.device) -> Iterator[Outcome]:
    """In fp32, where the tokens must be equal."""
    models = [("replay of a decoder, float32", "llama", TINY, _generations)]
    if backend_for(device) == TRITON:  # the CPU's kernels do not replay BART
        models.append(("replay of BART's beams, float32", "bart", TINY_BART, _searches))
    for name, family, shape, requests in models:
        run = partial(_run, family, shape, device, requests)
        try:
            found, replayed = run()
            with use_backend(TWIN):
                expected, _ = run()
        except Exception as error:
            yield _raised(name, error)
            continue
        if not replayed:
            yield Outcome(name, FAILED, note="no step was replayed")
        elif [each.tokens for each in found] != [each.tokens for each in expected]:
            yield Outcome.of(name, math.inf, cases.FLOAT_TOLERANCE, "the tokens differ")
        else:
            mass_error = cases.relative_error([each.mass for each in found], [each.mass for each in expected])
            yield Outcome.of(name, mass_error, cases.FLOAT_TOLERANCE, f"equal tokens; {replayed} steps replayed")


def _run(
    family: str, shape: cases.Shape, device: torch.device, requests: Callable[[ModelConfig], Sequence[Request]]
) -> tuple[list[Generation], int]:
    """The results, and how many steps repeated a recording, and so gave the model no new batch."""
    model = convert(random_model(family, shape, device=str(device)), consume=True)
    engine, steps = Engine(model), list[Any]()
    engine.before_step = steps.append
    with patch.object(model, "forward", wraps=model.forward) as forward:
        quota = engine.quota(speculate=False)
        results = list(in_order(engine, quota, requests(model.config), lambda request, _: single(request)))
    return results, len(steps) - len({id(call.args[0]) for call in forward.call_args_list})


def _text(config: ModelConfig, length: int) -> tuple[list[int], Pooling]:
    tokens = random.Random(length).choices(range(3, config.vocabulary), k=length)
    return tokens, Pooling([(at, at + 5) for at in range(0, length, 5)], head_weights(config, "all"))


def _generations(config: ModelConfig) -> Sequence[Request]:
    """Contrasted pairs. The first ends early, so the second's rows move between replays."""
    rule, texts = Rule(alpha=1.0, penalty=1.5), (_text(config, 10), _text(config, 40))
    return [
        Generate(prompt, count, negative=prompt[:-2], rule=rule, pooling=pooling)
        for (prompt, pooling), count in zip(texts, (6, 10), strict=True)
    ]


def _searches(config: ModelConfig) -> Sequence[Request]:
    source, pooling = _text(config, 20)
    return [Search(Generate([2], 7, pooling=pooling, source=source, beams=2))]
