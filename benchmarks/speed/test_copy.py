"""Times PROM's copy operator at 4 beams, 1,024 source tokens and BART's vocabulary."""

import pytest
import torch

from benchmarks.harness.kernel_cases import copy_cases
from benchmarks.speed.conftest import Timer
from faithsum_fast.models.loading import choose_device


@pytest.mark.sides("copy", "copy, scatter_add", "copy, one-hot")
def test_copy_mixture(timed: Timer, turn: int, side: str) -> None:
    one_hot, scatter_add = copy_cases(choose_device(None))
    sides = {
        "copy": (one_hot.kernel, 2000),
        "copy, scatter_add": (scatter_add.twin, 2000),
        "copy, one-hot": (one_hot.twin, 3),
    }
    work, calls = sides[side]
    torch.testing.assert_close(work(), one_hot.kernel(), rtol=1e-5, atol=1e-4)

    @torch.inference_mode()
    def repeat() -> None:
        for _ in range(calls):
            work()

    timed(repeat, calls, "call")
