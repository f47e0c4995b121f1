"""Times every kernel at the model's shape against its PyTorch twin, and checks that they agree."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.floor import Work
from benchmarks.harness.kernel_cases import kernel_cases
from benchmarks.harness.machine import seconds_of
from benchmarks.harness.ratios import TWIN
from benchmarks.speed.conftest import Figures, Timer
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.ops.cases import Case
from faithsum_fast.ops.linear import Linear
from faithsum_fast.profiling.random_models import TINY


def kernels_at(
    shape: dict[str, Any], dtype: torch.dtype, device: torch.device, documents: int, keys: int
) -> Iterator[Case]:
    torch.manual_seed(0)
    yield from kernel_cases(shape, dtype, device, documents, keys)
    for name, rows, outputs in (
        ("one row", 1, shape["vocab_size"]),
        ("decoding", 2 * documents, shape["vocab_size"]),
        ("prefill", keys, 2 * shape["intermediate_size"]),
    ):
        x, weight = (torch.randn(count, shape["hidden_size"], dtype=dtype, device=device) for count in (rows, outputs))
        sides = partial(Linear((weight, None)), x), partial(F.linear, x, weight=weight)
        yield Case(f"product, {name}", *sides, weight.nbytes, 2 * rows * weight.numel())


NAMES = [case.name for case in kernels_at(TINY, torch.float32, torch.device("cpu"), 2, 64)]


@pytest.fixture(scope="module")
def setting(pytestconfig: pytest.Config, loaded: tuple[Any, Any]) -> tuple[Any, ...]:
    """The arguments of `kernels_at`."""
    model = engine_for(loaded[0]).model
    shape = {
        "num_attention_heads": model.config.heads,
        "num_key_value_heads": model.config.kv_heads,
        "head_dim": model.config.head_dim,
        "hidden_size": model.config.hidden,
        "intermediate_size": model.config.intermediate,
        "vocab_size": model.config.vocabulary,
    }
    return shape, model.dtype, model.device, *map(pytestconfig.getoption, ("kernel_documents", "kernel_keys"))


@pytest.fixture(scope="module")
def kernels(setting: tuple[Any, ...]) -> dict[str, Case]:
    return {case.name: case for case in kernels_at(*setting)}


@pytest.fixture(scope="module")
def errors(kernels: dict[str, Case]) -> dict[str, float]:
    return {name: case.error() for name, case in kernels.items()}


@pytest.mark.sides(*(name + suffix for name in NAMES for suffix in ("", TWIN)), "flash-attn")
def test_kernel(
    timed: Timer,
    turn: int,
    side: str,
    pytestconfig: pytest.Config,
    figures: Figures,
    need: Callable[[str], None],
    book_floor: Callable[[Work], None],
    setting: tuple[Any, ...],
    kernels: dict[str, Case],
    errors: dict[str, float],
) -> None:
    need(side)
    case = kernels["decode attention, single" if side == "flash-attn" else side.removesuffix(TWIN)]
    call = _flash_decoding(*setting) if side == "flash-attn" else case.twin if side.endswith(TWIN) else case.kernel
    work = Work(case.flops, case.bytes_read)
    if side in errors:
        figures["error"] = errors[side]
        assert errors[side] <= max(case.tolerance, 4 * torch.finfo(setting[1]).eps)
    call()
    calls = max(1, math.ceil(pytestconfig.getoption("kernel_seconds") / seconds_of(call)))

    @torch.inference_mode()
    def repeat() -> None:
        for _ in range(calls):
            call()

    timed(repeat, calls, "call", flops=work.flops, bytes=work.hidden_bytes)
    book_floor(work)


def _flash_decoding(
    shape: dict[str, Any], dtype: torch.dtype, device: torch.device, documents: int, keys: int
) -> Callable[[], Any]:
    """The work of `decode attention, single`, in flash-attn's own layout."""
    from flash_attn import flash_attn_with_kvcache

    def random(tokens: int, heads: str) -> Tensor:
        return torch.randn(documents, tokens, shape[heads], shape["head_dim"], dtype=dtype, device=device)

    caches = [random(keys, "num_key_value_heads") for _ in range(2)]
    return partial(flash_attn_with_kvcache, random(1, "num_attention_heads"), *caches)
