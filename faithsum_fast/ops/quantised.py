"""The product on weights of eight or four bits: how it is stored, and which kernel runs it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops import int4, int8
from faithsum_fast.ops.backend import INT8_KERNELS, TRITON, float_dtype, require, run_native, triton_kernels
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import add_norm_twin, gated_silu_twin
from faithsum_fast.ops.linear import Linear, joined_bias

MOST_INPUTS = 2**17 - int8.TURN  # so that no sum overflows int32


def quantised_bytes(outputs: int, inputs: int, quantize: str) -> int:
    """Of a matrix and its scales."""
    padded = int8.padded_inputs(inputs)
    return outputs * (4 + (padded if quantize == "int8" else padded // 2 + padded // int4.GROUP))


class PackedQuantised(NamedTuple):
    """All that the product consists of, so that it can be stored and restored."""

    route: str
    panels: Tensor  # int8 weights or pairs of int4 levels, as `_in_panels` lays them out
    multipliers: Tensor | None  # in int4
    scales: Tensor  # [outputs] in fp32
    bias: Tensor | None
    inputs: int
    widths: list[int]
    float_out: bool
    dtype: str  # of x


class QuantisedLinear(Linear):
    """Owns the joined layers' weights. One pass applies the norm or activation before it, turns and rounds."""

    packed: PackedQuantised  # type: ignore[assignment]

    def __init__(self, packed: PackedQuantised) -> None:
        self.packed, self.route, self.inputs, self.widths = packed, packed.route, packed.inputs, packed.widths
        self.dtype, self.device, outputs = getattr(torch, packed.dtype), packed.panels.device, sum(packed.widths)
        self.quantize = "int8" if packed.multipliers is None else "int4"
        self.nbytes, padded = quantised_bytes(outputs, self.inputs, self.quantize), int8.padded_inputs(self.inputs)
        int8.hadamard(self.device)  # made now, since it could not be during a graph's capture
        depth = padded if packed.multipliers is None else padded // 2
        require("panels", packed.panels, _panels_shape(self.route, outputs, depth), torch.int8, self.device)
        if packed.multipliers is not None:
            shape = _panels_shape(self.route, outputs, padded // int4.GROUP, per_word=1)
            require("multipliers", packed.multipliers, shape, torch.int8, self.device)
        for vector in (packed.scales, packed.bias):
            if vector is not None:
                require("scales and bias", vector, (outputs,), torch.float32, self.device)

    @classmethod
    def of(cls, *layers: tuple[Tensor, Tensor | None], quantize: str, float_out: bool = False) -> "QuantisedLinear":
        """Takes the layers that Linear does."""
        first, widths = layers[0][0], [len(weight) for weight, _ in layers]
        route, inputs, dtype = int8.int8_route(first.device), first.shape[1], float_dtype("weight", first)
        if inputs > MOST_INPUTS:
            raise FaithsumError(f"int8 sums can hold {MOST_INPUTS:,} inputs, and a layer has {inputs:,}")
        chunks, multipliers = int8.turned_chunks([weight for weight, _ in layers]), None
        if quantize == "int8":
            values, scales = map(torch.cat, zip(*map(int8.round_rows, chunks), strict=True))
            values.view(torch.uint8).add_(_weight_offset(route))
        else:
            parts = (int4.round_groups(chunk, route) for chunk in chunks)
            values, multipliers, scales = map(torch.cat, zip(*parts, strict=True))
            multipliers = _in_panels(route, multipliers, per_word=1)
        bias = None if (bias := joined_bias(layers)) is None else bias.float()
        tensors = _in_panels(route, values), multipliers, scales / int8.TURN, bias
        return cls(PackedQuantised(route, *tensors, inputs, widths, float_out, str(dtype).removeprefix("torch.")))

    def int8_rows(self, indices: Tensor) -> Tensor:
        """The turned weights of these outputs, [len(indices), padded inputs] in int8."""
        values = _rows(self.packed.panels, indices)
        if self.packed.multipliers is not None:
            return int4.unpacked(values, _rows(self.packed.multipliers, indices))
        return values.view(torch.uint8).sub_(_weight_offset(self.route)).view(torch.int8)

    def weight_rows(self, indices: Tensor) -> Tensor:
        """[len(indices), inputs] in fp32. With this an embedding table needs no copy in another dtype."""
        return int8.turned(self.int8_rows(indices))[:, : self.inputs] * self.packed.scales[indices, None]

    def after_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Sequence[Tensor]:
        """`each` of what `add_norm` would return, which is never rounded to the dtype."""
        require("residual", residual, (len(residual), self.inputs), torch.float32, self.device)
        require("weight", weight, (self.inputs,), self.dtype, self.device)
        if update is not None:
            require("update", update, residual.shape, self.dtype, self.device)
        return self._run(len(residual), update, residual=residual, norm=weight, eps=eps)

    def after_gate(self, gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        """The same for `gated_silu`."""
        for name, half in (("gate", gate), ("up", up)):
            require(name, half, (len(up), self.inputs), self.dtype, self.device, strided=True)
        if gate.stride() != up.stride():
            raise ValueError("gate and up must have one stride")
        return self._run(len(up), up, gate=gate)

    def _multiply(self, x: Tensor) -> Sequence[Tensor]:  # type: ignore[override]
        return self._run(len(x), x)

    def _run(
        self,
        rows: int,
        x: Tensor | None,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
        norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Sequence[Tensor]:
        route, panels, multipliers, scales, bias, inputs, widths, float_out, _ = self.packed
        out = output_like(scales, (rows, len(scales)), torch.float32 if float_out else self.dtype)
        if rows and route in INT8_KERNELS:
            run_native(
                route, "linear", self.dtype, x=x, gate=gate, residual=residual, norm=norm, eps=eps,
                packed=panels, multipliers=multipliers, scales=scales, bias=bias, out=out, float_out=float_out,
                rows=rows, outputs=len(scales), inputs=inputs, stride=0 if x is None else x.stride(0),
            )  # fmt: skip
        elif rows and route == TRITON:
            kernels = triton_kernels("int8")
            kernels.multiply(*kernels.round_rows(x, gate, residual, norm, eps), panels, multipliers, scales, bias, out)
        elif rows:
            if residual is not None and norm is not None:
                x = add_norm_twin(residual, x, norm.float(), eps)
            assert x is not None
            x = x if gate is None else gated_silu_twin(gate.float(), x)
            weight = self.int8_rows(torch.arange(len(scales), device=self.device))
            out.copy_(int8.int8_linear_twin(x, weight, scales, bias))
        return (out,) if len(widths) == 1 else out.split_with_sizes(widths, 1)


def _weight_offset(route: str) -> int:
    return INT8_KERNELS[route].weight_offset if route in INT8_KERNELS else 0


def _panels_shape(route: str, outputs: int, depth: int, per_word: int | None = None) -> tuple[int, ...]:
    if (kernels := INT8_KERNELS.get(route)) is None:
        return outputs, depth
    width, per_word = kernels.panel_width, per_word or kernels.per_word
    return -(-outputs // width), depth // per_word, width, per_word


def _in_panels(route: str, matrix: Tensor, per_word: int | None = None) -> Tensor:
    """[outputs, depth] to [panels, words, panel width, bytes in a word] for our CPU kernels, else unchanged."""
    if route not in INT8_KERNELS:
        return matrix
    count, words, width, per_word = _panels_shape(route, len(matrix), matrix.shape[1], per_word)
    whole = F.pad(matrix, (0, 0, 0, count * width - len(matrix)))
    return whole.view(count, width, words, per_word).transpose(1, 2).contiguous()


def _rows(panels: Tensor, indices: Tensor) -> Tensor:
    """A copy of some rows of the matrix that `_in_panels` was given."""
    if panels.ndim == 2:
        return panels[indices]
    return panels[indices // panels.shape[2], :, indices % panels.shape[2]].flatten(1)
