"""Matrix products on weights that are prepared once."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.ops.backend import CPU_KERNELS, backend_for, float_dtype, native, require, run_native
from faithsum_fast.ops.buffers import output_like


def product_route(device: torch.device, dtype: torch.dtype) -> str:
    """Names what multiplies: `torch`, `oneDNN`, or one of our instruction sets."""
    backend = backend_for(device)
    if backend not in CPU_KERNELS:
        return "torch"
    return "oneDNN" if native.has_amx and backend == "avx512_bf16" and dtype == torch.bfloat16 else backend


def free_rows(device: torch.device) -> int:
    """Up to how many rows a product is bound by reading its weights."""
    if device.type == "cuda":
        return 128
    kernels = CPU_KERNELS.get(backend_for(device))
    return kernels.tile_rows if kernels else 0


class Linear:
    """x·Wᵀ + b for one or more layers that read the same input.

    On the CPU the layers are joined and packed into a private copy. On a GPU the caller's weights are used in place.
    """

    def __init__(self, *layers: tuple[Tensor, Tensor | None], float_out: bool = False) -> None:
        """Each layer is (weight [outputs, inputs], bias [outputs] or None).

        `float_out` returns fp32 where the product is summed in it anyway, which saves a rounding.
        """
        first = layers[0][0]
        self.dtype, self.device, self.inputs = float_dtype("weight", first), first.device, first.shape[1]
        self.widths = [len(weight) for weight, _ in layers]
        self.nbytes = sum(weight.nbytes for weight, _ in layers)
        self.route = product_route(self.device, self.dtype)
        if self.route == "torch":
            self._multiply = partial(linear_twin, layers=layers)
            return
        outputs = sum(self.widths)
        weight = (torch.cat([weight for weight, _ in layers]) if len(layers) > 1 else first).detach().contiguous()
        require("weight", weight, (outputs, self.inputs), self.dtype, self.device)
        bias = None
        if any(bias is not None for _, bias in layers):
            bias = torch.cat([w.new_zeros(len(w)) if b is None else b.detach() for w, b in layers])
            require("bias", bias, (outputs,), self.dtype, self.device)
        if self.route == "oneDNN":
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
            self._multiply = partial(_onednn_product, packed=packed, bias=bias, widths=self.widths)
        else:
            panel = CPU_KERNELS[self.route].panel_width
            packed = weight.new_empty(-(-outputs // panel), self.inputs + self.inputs % 2, panel)
            run_native(
                self.route, "pack", self.dtype, weight=weight, packed=packed, outputs=outputs, inputs=self.inputs
            )
            self._multiply = partial(
                _native_product,
                route=self.route,
                packed=packed,
                bias=None if bias is None else bias.float(),
                widths=self.widths,
                float_out=float_out,
            )

    def each(self, x: Tensor) -> Sequence[Tensor]:
        """x [rows, inputs] gives one [rows, outputs] per layer; their rows may be strided."""
        require("x", x, (x.shape[0], self.inputs), self.dtype, self.device)
        return self._multiply(x)

    def __call__(self, x: Tensor) -> Tensor:
        (out,) = self.each(x)
        return out


def linear_twin(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Sequence[Tensor]:
    return [F.linear(x, weight, bias) for weight, bias in layers]


def _split(out: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return (out,) if len(widths) == 1 else out.split_with_sizes(widths, 1)


def _onednn_product(x: Tensor, packed: Tensor, bias: Tensor | None, widths: list[int]) -> Sequence[Tensor]:
    return _split(torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], ""), widths)


def _native_product(
    x: Tensor, route: str, packed: Tensor, bias: Tensor | None, widths: list[int], float_out: bool
) -> Sequence[Tensor]:
    (rows, inputs), outputs = x.shape, sum(widths)
    out = output_like(x, (rows, outputs), torch.float32 if float_out else x.dtype)
    if rows:
        run_native(
            route, "linear", x.dtype,
            x=x, packed=packed, bias=bias, out=out, rows=rows, outputs=outputs, inputs=inputs, float_out=float_out,
        )  # fmt: skip
    return _split(out, widths)
