"""Matrix products on weights that are prepared once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.ops.backend import CPU_KERNELS, TWIN, backend_for, float_dtype, require, run_native
from faithsum_fast.ops.buffers import BufferPool, output_like

WIDENED_VALUES = 2**24  # of a 16-bit matrix that are in fp32 at once


def product_route(device: torch.device, dtype: torch.dtype) -> str:
    """Names what multiplies: `torch`, or one of our instruction sets."""
    backend = backend_for(device)
    return backend if backend in CPU_KERNELS else "torch"


def free_rows(device: torch.device) -> int:
    """Up to how many rows a product is bound by reading its weights."""
    if device.type == "cuda":
        return 128
    kernels = CPU_KERNELS.get(backend_for(device))
    return kernels.tile_rows if kernels else 0


class Packed(NamedTuple):
    """All that a product on our CPU kernels consists of, so that it can be stored and restored."""

    route: str
    panels: Tensor  # [panels, inputs rounded up to even, panel width]
    bias: Tensor | None  # [outputs] in fp32
    inputs: int
    widths: list[int]  # the outputs of each layer
    float_out: bool


class Linear:
    """x·Wᵀ + b for one or more layers that read the same input.

    On the CPU it owns a packed copy of the joined layers. On a GPU it owns a joined copy of several layers, and uses a
    single one in place.
    """

    in_place = False  # whether it reads the caller's tensors, which must then be kept

    def __init__(
        self,
        *layers: tuple[Tensor, Tensor | None],
        float_out: bool = False,
        pool: BufferPool | None = None,
        join: bool = True,
    ) -> None:
        """Each layer is (weight [outputs, inputs], bias [outputs] or None).

        `float_out` returns the fp32 sums with no rounding. A `pool` lends the memory for packing, which saves page
        faults when many products are made and dropped in turn. Without `join`, a GPU copies nothing and multiplies by
        each layer in turn, which suits weights that their owner keeps.
        """
        first = layers[0][0]
        self.dtype, self.device, self.inputs = float_dtype("weight", first), first.device, first.shape[1]
        self.widths = [len(weight) for weight, _ in layers]
        self.nbytes = sum(weight.nbytes for weight, _ in layers)
        self.route = product_route(self.device, self.dtype)
        self.packed: Packed | None = None
        if backend_for(self.device) == TWIN:
            self._multiply, self.in_place = partial(linear_twin, layers=layers, float_out=float_out), True
            return
        if self.route == "torch":
            self.in_place = len(layers) == 1 or not join
            if not self.in_place:
                layers = ((torch.cat([weight.detach() for weight, _ in layers]), joined_bias(layers)),)
            self._multiply = partial(_torch_product, layers=layers, widths=self.widths, float_out=float_out)
            return
        outputs = sum(self.widths)

        def empty(*shape: int) -> Tensor:
            if pool is None:
                return first.new_empty(shape)
            return pool.take(math.prod(shape) * first.itemsize).view(first.dtype).view(shape)

        weight = first.detach().contiguous()
        if len(layers) > 1:
            weight = torch.cat([each.detach() for each, _ in layers], out=empty(outputs, self.inputs))
        require("weight", weight, (outputs, self.inputs), self.dtype, self.device)
        if (bias := joined_bias(layers)) is not None:
            require("bias", bias, (outputs,), self.dtype, self.device)
        packed = empty(*_panels_shape(self.route, outputs, self.inputs))
        run_native(self.route, "pack", self.dtype, weight=weight, packed=packed, outputs=outputs, inputs=self.inputs)
        bias = None if bias is None else bias.float()
        self.packed = Packed(self.route, packed, bias, self.inputs, self.widths, float_out)
        self._multiply = partial(_native_product, packed=self.packed)

    @classmethod
    def from_packed(cls, packed: Packed) -> "Linear":
        """Uses another Linear's packed weights in place."""
        linear, panels, outputs = cls.__new__(cls), packed.panels, sum(packed.widths)
        linear.dtype, linear.device = float_dtype("panels", panels), torch.device("cpu")
        require("panels", panels, _panels_shape(packed.route, outputs, packed.inputs), linear.dtype, linear.device)
        if packed.bias is not None:
            require("bias", packed.bias, (outputs,), torch.float32, linear.device)
        linear.route, linear.inputs, linear.widths, linear.packed = packed.route, packed.inputs, packed.widths, packed
        linear.nbytes = outputs * packed.inputs * panels.itemsize
        linear._multiply = partial(_native_product, packed=packed)
        return linear

    def each(self, x: Tensor) -> Sequence[Tensor]:
        """x [rows, inputs] gives one [rows, outputs] per layer; their rows may be strided."""
        require("x", x, (x.shape[0], self.inputs), self.dtype, self.device)
        return self._multiply(x)

    def __call__(self, x: Tensor) -> Tensor:
        (out,) = self.each(x)
        return out


def joined_bias(layers: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor | None:
    if all(bias is None for _, bias in layers):
        return None
    return torch.cat([weight.new_zeros(len(weight)) if bias is None else bias.detach() for weight, bias in layers])


def _panels_shape(route: str, outputs: int, inputs: int) -> tuple[int, int, int]:
    width = CPU_KERNELS[route].panel_width
    return -(-outputs // width), inputs + inputs % 2, width


def linear_twin(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]], float_out: bool = False) -> Sequence[Tensor]:
    return tuple((_widened_product if float_out else F.linear)(x, weight, bias) for weight, bias in layers)


def _widened_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    widened, parts = x.float(), weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
    out = torch.cat([F.linear(widened, part.float()) for part in parts], 1)
    return out if bias is None else out.add_(bias)


def _split(out: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return (out,) if len(widths) == 1 else out.split_with_sizes(widths, 1)


def _torch_product(
    x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]], widths: list[int], float_out: bool
) -> Sequence[Tensor]:
    multiply = _float_product if float_out and x.dtype != torch.float32 else F.linear
    outs = [multiply(x, weight, bias) for weight, bias in layers]
    return _split(outs[0], widths) if len(outs) == 1 else outs


def _float_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of 16-bit tensors, in fp32."""
    if not _cublas_gives_float(x):
        return _widened_product(x, weight, bias)
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def _cublas_gives_float(x: Tensor) -> bool:
    """In the other cases torch refuses `out_dtype`, or some of its supported versions do."""
    if not x.is_cuda or torch.version.hip:
        return False
    if x.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(x.device) >= (8, 0)


def _native_product(x: Tensor, packed: Packed) -> Sequence[Tensor]:
    route, panels, bias, _, widths, float_out = packed
    (rows, inputs), outputs = x.shape, sum(widths)
    out = output_like(x, (rows, outputs), torch.float32 if float_out else x.dtype)
    if rows:
        run_native(
            route, "linear", x.dtype,
            x=x, packed=panels, bias=bias, out=out, rows=rows, outputs=outputs, inputs=inputs, float_out=float_out,
        )  # fmt: skip
    return _split(out, widths)
