"""Which kernels serve a device, and the checks that make it safe to hand them addresses."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.recording import perform

try:
    native = import_module("faithsum_fast._C")
except ModuleNotFoundError as error:
    raise ImportError(
        "faithsum_fast's extension is not built here: run `pip install -e .` or `make install`"
    ) from error

TWIN, TRITON = "twin", "triton"
CPU_KERNELS: dict[str, Any] = {kernels.name: kernels for kernels in native.supported_kernels()}  # best first
INT8_KERNELS: dict[str, Any] = {kernels.name: kernels for kernels in native.supported_int8_kernels()}
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_BEST_CPU = next(iter(CPU_KERNELS))
_forced = ContextVar("backend", default=os.environ.get("FAITHSUM_KERNELS") or None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs operators on `twin`, `triton` or one of the CPU's instruction sets, as FAITHSUM_KERNELS does."""
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def backend_for(device: torch.device) -> str:
    name = _forced.get()
    if name is None:
        return TRITON if device.type == "cuda" else _BEST_CPU
    available = [TWIN, TRITON] if device.type == "cuda" else [*CPU_KERNELS, TWIN, TRITON]
    if name not in available:
        raise FaithsumError(f"FAITHSUM_KERNELS={name} cannot run on {device}; choose from {', '.join(available)}")
    if name == TRITON and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise FaithsumError("Triton kernels run on the CPU only in the interpreter: set TRITON_INTERPRET=1")
    return name


def quantize_obstacle(device: torch.device) -> str | None:
    """Why the device cannot multiply quantised weights, or None if it can."""
    if device.type != "cuda" or torch.version.hip or backend_for(device) != TRITON:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if major >= 8:  # for older cards, Triton cannot compile a product of int8
        return None
    return f"quantised weights need sm_80 or later, and {device} is sm_{major}{minor}: use float16 or the CPU"


def triton_kernels(name: str) -> ModuleType:
    """Imports a module of Triton kernels on first use, since Triton does not exist everywhere."""
    return import_module(f"faithsum_kernels.{name}")


def run_native(backend: str, kernel: str, dtype: torch.dtype, **fields: Tensor | float | None) -> None:
    """Calls a C++ kernel. `fields` are all the members of its argument struct in csrc/cpu/kernels.h, by name.

    The struct is filled once. A tape keeps it, so a replay converts no arguments.
    """
    kernels = CPU_KERNELS.get(backend) or INT8_KERNELS[backend]
    perform(getattr(kernels, kernel)(DTYPE_CODES[dtype], torch.get_num_threads(), **fields).run)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """The array on the device. Unlike a plain copy, this does not wait for the work that a GPU has queued."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def require(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device, strided: bool = False
) -> None:
    """Raises unless the tensor is as described and contiguous; with `strided`, its rows may lie apart."""
    if tensor.shape != tuple(shape) or tensor.dtype != dtype or tensor.device != device:
        found = f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
        raise ValueError(f"{name} must be {tuple(shape)} {dtype} on {device}, not {found}")
    if not (tensor.is_contiguous() or (strided and tensor.stride(-1) == 1)):
        raise ValueError(f"{name} must be contiguous")


def float_dtype(name: str, tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in DTYPE_CODES:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    return tensor.dtype
