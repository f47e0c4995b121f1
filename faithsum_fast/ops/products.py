"""Chooses between the exact matrix product and a quantised one."""

import zlib

import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import CPU_KERNELS, INT8_KERNELS
from faithsum_fast.ops.buffers import BufferPool
from faithsum_fast.ops.int8 import Int8Linear, int8_route
from faithsum_fast.ops.linear import Linear, product_route

NATIVE_ROUTES = (*CPU_KERNELS, *INT8_KERNELS)  # their packed weights can be stored, and their calls put on a tape


def check_quantize(quantize: object) -> None:
    if quantize not in (None, "int8"):
        raise FaithsumError(f"unknown quantize {quantize!r}: the one choice is int8")


def route_of(device: torch.device, dtype: torch.dtype, quantize: str | None) -> str:
    return int8_route(device) if quantize else product_route(device, dtype)


def product_of(
    *layers: tuple[Tensor, Tensor | None], quantize: str | None, float_out: bool = False, pool: BufferPool | None = None
) -> Linear:
    return Int8Linear.of(*layers, float_out=float_out) if quantize else Linear(*layers, float_out=float_out, pool=pool)


def packing_sample(dtype: torch.dtype, quantize: str | None) -> int:
    """A checksum of one fixed matrix when packed. If the kernels' layout changes, so does this."""
    matrix = (torch.arange(96 * 334, device="cpu") % 251).to(dtype).view(96, 334)
    packed = product_of((matrix, None), quantize=quantize).packed
    assert packed is not None
    return zlib.crc32(packed.panels.view(torch.uint8).numpy().data)
