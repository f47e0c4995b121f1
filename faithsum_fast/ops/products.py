"""Chooses between the exact matrix product and a quantised one."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import CPU_KERNELS, INT8_KERNELS, quantize_obstacle
from faithsum_fast.ops.buffers import BufferPool
from faithsum_fast.ops.int8 import int8_route
from faithsum_fast.ops.layer_steps import add_norm, gated_silu
from faithsum_fast.ops.linear import Linear, product_route
from faithsum_fast.ops.quantised import QuantisedLinear

QUANTIZATIONS = ("int8", "int4")
NATIVE_ROUTES = (*CPU_KERNELS, *INT8_KERNELS)  # their packed weights can be stored, and their calls put on a tape


def check_quantize(quantize: object) -> None:
    if quantize not in (None, *QUANTIZATIONS):
        raise FaithsumError(f"unknown quantize {quantize!r}: choose {' or '.join(QUANTIZATIONS)}")


def route_of(device: torch.device, dtype: torch.dtype, quantize: str | None) -> str:
    return int8_route(device) if quantize else product_route(device, dtype)


def product_of(
    *layers: tuple[Tensor, Tensor | None],
    quantize: str | None,
    float_out: bool = False,
    pool: BufferPool | None = None,
    join: bool = True,
) -> Linear:
    if quantize and (obstacle := quantize_obstacle(layers[0][0].device)):
        raise FaithsumError(obstacle)
    if quantize:
        return QuantisedLinear.of(*layers, quantize=quantize, float_out=float_out)
    return Linear(*layers, float_out=float_out, pool=pool, join=join)


def at_least_eight_bits(quantize: str | None) -> str | None:
    """For weights that four bits would harm much more than they would save."""
    return quantize and "int8"


def normed_product(
    product: Linear, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> Sequence[Tensor]:
    """`product.each(add_norm(...))`, in one pass where the product can do so."""
    if isinstance(product, QuantisedLinear):
        return product.after_norm(residual, update, weight, eps)
    return product.each(add_norm(residual, update, weight, eps))


def gated_product(product: Linear, gate: Tensor, up: Tensor) -> Tensor:
    """`product(gated_silu(gate, up))`, likewise."""
    return product.after_gate(gate, up)[0] if isinstance(product, QuantisedLinear) else product(gated_silu(gate, up))


def packing_sample(dtype: torch.dtype, quantize: str | None) -> int:
    """A checksum of one fixed matrix when packed. If the kernels' layout changes, so does this."""
    matrix = (torch.arange(96 * 334, device="cpu") % 251).to(dtype).view(96, 334)
    products = [product_of((matrix, None), quantize=kind) for kind in (quantize, at_least_eight_bits(quantize))]
    tensors = [field for product in products for field in product.packed or () if isinstance(field, Tensor)]
    # Scales are compared in bf16, since their last bits may follow the number of threads.
    fields = [tensor.bfloat16() if tensor.ndim == 1 else tensor for tensor in tensors]
    return zlib.crc32(torch.cat([field.flatten().view(torch.uint8) for field in fields]).numpy().data)
