"""One call of every operator at a model's shape, beside its twin: for timing them and for compiling them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from faithsum_fast.ops import attention, copy, int8, layer_steps, vocabulary
from faithsum_fast.ops.attention_plan import AttentionPlan, Pooling, Reader, Span
from faithsum_fast.ops.quantised import QuantisedLinear


class Case(NamedTuple):
    name: str
    kernel: Callable[[], Any]
    twin: Callable[[], Any]
    bytes_read: int
    flops: int = 0


def kernel_cases(
    shape: dict[str, Any], dtype: torch.dtype, device: torch.device, documents: int, keys: int
) -> Iterator[Case]:
    """`shape` holds a transformers config's sizes. Each of the documents has `keys` cached tokens."""
    heads, kv_heads, dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    hidden, rows, softmax = shape["hidden_size"], 2 * documents, attention.Softmax(dim**-0.5)

    def random(*size: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(size, dtype=dtype, device=device)

    def case(name: str, kernel: Callable[..., Any], twin: Callable[..., Any], size: int, *args: Any) -> Case:
        return Case(name, partial(kernel, *args), partial(twin, *args), size)

    caches = random(kv_heads, documents * (keys + 16), dim), random(kv_heads, documents * (keys + 16), dim)
    pooling = Pooling([(start, start + 25) for start in range(0, keys - 25, 25)], torch.ones(1, heads))

    def readers(slot: int, kind: str) -> list[Reader]:
        own = [Span(slot, keys, 0)]
        if kind == "pair":
            return [Reader(keys - 1, 1, own), Reader(keys + 15, 1, [*own, Span(slot + keys, 16, keys)])]
        queries = {"prefill": keys, "cite": 64, "short cite": 8}.get(kind, 1)
        return [Reader(keys - queries, queries, own, None if kind in ("single", "prefill") else pooling)]

    for kind in ("single", "pooled", "pair", "short cite", "cite", "prefill"):
        count = min(documents, 4) if kind == "prefill" else documents
        plan = AttentionPlan([readers(index * (keys + 16), kind) for index in range(count)], heads, kv_heads, device)
        args: tuple[Any, ...] = (random(plan.rows, heads, dim), *caches, plan, softmax)
        size = 2 * count * keys * kv_heads * dim * dtype.itemsize
        flops = 4 * heads * dim * sum(position + 1 for reader in plan.readers for position in reader.positions)
        name, kernel = "prefill attention", attention.prefill_attention
        if kind != "prefill":
            name, kernel = f"decode attention, {kind}", attention.decode_attention
            args += (0, torch.zeros(plan.rows, plan.mass_width, device=device))
        yield case(name, kernel, attention.attention_twin, size, *args)._replace(flops=flops)

    beams = [[Reader.seeing_all(4, [Span(index * (keys + 16), keys, 0)], pooling)] for index in range(documents)]
    plan = AttentionPlan(beams, heads, kv_heads, device)
    outputs = (torch.zeros(plan.rows, width, device=device) for width in (plan.mass_width, keys))
    args, size = (random(plan.rows, heads, dim), *caches, plan, softmax, 0, *outputs), 2 * caches[0].nbytes
    yield case("cross-attention with key weights", attention.decode_attention, attention.attention_twin, size, *args)

    logits, pairs = random(rows, shape["vocab_size"]), vocabulary.Pairs(np.arange(rows), device)
    rules = torch.tensor([vocabulary.PickRule(1.5, 0.5, 1.2)] * documents, device=device)
    marks = (torch.rand(documents, shape["vocab_size"], device=device) < 0.01).to(torch.uint8)
    pick = vocabulary.contrast_and_pick, vocabulary.contrast_and_pick_twin, logits.nbytes, logits, pairs, rules
    yield case("contrast and pick", *pick)

    def unfused_pick() -> torch.Tensor:
        """The least that PyTorch needs for this rule; the twin serves every rule."""
        return torch.sub(logits[0::2].float().mul_(1.5), logits[1::2], alpha=0.5).argmax(-1)

    yield Case("contrast and pick against the unfused form", partial(pick[0], *pick[3:]), unfused_pick, logits.nbytes)
    yield case("contrast and pick, penalised", *pick, marks)
    yield Case(
        "contrast and pick, with scores",
        partial(pick[0], *pick[3:], None, True),
        partial(pick[1], *pick[3:]),
        logits.nbytes,
    )
    for name, from_mixture in (("Jensen-Shannon divergence", False), ("DoLa's divergence", True)):
        yield case(name, vocabulary.divergence, vocabulary.divergence_twin, logits.nbytes, logits, pairs, from_mixture)

    residual, gate = random(rows, hidden, dtype=torch.float32), random(rows, shape["intermediate_size"])
    for name, update in (("norm", None), ("add and norm", random(rows, hidden))):
        yield case(
            name,
            layer_steps.add_norm,
            layer_steps.add_norm_twin,
            residual.nbytes,
            residual,
            update,
            random(hidden),
            1e-5,
        )
    for name, update in (("layer norm", None), ("add and layer norm", random(rows, hidden))):
        args = residual, update, random(hidden), random(hidden), 1e-5
        yield case(name, layer_steps.add_layer_norm, layer_steps.add_layer_norm_twin, residual.nbytes, *args)
    yield case(
        "gated activation", layer_steps.gated_silu, layer_steps.gated_silu_twin, 2 * gate.nbytes, gate, gate.clone()
    )
    projected = [random(rows, count * dim) for count in (heads, kv_heads, kv_heads)]
    angles, slots = random(rows, dim // 2, dtype=torch.float32), layer_steps.Slots(torch.arange(rows).numpy(), device)
    rotary = layer_steps.rotate_and_store, layer_steps.rotate_and_store_twin, sum(x.nbytes for x in projected)
    for name, norms in (
        ("rotary", None),
        ("rotary with head norms", layer_steps.HeadNorms(random(dim), random(dim), 1e-6)),
    ):
        yield case(name, *rotary, *projected, angles.cos(), angles.sin(), slots, *caches, norms)

    matrix = random(hidden, hidden)
    product = QuantisedLinear.of((matrix, None), quantize="int8", float_out=True)
    weight, scales = product.int8_rows(torch.arange(hidden, device=device)), product.packed.scales
    for count in (2, 64, max(keys, 257)):
        x = random(count, hidden)
        twin = partial(int8.int8_linear_twin, x, weight, scales, None)
        yield Case(f"int8 product, {count} rows", partial(product, x), twin, weight.nbytes, 2 * count * weight.numel())


def copy_cases(device: torch.device, positions: int = 1024, size: int = 50265, documents: int = 1) -> Iterator[Case]:
    """One decoding step of PROM at 4 beams, against the one-hot twin and against `scatter_add`."""
    ids = (
        torch.rand(documents, positions, device=device) ** 4 * (size - 1)
    ).long()  # low ids repeat, as common words do
    logits, gate = torch.randn(documents, 4, size, device=device), torch.rand(documents, 4, device=device)
    weights, indicator = torch.randn(3, device=device), torch.rand(documents, positions, device=device)
    attended = torch.randn(documents, 4, positions, device=device).softmax(-1)
    args = logits, attended, gate, copy.Sources.of(ids, torch.ones_like(ids), size), indicator, weights

    def scatter_add() -> torch.Tensor:
        copied = torch.sigmoid(weights[0] * attended + weights[1] * indicator[:, None] + weights[2])
        spread = ids[:, None].expand_as(copied)
        return (gate[..., None] * logits).scatter_add_(2, spread, (1 - gate[..., None]) * copied)

    ours = partial(copy.copy_mixture, *args)
    yield Case("copy mixture against one-hot", ours, partial(copy.copy_mixture_twin, *args), logits.nbytes)
    yield Case("copy mixture against scatter_add", ours, scatter_add, logits.nbytes)
