"""One place through which every kernel is launched, so that a launch can also be compiled with no GPU."""

import os
from typing import Any

import torch
from triton import OutOfResources

from faithsum_fast.errors import FaithsumError

# The interpreter's bf16 arithmetic is wrong without an error, so there kernels multiply in fp32.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ROCM_STAGES = 2  # of loads in flight; a third overflows its 64 KB of shared memory


def options_for(options: dict[str, Any], on_rocm: bool) -> dict[str, Any]:
    """Kernels give their options for NVIDIA. ROCm's Triton raises on `maxnreg`, and its cards hold fewer stages."""
    if not on_rocm:
        return options
    return {name: value for name, value in options.items() if name != "maxnreg"} | {"num_stages": ROCM_STAGES}


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launches on the device of the first argument; Triton itself would take the current one."""
    with torch.cuda.device_of(args[0]):
        try:
            kernel[grid](*args, **options_for(constants, torch.version.hip is not None))
        except OutOfResources as error:
            raise FaithsumError(
                f"this GPU has too little {error.name} for the kernel {kernel.__name__} at this model's shape: it has "
                f"{error.limit:,} and needs {error.required:,}. Use a 16-bit dtype, the CPU, or FAITHSUM_KERNELS=twin"
            ) from error
