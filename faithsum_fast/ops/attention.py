"""Attention over cached keys, with the attention mass on each sentence taken in the same pass."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from faithsum_fast.ops import flash
from faithsum_fast.ops.attention_plan import AttentionPlan, Pooling, Reader, slots_of
from faithsum_fast.ops.backend import TRITON, TWIN, backend_for, float_dtype, require, run_native, triton_kernels
from faithsum_fast.ops.buffers import output_like

NO_WINDOW = 2**30
CPU_PIECE_ROWS = 192
AMX_PIECE_ROWS = 384  # tiles are so fast that laying out a piece's keys shows


class Softmax(NamedTuple):
    """How a layer turns q·k into weights.

    A position `bias` is [heads, 2·reach + 1] in fp32. Column reach + clamp(key's position − query's, ±reach) is added
    to the scaled score. For this a reader's queries stand at its last positions, so an encoder's stand at their keys.
    """

    scale: float
    window: int = NO_WINDOW  # a query sees this many positions, its own included
    softcap: float = 0.0  # if set, scores become softcap·tanh(score/softcap)
    bias: Tensor | None = None


def piece_rows(backend: str, dtype: torch.dtype, dim: int) -> int:
    if backend == TRITON:
        return triton_kernels("attention").piece_rows(dtype, dim)
    return AMX_PIECE_ROWS if backend == "amx" else CPU_PIECE_ROWS


def _whole_weights(
    query: Tensor, keys: Tensor, plan: AttentionPlan, softmax: Softmax
) -> Iterator[tuple[Reader, slice, Tensor, Tensor, Tensor]]:
    """Each reader with its rows, its keys' slots and positions, and its attention matrix [heads, queries, keys]."""
    row, device = 0, query.device
    for reader in plan.readers:
        rows, row = slice(row, row + reader.queries), row + reader.queries
        slots = torch.from_numpy(slots_of(reader.spans)).to(device)
        positions = torch.cat([torch.arange(at, at + length, device=device) for _, length, at in reader.spans])
        k = keys[:, slots].float().repeat_interleave(plan.heads // plan.kv_heads, 0)
        scores = torch.einsum("qhd,hkd->hqk", query[rows].float(), k) * softmax.scale
        if (bias := softmax.bias) is not None:
            reach, places = bias.shape[1] // 2, torch.arange(reader.end - reader.queries, reader.end, device=device)
            scores += bias[:, reach + (positions - places[:, None]).clamp(-reach, reach)]
        if softmax.softcap:
            scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
        distance = torch.tensor(reader.positions, device=device)[:, None] - positions
        weights = scores.masked_fill((distance < 0) | (distance >= softmax.window), -math.inf).softmax(-1)
        yield reader, rows, slots, positions, weights


def _membership(positions: Tensor, pooling: Pooling) -> Tensor:
    """[keys, sentences]: 1 where the key is in the sentence."""
    starts, ends = torch.tensor(pooling.sentences, device=positions.device).view(-1, 2).T
    return ((positions[:, None] >= starts) & (positions[:, None] < ends)).float()


def mass_by_head(query: Tensor, keys: Tensor, plan: AttentionPlan, softmax: Softmax) -> Tensor:
    """[rows, heads, plan.mass_width] in fp32: each head's own mass, which the kernels only give summed."""
    mass = torch.zeros(plan.rows, plan.heads, plan.mass_width, dtype=torch.float32, device=query.device)
    for reader, rows, _, positions, weights in _whole_weights(query, keys, plan, softmax):
        if pooling := reader.pooling:
            mass[rows, :, : len(pooling.sentences)] = (weights @ _membership(positions, pooling)).transpose(0, 1)
    return mass


def attention_twin(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: AttentionPlan,
    softmax: Softmax,
    layer: int = 0,
    mass: Tensor | None = None,
    key_weights: Tensor | None = None,
) -> Tensor:
    """One reader at a time, with the whole attention matrix. It uses no pieces, so it checks how they were cut."""
    outputs = []
    for reader, rows, slots, positions, weights in _whole_weights(query, keys, plan, softmax):
        v = values[:, slots].float().repeat_interleave(plan.heads // plan.kv_heads, 0)
        outputs.append(torch.einsum("hqk,hkd->qhd", weights, v))
        if mass is not None and (pooling := reader.pooling):
            pooled = torch.einsum("h,hqk->qk", pooling.head_weights[layer].to(query.device), weights)
            mass[rows, : len(pooling.sentences)] += pooled @ _membership(positions, pooling)
        if key_weights is not None:
            key_weights[rows, positions] += weights.mean(0)
    return torch.cat(outputs).to(query.dtype)


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: AttentionPlan,
    softmax: Softmax,
    layer: int = 0,
    mass: Tensor | None = None,
    key_weights: Tensor | None = None,
) -> Tensor:
    """Attention of query [rows, heads, dim] on the caches [kv_heads, capacity, dim]; returns [rows, heads, dim].

    A prefix that readers share is read once. For a reader with a Pooling, Σ_h weight[layer, h]·(softmax weight on
    sentence s) is added to mass[row, s]; mass is [rows, plan.mass_width] in fp32. The mean over heads of the softmax
    weight on each position is added to key_weights, [rows, plan.position_end or more] in fp32.
    """
    _check(query, keys, values, plan, softmax)
    device, head_weights = query.device, None
    if mass is not None and layer in plan.pooled_layers:
        head_weights = plan.head_weights[layer]
        require("mass", mass, (plan.rows, plan.mass_width), torch.float32, device)
        require("head weights", head_weights, (head_weights.shape[0], plan.heads), torch.float32, device)
    key_width = 0 if key_weights is None else max(plan.position_end, key_weights.shape[-1])
    if key_weights is not None:
        require("key_weights", key_weights, (plan.rows, key_width), torch.float32, device)
    backend = backend_for(device)
    if backend == TWIN:
        return attention_twin(query, keys, values, plan, softmax, layer, mass, key_weights)
    out = output_like(query, query.shape)
    tables = plan.tables(piece_rows(backend, query.dtype, query.shape[2]))
    if backend == TRITON:
        triton_kernels("attention").attention(
            query, keys, values, out, *tables, head_weights, mass, key_weights, *softmax
        )
    else:
        (kv_heads, capacity, dim), bias = keys.shape, softmax.bias
        run_native(
            backend, "attention", query.dtype,
            query=query, keys=keys, values=values, out=out, head_weights=head_weights, mass=mass,
            key_weights=key_weights, position_bias=bias, bias_reach=0 if bias is None else bias.shape[1] // 2,
            pieces=tables.pieces, spans=tables.spans, entries=tables.entries, row_table=tables.rows, links=tables.links,
            sentences=tables.sentences, piece_count=tables.pieces.shape[0], entry_count=tables.entries.shape[0],
            rows=plan.rows, heads=plan.heads, kv_heads=kv_heads, dim=dim, capacity=capacity, mass_width=plan.mass_width,
            key_width=key_width, window=softmax.window, scale=softmax.scale, softcap=softmax.softcap,
        )  # fmt: skip
    return out


def prefill_attention(query: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan, softmax: Softmax) -> Tensor:
    """The same for long runs of queries and no pooling: FlashAttention where it can serve, else our own kernel."""
    by_flash = backend_for(query.device) == TRITON and flash.serves(query.device, query.dtype, query.shape[-1])
    by_flash = by_flash and plan.keys <= flash.MOST_KEYS  # else a long shared prefix is better read in place
    # FlashAttention measures a sliding window in keys and we in positions. The two differ once some keys are masked.
    if by_flash and softmax.window != NO_WINDOW:
        by_flash = plan.gathered.causal and not plan.gathered.has_gaps
    if not by_flash or softmax.softcap or softmax.bias is not None:
        return decode_attention(query, keys, values, plan, softmax)
    _check(query, keys, values, plan, softmax)
    window = softmax.window if softmax.window < plan.gathered.most_keys else None
    return flash.attend(query, keys, values, plan.gathered, softmax.scale, window)


def _check(query: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan, softmax: Softmax) -> None:
    dtype, (_, capacity, dim) = float_dtype("query", query), keys.shape
    require("query", query, (plan.rows, plan.heads, dim), dtype, plan.device)
    require("keys", keys, (plan.kv_heads, capacity, dim), dtype, plan.device)
    require("values", values, (plan.kv_heads, capacity, dim), dtype, plan.device)
    if plan.slot_end > capacity:
        raise ValueError(f"the plan reads {plan.slot_end} slots of a cache of {capacity}")
    if plan.heads % plan.kv_heads or not 0 < softmax.window <= NO_WINDOW:
        raise ValueError("heads must be a multiple of kv_heads, and the window from 1 to 2**30")
    if (bias := softmax.bias) is not None:
        require("bias", bias, (plan.heads, bias.shape[-1] // 2 * 2 + 1), torch.float32, plan.device)
        if not softmax.scale:
            raise ValueError("a position bias needs a scale that is not 0")
