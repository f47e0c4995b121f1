"""One call of every operator at a model's shape, beside its twin: for checking, compiling and timing them.

A `shape` holds a transformers config's sizes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import call
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.ops import attention, copy, layer_steps, vocabulary
from faithsum_fast.ops.attention_plan import AttentionPlan, Pooling, Reader, Span
from faithsum_fast.ops.backend import TWIN, quantize_obstacle, use_backend
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.products import QUANTIZATIONS, gated_product, normed_product, product_of

FLOAT_TOLERANCE = 1e-4
QUANTISED_TOLERANCE = 5e-3  # an activation that lies halfway between two integers may be rounded to either
PRODUCT_ROWS = 2, 64, 257  # the kernels choose other tiles for each

Shape = dict[str, Any]


class Case(NamedTuple):
    name: str
    kernel: partial[Any]
    twin: partial[Any]
    bytes_read: int
    flops: int = 0
    tolerance: float = FLOAT_TOLERANCE

    def error(self) -> float:
        """Runs both. Some write to their arguments, so the twin gets copies, and those are compared too."""
        copies = [each.clone() if isinstance(each, Tensor) else each for each in self.twin.args]
        expected, found = _listed(self.twin.func(*copies, **self.twin.keywords)), _listed(self.kernel())
        return relative_error([*found, *self.kernel.args], [*expected, *copies])


def _listed(result: Any) -> Sequence[Any]:
    return [result] if isinstance(result, Tensor) else result


def relative_error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest difference over the largest value, in the tensor where that is worst.

    It is infinite for a NaN, for another shape or dtype, and for any difference between integers.
    """
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return math.inf
        if not ours.is_floating_point() or not ours.numel():
            errors.append(0.0 if torch.equal(ours, theirs) else math.inf)
            continue
        difference = torch.where(ours == theirs, 0, ours.float() - theirs.float()).abs().nan_to_num(math.inf, math.inf)
        errors.append(float(difference.max() / theirs.float().nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)))
    return max(errors)


def _case(name: str, kernel: Callable[..., Any], twin: Callable[..., Any], size: int, *args: Any) -> Case:
    dtypes = [each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()]
    tolerance = max(FLOAT_TOLERANCE, *(2 * torch.finfo(dtype).eps for dtype in dtypes))
    return Case(name, partial(kernel, *args), partial(twin, *args), size, tolerance=tolerance)


def _heads(shape: Shape) -> tuple[int, int, int]:
    return shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]


def attention_cases(
    shape: Shape, dtype: torch.dtype, device: torch.device, documents: int, keys: int
) -> Iterator[Case]:
    """Each of the documents has `keys` cached tokens, 64 or more."""
    (heads, kv_heads, dim), random = _heads(shape), partial(torch.randn, dtype=dtype, device=device)
    caches = random(kv_heads, documents * (keys + 16), dim), random(kv_heads, documents * (keys + 16), dim)
    pooling = Pooling([(start, start + 25) for start in range(0, keys - 25, 25)], torch.ones(1, heads))
    softmax = attention.Softmax(dim**-0.5)

    def readers(slot: int, kind: str) -> list[Reader]:
        own = [Span(slot, keys, 0)]
        if kind == "pair":
            return [Reader(keys - 1, 1, own), Reader(keys + 15, 1, [*own, Span(slot + keys, 16, keys)])]
        queries = {"prefill": keys, "cite": 64, "short cite": 8}.get(kind, 1)
        return [Reader(keys - queries, queries, own, None if kind in ("single", "prefill") else pooling)]

    unusual = {
        "window and soft cap": softmax._replace(window=keys - 9, softcap=2.0),
        "position bias": softmax._replace(bias=random(heads, 41, dtype=torch.float32)),
    }
    for kind in ("single", "pooled", "pair", "short cite", "cite", *unusual, "prefill"):
        count = min(documents, 4) if kind == "prefill" else documents
        plan = AttentionPlan([readers(index * (keys + 16), kind) for index in range(count)], heads, kv_heads, device)
        args: tuple[Any, ...] = (random(plan.rows, heads, dim), *caches, plan, unusual.get(kind, softmax))
        size = 2 * count * keys * kv_heads * dim * dtype.itemsize
        flops = 4 * heads * dim * sum(position + 1 for reader in plan.readers for position in reader.positions)
        name, kernel = "prefill attention", attention.prefill_attention
        if kind != "prefill":
            name, kernel = f"decode attention, {kind}", attention.decode_attention
            args += (0, torch.zeros(plan.rows, plan.mass_width, device=device))
        yield _case(name, kernel, attention.attention_twin, size, *args)._replace(flops=flops)

    beams = [[Reader.seeing_all(4, [Span(index * (keys + 16), keys, 0)], pooling)] for index in range(documents)]
    plan = AttentionPlan(beams, heads, kv_heads, device)
    outputs = (torch.zeros(plan.rows, width, device=device) for width in (plan.mass_width, keys))
    args, size = (random(plan.rows, heads, dim), *caches, plan, softmax, 0, *outputs), 2 * caches[0].nbytes
    yield _case("cross-attention with key weights", attention.decode_attention, attention.attention_twin, size, *args)


