"""Norm with residual, rotary with cache write, and gated activation. All compute in fp32."""

import triton
import triton.language as tl
from torch import Tensor

from faithsum_kernels import launch


@triton.jit
def _add_norm(residual, update, weight, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(residual + at, inside, 0.0)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    scale = 1 / tl.sqrt(tl.sum(x * x) / width + eps)
    tl.store(out + at, x * scale * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, out: Tensor, eps: float) -> None:
    rows, width = residual.shape
    launch.run(_add_norm, (rows,), residual, update, weight, out, width, eps, **_whole_row(width))


@triton.jit
def _add_layer_norm(residual, update, weight, bias, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(residual + at, inside, 0.0)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    x *= tl.load(weight + columns, inside, 0.0).to(tl.float32) / tl.sqrt(tl.sum(x * x) / width + eps)
    x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(residual + at, x, inside)
    tl.store(out + at, x, inside)


def add_layer_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, out: Tensor, eps: float
) -> None:
    rows, width = residual.shape
    launch.run(_add_layer_norm, (rows,), residual, update, weight, bias, out, width, eps, **_whole_row(width))


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit
def _rotate(source, target, inside, norm, cos, sin, eps, HALF: tl.constexpr, BLOCK: tl.constexpr):
    """Rotates some heads. source and target are [heads, BLOCK] pointers to the first half of each head's vector."""
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        columns = tl.arange(0, BLOCK)[None, :]
        scale = 1 / tl.sqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)
        low *= scale[:, None] * tl.load(norm + columns, columns < HALF, 0.0).to(tl.float32)
        high *= scale[:, None] * tl.load(norm + HALF + columns, columns < HALF, 0.0).to(tl.float32)
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    query, key, value, cos_table, sin_table, query_norm, key_norm, slots, out, key_cache, value_cache,
    query_stride, key_stride, value_stride, capacity, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cos_table + row * HALF + columns, columns < HALF, 0.0)
    sin = tl.load(sin_table + row * HALF + columns, columns < HALF, 0.0)

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    at = heads * (2 * HALF) + columns
    inside = (heads < HEADS) & (columns < HALF)
    target = out + row * (HEADS * 2 * HALF) + at
    _rotate(query + row * query_stride + at, target, inside, query_norm, cos, sin, eps, HALF, BLOCK)

    kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    kv_at = kv_heads * (2 * HALF) + columns
    slot = tl.load(slots + row)  # negative for a row of padding
    kv_inside = (kv_heads < tl.where(slot < 0, 0, KV_HEADS)) & (columns < HALF)
    cached = (kv_heads.to(tl.int64) * capacity + slot) * (2 * HALF) + columns
    _rotate(key + row * key_stride + kv_at, key_cache + cached, kv_inside, key_norm, cos, sin, eps, HALF, BLOCK)
    for half in tl.static_range(2):
        part = tl.load(value + row * value_stride + kv_at + half * HALF, kv_inside)
        tl.store(value_cache + cached + half * HALF, part, kv_inside)


def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor, query_norm: Tensor | None,
    key_norm: Tensor | None, slots: Tensor, out: Tensor, key_cache: Tensor, value_cache: Tensor, eps: float,
) -> None:  # fmt: skip
    (rows, heads, dim), (kv_heads, capacity, _) = out.shape, key_cache.shape
    launch.run(
        _rotate_and_store, (rows,),
        query, key, value, cos, sin, query_norm, key_norm, slots, out, key_cache, value_cache,
        query.stride(0), key.stride(0), value.stride(0), capacity, eps,
        HEADS=heads, KV_HEADS=kv_heads, HALF=dim // 2, BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_KV_HEADS=triton.next_power_of_2(kv_heads), BLOCK=triton.next_power_of_2(dim // 2), num_warps=4,
    )  # fmt: skip


@triton.jit
def _gated(gate, up, out, width, gate_stride, up_stride, GELU: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    y = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    z = x * (1.5957691216 + 0.0713548163 * x * x) if GELU else x  # GELU's tanh form is x·sigmoid(z) too
    tl.store(out + row * width + columns, x * tl.sigmoid(z) * y, inside)


def gated(gate: Tensor, up: Tensor, out: Tensor, gelu: bool) -> None:
    rows, width = out.shape
    block = min(2048, triton.next_power_of_2(width))
    grid = (rows, triton.cdiv(width, block))
    launch.run(_gated, grid, gate, up, out, width, gate.stride(0), up.stride(0), GELU=gelu, BLOCK=block, num_warps=4)
