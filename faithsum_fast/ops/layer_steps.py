"""The element-wise steps of a layer: norms with residual, rotary with cache write, gated activation."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.ops.backend import (
    TRITON,
    TWIN,
    backend_for,
    float_dtype,
    require,
    run_native,
    triton_kernels,
    upload,
)
from faithsum_fast.ops.buffers import output_like

NO_SLOT = -1


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def add_norm_twin(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        residual += update
    return _rms_norm(residual, weight, eps).to(weight.dtype)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Adds update [rows, width] into the fp32 residual in place, and returns its RMS norm in the weight's dtype."""
    return _run_norm("add_norm", add_norm_twin, residual, update, {"weight": weight}, eps)


def add_layer_norm_twin(residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    total = residual if update is None else residual + update
    return residual.copy_(F.layer_norm(total, weight.shape, weight.float(), bias.float(), eps)).to(
        weight.dtype, copy=True
    )


def add_layer_norm(residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Sets the fp32 residual [rows, width] to LayerNorm(residual + update), and returns it in the weight's dtype."""
    return _run_norm("add_layer_norm", add_layer_norm_twin, residual, update, {"weight": weight, "bias": bias}, eps)


def _run_norm(
    kernel: str,
    twin: Callable[..., Tensor],
    residual: Tensor,
    update: Tensor | None,
    vectors: dict[str, Tensor],
    eps: float,
) -> Tensor:
    (rows, width), dtype, device = residual.shape, float_dtype("weight", vectors["weight"]), residual.device
    require("residual", residual, (rows, width), torch.float32, device)
    for name, vector in vectors.items():
        require(name, vector, (width,), dtype, device)
    if update is not None:
        require("update", update, (rows, width), dtype, device)
    backend = backend_for(device)
    if backend == TWIN:
        return twin(residual, update, **vectors, eps=eps)
    out = output_like(vectors["weight"], (rows, width))
    if backend == TRITON:
        getattr(triton_kernels("layer_steps"), kernel)(residual, update, *vectors.values(), out, eps)
    else:
        run_native(
            backend,
            kernel,
            dtype,
            residual=residual,
            update=update,
            out=out,
            rows=rows,
            width=width,
            eps=eps,
            **vectors,
        )
    return out


class Slots:
    """The cache slot of each row, with its bound known on the host so that no kernel writes outside the cache."""

    def __init__(self, slots: np.ndarray, device: torch.device) -> None:
        if slots.min() < 0:
            raise ValueError("slots must not be negative")
        self.array, self.end, self._device = slots.astype(np.int32), int(slots.max()) + 1, device

    @cached_property
    def tensor(self) -> Tensor:
        """[rows] int32. In a padded step, the Triton kernel stores nothing for a row whose slot is NO_SLOT."""
        return upload(self.array, self._device)


class HeadNorms(NamedTuple):
    """RMS norm weights [dim] for each query and key head, applied before the rotation, as in Qwen3."""

    query: Tensor
    key: Tensor
    eps: float


def rotate_and_store_twin(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Slots,
    key_cache: Tensor,
    value_cache: Tensor,
    norms: HeadNorms | None = None,
) -> Tensor:
    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        heads = x.unflatten(1, (-1, key_cache.shape[2])).float()
        if norms is not None and weight is not None:
            heads = _rms_norm(heads, weight, norms.eps)
        low, high = heads.chunk(2, -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([low * c - high * s, high * c + low * s], -1).to(x.dtype)

    key_cache[:, slots.tensor] = rotate(key, norms.key if norms else None).transpose(0, 1)
    value_cache[:, slots.tensor] = value.unflatten(1, (len(value_cache), -1)).transpose(0, 1)
    return rotate(query, norms.query if norms else None)


def rotate_and_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Slots,
    key_cache: Tensor,
    value_cache: Tensor,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Applies the rotary embedding, writes keys and values to their slots, and returns queries [rows, heads, dim].

    query is [rows, heads·dim]; key and value [rows, kv_heads·dim]; cos and sin [rows, dim/2] in fp32;
    the caches [kv_heads, capacity, dim].
    """
    dtype, device, rows = float_dtype("query", query), query.device, query.shape[0]
    kv_heads, capacity, dim = key_cache.shape
    heads = query.shape[1] // dim
    require("query", query, (rows, heads * dim), dtype, device, strided=True)
    require("key", key, (rows, kv_heads * dim), dtype, device, strided=True)
    require("value", value, (rows, kv_heads * dim), dtype, device, strided=True)
    require("cos", cos, (rows, dim // 2), torch.float32, device)
    require("sin", sin, (rows, dim // 2), torch.float32, device)
    require("slots", slots.tensor, (rows,), torch.int32, device)
    require("key_cache", key_cache, (kv_heads, capacity, dim), dtype, device)
    require("value_cache", value_cache, (kv_heads, capacity, dim), dtype, device)
    if dim % 2 or slots.end > capacity:
        raise ValueError(f"dim ({dim}) must be even, and slots (up to {slots.end}) within the cache ({capacity})")
    if norms is not None:
        require("query norm", norms.query, (dim,), dtype, device)
        require("key norm", norms.key, (dim,), dtype, device)
    backend = backend_for(device)
    if backend == TWIN:
        return rotate_and_store_twin(query, key, value, cos, sin, slots, key_cache, value_cache, norms)
    out = output_like(query, (rows, heads, dim))
    query_norm, key_norm, eps = norms or (None, None, 0.0)
    if backend == TRITON:
        tensors = (cos, sin, query_norm, key_norm, slots.tensor, out, key_cache, value_cache)
        triton_kernels("layer_steps").rotate_and_store(query, key, value, *tensors, eps)
    else:
        run_native(
            backend, "rotate_and_store", dtype,
            query=query, key=key, value=value, cos=cos, sin=sin, query_norm=query_norm, key_norm=key_norm,
            slots=slots.tensor, out=out, key_cache=key_cache, value_cache=value_cache,
            query_stride=query.stride(0), key_stride=key.stride(0), value_stride=value.stride(0),
            rows=rows, heads=heads, kv_heads=kv_heads, dim=dim, capacity=capacity, eps=eps,
        )  # fmt: skip
    return out


def gated_silu_twin(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate)·up, both [rows, width]."""
    return _run_gated("gated_silu", gated_silu_twin, gate, up)


def gated_gelu_twin(gate: Tensor, up: Tensor) -> Tensor:
    return (F.gelu(gate.float(), approximate="tanh") * up.float()).to(gate.dtype)


def gated_gelu(gate: Tensor, up: Tensor) -> Tensor:
    """gelu(gate)·up with GELU's tanh form, both [rows, width]."""
    return _run_gated("gated_gelu", gated_gelu_twin, gate, up)


def _run_gated(kernel: str, twin: Callable[[Tensor, Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    (rows, width), dtype, device = gate.shape, float_dtype("gate", gate), gate.device
    require("gate", gate, (rows, width), dtype, device, strided=True)
    require("up", up, (rows, width), dtype, device, strided=True)
    backend = backend_for(device)
    if backend == TWIN:
        return twin(gate, up)
    out = output_like(gate, (rows, width))
    if backend == TRITON:
        triton_kernels("layer_steps").gated(gate, up, out, kernel == "gated_gelu")
    else:
        run_native(
            backend, kernel, dtype,
            gate=gate, up=up, out=out, rows=rows, width=width, gate_stride=gate.stride(0), up_stride=up.stride(0),
        )  # fmt: skip
    return out
