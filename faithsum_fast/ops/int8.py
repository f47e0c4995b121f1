"""Matrix products of int8 weights and activations.

    y = (round(x·H / s) · round(W·H / t)ᵀ) · s · t / 64 + b

H turns each 64 inputs by the Hadamard matrix, and H·Hᵀ = 64·I, so it cancels. It spreads a few large values over
many, which lets one scale s serve a whole token and one scale t a whole output row. The sums then stay in int32.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.ops.backend import CPU_KERNELS, INT8_KERNELS, backend_for

TURN = 64  # inputs
LEAST_MAGNITUDE = 1e-30  # stands for the largest value of a row of zeros, as in the kernels
CHUNK_VALUES = 2**20  # of a weight matrix that are in fp32 at once


def int8_route(device: torch.device) -> str:
    """Names what multiplies: `twin`, `triton`, or the best int8 kernels that the chosen instruction set allows."""
    if (backend := backend_for(device)) not in CPU_KERNELS:
        return backend
    allowed = {
        "portable": ("int8_arm_dot", "int8_portable"),
        "avx2": ("int8_avx2_vnni", "int8_avx2"),
        "amx": ("int8_amx",),
    }.get(backend, ("int8_avx512_vnni", "int8_avx2"))
    return next(name for name in INT8_KERNELS if name in allowed)


def padded_inputs(inputs: int) -> int:
    return inputs + -inputs % TURN


def turn_twin(x: Tensor) -> Tensor:
    """[rows, inputs] to x·H in fp32, padded with zeros to whole turns. It adds in the order of the C++ kernel."""
    values = F.pad(x.float(), (0, -x.shape[1] % TURN)).unflatten(1, (-1, TURN))
    for _ in range(6):
        even, odd = values[..., 0::2], values[..., 1::2]
        values = torch.cat([even + odd, even - odd], -1)
    return values.flatten(1)


def round_rows(turned: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, inputs] in fp32 to the same in int8, and each row's scale."""
    largest = turned.abs().amax(1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    return (turned * torch.div(127.0, largest)).round_().to(torch.int8), largest[:, 0] / 127


def int8_linear_twin(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x is [rows, inputs], and weight [outputs, padded inputs] in int8. Returns [rows, outputs] in fp32."""
    rounded, row_scales = round_rows(turn_twin(x))
    out = (rounded.double() @ weight.double().T).float() * (scales * row_scales[:, None])
    return out if bias is None else out + bias


@cache
def hadamard(device: torch.device) -> Tensor:
    return turn_twin(torch.eye(TURN, device=device))


def turned(x: Tensor) -> Tensor:
    """What `turn_twin` gives, by one product: faster, but added in another order."""
    # A user may have let torch round the factors of fp32 products to bf16. That changes only wider values.
    dtype = torch.float32 if x.dtype in (torch.bfloat16, torch.int8) else torch.float64
    padded = F.pad(x.to(dtype), (0, -x.shape[1] % TURN))
    with torch.autocast(x.device.type, enabled=False):
        return (padded.reshape(-1, TURN) @ hadamard(x.device).to(dtype)).view(padded.shape).float()


def turned_chunks(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """The rows of some [outputs, inputs], turned, a few at a time."""
    for weight in weights:
        yield from map(turned, weight.detach().split(max(1, CHUNK_VALUES // weight.shape[1])))
