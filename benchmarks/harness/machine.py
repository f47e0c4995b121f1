"""What this machine is, how fast it multiplies and reads, and how much memory a piece of work takes on it."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from faithsum_fast.engine.engine import Engine
from faithsum_fast.ops.backend import backend_for
from faithsum_fast.ops.linear import Linear
from faithsum_fast.profiling.meter import reset_resident_peak, resident_peak, wait_for_device


def hardware(device: torch.device) -> dict[str, Any]:
    processor = _field(Path("/proc/cpuinfo"), "model name") or platform.processor()
    family = _field(Path("/proc/cpuinfo"), "cpu family")  # a virtual machine often hides the model
    return {
        "processor": f"{processor} (family {family})" if family else processor,
        "threads": torch.get_num_threads(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "kernels": backend_for(device),
        "system": f"{platform.system()} {platform.machine()}",
    }


def empty_caches() -> None:
    """So that no timed round finds a document that an earlier one encoded."""
    for engine in list(Engine.alive):
        engine.clear_cache()


def seconds_of(work: Callable[[], Any]) -> float:
    empty_caches()
    wait_for_device()
    start = time.perf_counter()
    work()
    wait_for_device()
    return time.perf_counter() - start


@torch.inference_mode()
def measure_rates(dtype: torch.dtype, device: torch.device, size: int | None) -> dict[str, dict[str, float]]:
    """FLOP/s of a size × size product and bytes/s over a large block, by every route. The floor takes the best."""
    size = size or (8192 if device.type == "cuda" else 2048)

    def best(amount: int, work: Callable[[], Any]) -> float:
        return amount / min(seconds_of(work) for _ in range(5))

    matrix = {}
    # A CPU with no instructions for the dtype could still multiply at its float32 rate.
    for kind in {dtype, torch.float32} if device.type == "cpu" else {dtype}:
        x, weight = (torch.randn(rows, size, dtype=kind, device=device) for rows in (size // 2, size))
        for route, product in (("torch", partial(F.linear, weight=weight)), ("ours", Linear((weight, None)))):
            matrix[f"{route}, {str(kind).removeprefix('torch.')}"] = best(size**3, partial(product, x))
    block = torch.ones(min(32 * size, 2**29 // size), size, dtype=torch.float32, device=device)
    bandwidth = {
        "sum": best(block.nbytes, block.sum),
        "copy": best(2 * block.nbytes, partial(torch.empty_like(block).copy_, block)),
        "one-row product": best(block.nbytes, partial(Linear((block, None)), block[:1])),
    }
    return {"matrix": matrix, "bandwidth": bandwidth}


@contextmanager
def peak_memory(figures: dict[str, Any]) -> Iterator[None]:
    """Books the peak inside the block and its rise: of the CUDA allocator, or else of the resident set, on Linux."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if on_gpu else _trimmed_resident_set()
    yield
    if before:
        peak = max(before, torch.cuda.max_memory_allocated() if on_gpu else resident_peak())
        figures.update(peak_bytes=peak, added_bytes=peak - before)


def _trimmed_resident_set() -> int:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or what an earlier side freed would count against this one
    try:
        reset_resident_peak()
    except OSError:
        return 0
    return resident_peak()


def _field(path: Path, name: str) -> str | None:
    try:
        found = re.search(rf"^{name}\s*:\s*(.+)$", path.read_text(), re.M)
    except OSError:
        return None
    return found[1] if found else None
