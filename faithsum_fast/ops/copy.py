"""PROM's copy mixture: copy weights, their sum by source id and the gated mixture, with no one-hot matrix."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import DTYPE_CODES, TWIN, backend_for, native, require

_CODES = DTYPE_CODES | {torch.float64: 3}
_INPUTS = "Tensor logits, Tensor attention, Tensor gate, Tensor? indicator, Tensor? weights, Tensor ids, Tensor order"


class Sources(NamedTuple):
    """Each document's ids, sorted once for all its steps and beams."""

    ids: Tensor  # [documents, positions] int32; padding comes last, as the id `vocabulary`
    order: Tensor  # [documents, positions] int32: where each of those ids stands in the source
    vocabulary: int

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor, vocabulary: int) -> "Sources":
        """ids and mask are [documents, positions]; the mask is 0 at padding. This waits for the device."""
        real = mask.bool()
        if (real & ((ids < 0) | (ids >= vocabulary))).any():
            raise FaithsumError(f"a source id is outside the vocabulary of {vocabulary}")
        if not real.any(1).all():
            raise FaithsumError("a source has no tokens")
        ordered, order = ids.masked_fill(~real, vocabulary).sort(stable=True)
        return cls(ordered.int().contiguous(), order.int().contiguous(), vocabulary)


def copy_mixture_twin(
    logits: Tensor,
    attention: Tensor,
    gate: Tensor,
    sources: Sources,
    indicator: Tensor | None = None,
    weights: Tensor | None = None,
    probabilities: bool = False,
) -> Tensor:
    """With the one-hot matrix [documents, positions, vocabulary] that the kernels avoid."""
    ids = torch.empty_like(sources.ids).scatter(1, sources.order.long(), sources.ids).long()
    one_hot = attention.new_zeros(*ids.shape, sources.vocabulary + 1).scatter_(2, ids[..., None], 1)[..., :-1]
    copy = attention
    if indicator is not None and weights is not None:
        copy = torch.sigmoid(weights[0] * attention + weights[1] * indicator[:, None] + weights[2])
    copied, gate, logits = copy @ one_hot, gate[..., None], logits.to(attention.dtype)
    if not probabilities:
        return gate * logits + (1 - gate) * copied
    return torch.log(gate * F.softmax(logits, -1) + (1 - gate) * copied / copied.sum(-1, keepdim=True))


def copy_mixture(
    logits: Tensor,
    attention: Tensor,
    gate: Tensor,
    sources: Sources,
    indicator: Tensor | None = None,
    weights: Tensor | None = None,
    probabilities: bool = False,
) -> Tensor:
    """Returns g·l + (1−g)·K, or with `probabilities` log(g·softmax(l) + (1−g)·K/ΣK). It is differentiable once.

    K(v) sums k_i = σ(w₀·a_i + w₁·c_i + w₂) over the source positions that hold id v. With no indicator and weights,
    k_i = a_i, as in a pointer-generator. A document's beams are its steps.

    logits l is [documents, steps, vocabulary], attention a [documents, steps, positions], gate g [documents, steps],
    indicator c [documents, positions] and weights w [3].
    All but the logits, and the result, are fp32; with fp64 logits they are fp64.
    """
    if logits.shape[-1] != sources.vocabulary:
        raise ValueError(f"the logits have {logits.shape[-1]} ids and the sources {sources.vocabulary}")
    if obstacle := logits.is_cuda and cuda_obstacle(logits.device):
        warnings.warn(f"{obstacle}, so PROM uses a slow one-hot form", stacklevel=2)
    if obstacle or backend_for(logits.device) == TWIN:

        def alone(at: slice) -> Tensor:  # one document at a time, since its one-hot matrix takes 206 MB in BART
            own = Sources(sources.ids[at], sources.order[at], sources.vocabulary)
            copying = None if indicator is None else indicator[at], weights, probabilities
            return copy_mixture_twin(logits[at], attention[at], gate[at], own, *copying)

        return torch.cat([alone(slice(index, index + 1)) for index in range(len(logits))])
    return torch.ops.faithsum.copy_mixture(logits, attention, gate, indicator, weights, *sources[:2], probabilities)