def vocabulary_cases(shape: Shape, device: torch.device, documents: int) -> Iterator[Case]:
    """A contrasted pair for each document. Logits are fp32 in every dtype."""
    logits = torch.randn(2 * documents, shape["vocab_size"], dtype=torch.float32, device=device)
    pairs = vocabulary.Pairs(np.arange(len(logits)), device)
    rules = torch.tensor([vocabulary.PickRule(1.5, 0.5, 1.2)] * documents, device=device)
    marks = (torch.rand(documents, shape["vocab_size"], device=device) < 0.01).to(torch.uint8) * vocabulary.PENALISED
    marks.scatter_(1, (3 * logits[0::2] - logits[1::2]).argmax(1, keepdim=True), vocabulary.BANNED)  # the best token
    for suffix, marked, keep_scores in (
        ("", None, False),
        (", penalised", marks, False),
        (", with scores", None, True),
        (", penalised, with scores", marks, True),
    ):
        pick = partial(vocabulary.contrast_and_pick, keep_scores=keep_scores), vocabulary.contrast_and_pick_twin
        yield _case(f"contrast and pick{suffix}", *pick, logits.nbytes, logits, pairs, rules, marked)
    for name, from_mixture in (("Jensen-Shannon divergence", False), ("DoLa's divergence", True)):
        yield _case(name, vocabulary.divergence, vocabulary.divergence_twin, logits.nbytes, logits, pairs, from_mixture)


