"""One place through which every kernel is launched, so that a launch can also be compiled with no GPU."""

import os
from typing import Any

# The interpreter's bf16 arithmetic is wrong without an error, so there kernels multiply in fp32.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    kernel[grid](*args, **constants)