@cache
def cuda_obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernel cannot run on this GPU, or None if it can."""
    if torch.version.hip:
        return "the CUDA kernel does not run on ROCm"
    if native.cuda_build is None:
        return "faithsum_fast was built without CUDA"
    one = torch.ones(1, 1, 1, dtype=torch.float32, device=device)
    ids = torch.zeros_like(one[0], dtype=torch.int32)
    try:  # only a launch shows that the build has code for this card, and that the driver is new enough for it
        _forward(one, one, one[0], None, None, ids, ids, False)
    except RuntimeError as error:
        return f"the kernel built with CUDA {native.cuda_build} does not start on {device} ({error})"
    return None


def _real(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _launch(
    inputs: tuple[Any, ...],
    probabilities: bool,
    grad_out: Tensor | None,
    out: Tensor,
    grad_copy: Tensor | None = None,
    grad_gate: Tensor | None = None,
) -> None:
    """Runs the forward pass, or with `grad_out` the backward pass, where `out` gets the gradient of the logits."""
    inputs = tuple(None if tensor is None else tensor.contiguous() for tensor in inputs)
    logits, attention, gate, indicator, weights, ids, order = inputs
    (documents, steps, vocabulary), positions, real, device = logits.shape, ids.shape[-1], _real(logits), logits.device
    if logits.dtype not in _CODES or (indicator is None) != (weights is None):
        raise ValueError("logits must be floating-point, and indicator and weights given together")
    require("attention", attention, (documents, steps, positions), real, device)
    require("gate", gate, (documents, steps), real, device)
    require("ids", ids, (documents, positions), torch.int32, device)
    require("order", order, (documents, positions), torch.int32, device)
    if indicator is not None:
        require("indicator", indicator, (documents, positions), real, device)
        require("weights", weights, (3,), real, device)
    if grad_out is not None:
        require("grad_out", grad_out := grad_out.contiguous(), logits.shape, real, device)
    if not logits.numel():
        return
    fields = dict(  # noqa: C408
        logits=logits, attention=attention, gate=gate, indicator=indicator, weights=weights, ids=ids, order=order,
        grad_out=grad_out, out=out, grad_copy=grad_copy, grad_gate=grad_gate,
        documents=documents, steps=steps, positions=positions, vocabulary=vocabulary, probabilities=probabilities,
    )  # fmt: skip
    if logits.is_cuda:
        with torch.cuda.device(device):
            native.copy_on_cuda(_CODES[logits.dtype], torch.cuda.current_stream(device).cuda_stream, **fields).run()
    else:
        native.copy_on_cpu(_CODES[logits.dtype], torch.get_num_threads(), **fields).run()


def _forward_output(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=_real(logits))


def _forward(*args: Any) -> Tensor:
    out = _forward_output(*args)
    _launch(args[:-1], args[-1], None, out)
    return out


def _backward_outputs(_: Tensor, logits: Tensor, attention: Tensor, gate: Tensor, *__: Any) -> tuple[Tensor, ...]:
    return _forward_output(logits), attention.new_zeros(attention.shape), gate.new_empty(gate.shape)  # padding stays 0


def _backward(grad_out: Tensor, *args: Any) -> tuple[Tensor, ...]:
    outputs = _backward_outputs(grad_out, *args)
    _launch(args[:-1], args[-1], grad_out, *outputs)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.probabilities = inputs[-1]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    _, attention, _, indicator, weights, _, _ = saved
    grad_logits, grad_copy, grad_gate = torch.ops.faithsum.copy_mixture_backward(grad_out, *saved, ctx.probabilities)
    if indicator is None:
        return grad_logits, grad_copy, grad_gate, None, None, None, None, None
    by_position = grad_copy.sum(1)
    grad_weights = torch.stack([(grad_copy * attention).sum(), (by_position * indicator).sum(), by_position.sum()])
    return grad_logits, grad_copy * weights[0], grad_gate, by_position * weights[1], grad_weights, None, None, None


for _name, _schema, _kernel, _outputs in (
    ("copy_mixture", f"({_INPUTS}, bool probabilities) -> Tensor", _forward, _forward_output),
    (
        "copy_mixture_backward",
        f"(Tensor grad_out, {_INPUTS}, bool probabilities) -> (Tensor, Tensor, Tensor)",
        _backward,
        _backward_outputs,
    ),
):
    torch.library.define(f"faithsum::{_name}", _schema)
    torch.library.impl(f"faithsum::{_name}", ("cpu", "cuda"), _kernel)
    torch.library.register_fake(f"faithsum::{_name}", _outputs)
torch.library.register_autograd("faithsum::copy_mixture", _gradients, setup_context=_save)
