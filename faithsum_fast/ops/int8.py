"""Matrix products of int8 weights and activations.

    y = (round(x·H / s) · round(W·H / t)ᵀ) · s · t / 64 + b

H turns each 64 inputs by the Hadamard matrix, and H·Hᵀ = 64·I, so it cancels. It spreads a few large values over
many, which lets one scale s serve a whole token and one scale t a whole output row. The sums then stay in int32.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import (
    CPU_KERNELS,
    INT8_KERNELS,
    TRITON,
    backend_for,
    float_dtype,
    require,
    run_native,
    triton_kernels,
)
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.linear import Linear, joined_bias

TURN = 64  # inputs
LEAST_MAGNITUDE = 1e-30  # stands for the largest value of a row of zeros, as in the kernels
MOST_INPUTS = 2**17  # so that no sum overflows int32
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


def int8_bytes(outputs: int, inputs: int) -> int:
    """Of a matrix and its scales."""
    return outputs * (padded_inputs(inputs) + 4)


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
def _hadamard(device: torch.device) -> Tensor:
    return turn_twin(torch.eye(TURN, device=device))


def quantised(weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Some [outputs, inputs], joined: [all outputs, padded inputs] in int8, and the scales t / 64."""
    inputs, parts = weights[0].shape[1], []
    for chunk in (chunk for weight in weights for chunk in weight.detach().split(max(1, CHUNK_VALUES // inputs))):
        padded = F.pad(chunk.float(), (0, -inputs % TURN))
        with torch.autocast(chunk.device.type, enabled=False):
            parts.append(round_rows((padded.reshape(-1, TURN) @ _hadamard(chunk.device)).view(padded.shape)))
    return torch.cat([values for values, _ in parts]), torch.cat([scales for _, scales in parts]) / TURN


class PackedInt8(NamedTuple):
    """All that an int8 product consists of, so that it can be stored and restored."""

    route: str
    panels: Tensor  # int8: [panels, words, panel width, inputs in a word] on our CPU kernels, else [outputs, inputs]
    scales: Tensor  # [outputs] in fp32
    bias: Tensor | None
    inputs: int
    widths: list[int]
    float_out: bool
    dtype: str  # of x


class Int8Linear(Linear):
    """Owns the joined layers' weights in int8. It turns and rounds its input in the pass that lays it out."""

    packed: PackedInt8  # type: ignore[assignment]

    def __init__(self, packed: PackedInt8) -> None:
        self.packed, self.route, self.inputs, self.widths = packed, packed.route, packed.inputs, packed.widths
        self.dtype, self.device, outputs = getattr(torch, packed.dtype), packed.panels.device, sum(packed.widths)
        self.nbytes = int8_bytes(outputs, self.inputs)
        require("panels", packed.panels, _panels_shape(self.route, outputs, self.inputs), torch.int8, self.device)
        for vector in (packed.scales, packed.bias):
            if vector is not None:
                require("scales and bias", vector, (outputs,), torch.float32, self.device)

    @classmethod
    def of(cls, *layers: tuple[Tensor, Tensor | None], float_out: bool = False) -> "Int8Linear":
        """Takes what Linear does."""
        first, widths = layers[0][0], [len(weight) for weight, _ in layers]
        route, inputs, dtype = int8_route(first.device), first.shape[1], float_dtype("weight", first)
        if inputs > MOST_INPUTS:
            raise FaithsumError(f"int8 sums can hold {MOST_INPUTS:,} inputs, and a layer has {inputs:,}")
        (panels, scales), bias = quantised([weight for weight, _ in layers]), joined_bias(layers)
        if kernels := INT8_KERNELS.get(route):
            count, words, width, per_word = _panels_shape(route, len(panels), inputs)
            whole = F.pad(panels, (0, 0, 0, count * width - len(panels))).view(torch.uint8).add_(kernels.weight_offset)
            panels = whole.view(torch.int8).view(count, width, words, per_word).transpose(1, 2).contiguous()
        bias = None if bias is None else bias.float()
        return cls(
            PackedInt8(route, panels, scales, bias, inputs, widths, float_out, str(dtype).removeprefix("torch."))
        )

    def _multiply(self, x: Tensor) -> Sequence[Tensor]:  # type: ignore[override]
        route, panels, scales, bias, inputs, widths, float_out, _ = self.packed
        out = output_like(x, (len(x), len(scales)), torch.float32 if float_out else x.dtype)
        if len(x) and route in INT8_KERNELS:
            run_native(
                route, "linear", x.dtype, x=x, packed=panels, scales=scales, bias=bias, out=out,
                rows=len(x), outputs=len(scales), inputs=inputs, float_out=float_out,
            )  # fmt: skip
        elif len(x) and route == TRITON:
            triton_kernels("int8").linear(x, panels, scales, bias, out)
        elif len(x):
            out.copy_(int8_linear_twin(x, panels, scales, bias))
        return (out,) if len(widths) == 1 else out.split_with_sizes(widths, 1)


def _panels_shape(route: str, outputs: int, inputs: int) -> tuple[int, ...]:
    if (kernels := INT8_KERNELS.get(route)) is None:
        return outputs, padded_inputs(inputs)
    width, per_word = kernels.panel_width, kernels.per_word
    return -(-outputs // width), padded_inputs(inputs) // per_word, width, per_word
