"""The package's cases for timing, with the quickest forms in plain PyTorch where a twin would flatter the kernel."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from faithsum_fast.ops import cases, copy
from faithsum_fast.ops.cases import Case, Shape


def kernel_cases(shape: Shape, dtype: torch.dtype, device: torch.device, documents: int, keys: int) -> Iterator[Case]:
    """Each of the documents has `keys` cached tokens."""
    yield from cases.attention_cases(shape, dtype, device, documents, keys)
    pick, *others = cases.vocabulary_cases(shape, device, documents)
    unfused = partial(_unfused_pick, *pick.kernel.args)
    yield from (pick, pick._replace(name="contrast and pick against the unfused form", twin=unfused), *others)
    yield from cases.layer_cases(shape, dtype, device, 2 * documents)
    yield from cases.product_cases(shape["hidden_size"], shape["hidden_size"], dtype, device)


def _unfused_pick(logits: Tensor, *_: object) -> tuple[Tensor, None]:
    """The least that PyTorch needs for this rule; the twin serves every rule."""
    return (logits[0::2] * 1.5).sub_(logits[1::2], alpha=0.5).argmax(-1), None


def copy_cases(device: torch.device, positions: int = 1024, size: int = 50265, documents: int = 1) -> Iterator[Case]:
    """One decoding step of PROM at 4 beams, against the one-hot twin and against `scatter_add`."""
    ids, args = cases.copy_inputs(device, positions, size, documents)
    logits, attended, gate, _, indicator, weights = args

    def scatter_add() -> Tensor:
        copied = torch.sigmoid(weights[0] * attended + weights[1] * indicator[:, None] + weights[2])
        spread = ids[:, None].expand_as(copied)
        return (gate[..., None] * logits).scatter_add_(2, spread, (1 - gate[..., None]) * copied)

    ours = partial(copy.copy_mixture, *args)
    yield Case("copy mixture against one-hot", ours, partial(copy.copy_mixture_twin, *args), logits.nbytes)
    yield Case("copy mixture against scatter_add", ours, partial(scatter_add), logits.nbytes)
