"""One place through which every kernel is launched, so that a launch can also be compiled with no GPU."""

import os
from typing import Any

import torch

# The interpreter's bf16 arithmetic is wrong without an error, so there kernels multiply in fp32.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launches on the device of the first argument; Triton itself would take the current one."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **constants)