def layer_cases(shape: Shape, dtype: torch.dtype, device: torch.device, rows: int) -> Iterator[Case]:
    """What a joined product gives comes as it does there: as columns of one tensor."""
    (heads, kv_heads, dim), random = _heads(shape), partial(torch.randn, dtype=dtype, device=device)
    residual = random(rows, hidden := shape["hidden_size"], dtype=torch.float32)
    for name, update in (("norm", None), ("add and norm", random(rows, hidden))):
        args: tuple[Any, ...] = residual, update, random(hidden), 1e-5
        yield _case(name, layer_steps.add_norm, layer_steps.add_norm_twin, residual.nbytes, *args)
    for name, update in (("layer norm", None), ("add and layer norm", random(rows, hidden))):
        args = residual, update, random(hidden), random(hidden), 1e-5
        yield _case(name, layer_steps.add_layer_norm, layer_steps.add_layer_norm_twin, residual.nbytes, *args)
    gate_up = random(rows, 2 * shape["intermediate_size"])
    gated = layer_steps.gated_silu, layer_steps.gated_silu_twin, gate_up.nbytes
    yield _case("gated activation", *gated, *gate_up.chunk(2, 1))
    projected = random(rows, (heads + 2 * kv_heads) * dim)
    angles, slots = random(rows, dim // 2, dtype=torch.float32), layer_steps.Slots(np.arange(rows), device)
    rotary = layer_steps.rotate_and_store, layer_steps.rotate_and_store_twin, projected.nbytes
    args = *projected.split([heads * dim, kv_heads * dim, kv_heads * dim], 1), angles.cos(), angles.sin(), slots
    for name, norms in (
        ("rotary", None),
        ("rotary with head norms", layer_steps.HeadNorms(random(dim), random(dim), 1e-6)),
    ):
        yield _case(name, *rotary, *args, *random(2, kv_heads, rows + 1, dim), norms)


def product_cases(inputs: int, outputs: int, dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    """Two joined layers with a bias, and an output layer that gives fp32: exact, and quantised in each way."""
    random = partial(torch.randn, dtype=dtype, device=device)
    matrix = random(outputs, inputs) * inputs**-0.5
    joined = [(half, random(len(half))) for half in matrix.chunk(2)]
    head, rows = [(matrix, None)], PRODUCT_ROWS[0]
    for quantize in (None,) if quantize_obstacle(device) else (None, *QUANTIZATIONS):
        layer = partial(product_of, *joined, quantize=quantize)
        logits = partial(product_of, *head, quantize=quantize, float_out=True)
        calls: list[tuple[str, Any, Any, tuple[Any, ...]]] = [
            *(("product", Linear.each, layer, (random(count, inputs),)) for count in PRODUCT_ROWS),
            ("logits", Linear.each, logits, (random(rows, inputs),)),
        ]
        if quantize:  # these take in the step before them
            residual, weight = random(rows, inputs, dtype=torch.float32), random(inputs)
            calls += [
                ("product after a norm", normed_product, layer, (residual, None, weight, 1e-5)),
                ("product after add and norm", normed_product, layer, (residual, random(rows, inputs), weight, 1e-5)),
                ("logits after a gate", gated_product, logits, random(rows, 2 * inputs).chunk(2, 1)),
            ]
        ours, twins = cache(call), cache(call)  # each side builds a product once, and a twin only if it is run
        for what, multiply, build, args in calls:
            kernel = partial(_multiplied, multiply=multiply, product=ours(build))
            twin = partial(_as_twin, multiply=multiply, build=partial(twins, build))
            case = _case(f"{quantize or 'exact'} {what}, {len(args[0])} rows", kernel, twin, ours(build).nbytes, *args)
            tolerance = FLOAT_TOLERANCE if build is logits else case.tolerance  # so rounded logits would fail
            tolerance = max(tolerance, QUANTISED_TOLERANCE) if quantize else tolerance
            yield case._replace(flops=2 * len(args[0]) * matrix.numel(), tolerance=tolerance)


def _multiplied(*args: Any, multiply: Callable[..., Any], product: Linear) -> Any:
    return multiply(product, *args)


def _as_twin(*args: Any, multiply: Callable[..., Any], build: Callable[[], Linear]) -> Any:
    with use_backend(TWIN):
        return multiply(build(), *args)


def copy_inputs(device: torch.device, positions: int, size: int, documents: int) -> tuple[Tensor, tuple[Any, ...]]:
    """One decoding step of PROM at 4 beams: the source's ids, and the arguments of `copy_mixture`."""
    ids = (torch.rand(documents, positions, device=device) ** 4 * (size - 1)).long()  # low ids repeat, as words do
    logits, gate = torch.randn(documents, 4, size, device=device), torch.rand(documents, 4, device=device)
    weights, indicator = torch.randn(3, device=device), torch.rand(documents, positions, device=device)
    attended = torch.randn(documents, 4, positions, device=device).softmax(-1)
    return ids, (logits, attended, gate, copy.Sources.of(ids, torch.ones_like(ids), size), indicator, weights)


def copy_cases(device: torch.device, positions: int, size: int) -> Iterator[Case]:
    _, args = copy_inputs(device, positions, size, documents=2)
    for name, probabilities in (("logits", False), ("probabilities", True)):
        kernel, twin = (partial(_with_gradients, mixture) for mixture in (copy.copy_mixture, copy.copy_mixture_twin))
        yield _case(f"copy mixture of {name}, with gradients", kernel, twin, args[0].nbytes, *args, probabilities)


@torch.enable_grad()
def _with_gradients(mixture: Callable[..., Tensor], *args: Any) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() if isinstance(each, Tensor) else each for each in args]
    out = mixture(*inputs)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), [x for x in inputs if isinstance(x, Tensor)])]
