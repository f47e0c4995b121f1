"""Reductions over the vocabulary: contrast and pick, and the divergence of two distributions."""

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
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

NO_ROW = -1
NOT_FINITE = -1  # in place of a token, for logits with a NaN or +infinity
PENALISED, BANNED = 1, 2  # bits of a mark


class PickRule(NamedTuple):
    """One row of the `rules` that `contrast_and_pick` takes."""

    positive_weight: float = 1.0
    negative_weight: float = 0.0
    penalty: float = 1.0
    normalise: bool = False  # contrast log-probabilities instead of logits
    log_cutoff: float = -math.inf  # drop tokens whose positive logit is this far below the best


class Pairs:
    """Pairs of rows of some logits, with their bounds known on the host so that no kernel reads outside them."""

    def __init__(self, pairs: np.ndarray | Sequence[tuple[int, int]], device: torch.device) -> None:
        table = np.array(pairs, np.int32).reshape(-1, 2)
        self.lowest, self.highest = table.min(0).tolist(), int(table.max())
        self.tensor = upload(table, device)  # [pairs, 2]

    def select(self, index: Tensor) -> "Pairs":
        """Some of them, which lie within the same bounds."""
        some = copy(self)
        some.tensor = self.tensor.index_select(0, index)
        return some


def contrast_and_pick_twin(
    logits: Tensor, pairs: Pairs, rules: Tensor, marks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    first, second = pairs.tensor.T
    positive_weight, negative_weight, penalty, normalise, log_cutoff = rules.T[..., None]
    raw, negative = logits[first].float(), logits[second].float()
    finite = (raw < math.inf).all(-1) & ((negative < math.inf).all(-1) | (second == NO_ROW))
    positive = torch.where(normalise != 0, raw.log_softmax(-1), raw)
    negative = torch.where(normalise != 0, negative.log_softmax(-1), negative)
    scores = positive_weight * positive - torch.where(second[:, None] == NO_ROW, 0, negative_weight * negative)
    if marks is not None:
        penalised = torch.where(scores < 0, scores * penalty, scores / penalty)
        scores = torch.where(marks & PENALISED != 0, penalised, scores).masked_fill(marks & BANNED != 0, -math.inf)
    scores = scores.masked_fill(raw < raw.amax(-1, keepdim=True) + log_cutoff, -math.inf)
    return torch.where(finite, scores.argmax(-1), NOT_FINITE), scores


def contrast_and_pick(
    logits: Tensor,
    pairs: Pairs,
    rules: Tensor,
    marks: Tensor | None = None,
    keep_scores: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Picks the best token of w₊·z₊ − w₋·z₋ after the repetition penalty, in fp32; the first on ties.

    logits is [any, vocabulary]. Each of the n pairs names its positive row and its negative row or NO_ROW.
    rules is [n, 5] fp32, a PickRule a row; marks is [n, vocabulary] uint8 of PENALISED and BANNED.
    Returns tokens [n], which may be NOT_FINITE, and if asked the scores [n, vocabulary].
    """
    table = _pair_table(logits, pairs, lowest_second=NO_ROW)
    rows, vocabulary, device = len(table), logits.shape[1], logits.device
    require("rules", rules, (rows, len(PickRule._fields)), torch.float32, device)
    if marks is not None:
        require("marks", marks, (rows, vocabulary), torch.uint8, device)
    backend = backend_for(device)
    if backend == TWIN:
        tokens, all_scores = contrast_and_pick_twin(logits, pairs, rules, marks)
        return tokens, all_scores if keep_scores else None
    tokens = logits.new_empty(rows, dtype=torch.int64)
    scores = output_like(rules, (rows, vocabulary)) if keep_scores else None
    if backend == TRITON:
        triton_kernels("vocabulary").contrast_and_pick(logits, table, rules, marks, tokens, scores)
    else:
        run_native(
            backend, "pick", logits.dtype,
            logits=logits, pairs=table, rules=rules, marks=marks, tokens=tokens, scores=scores, rows=rows,
            vocabulary=vocabulary,
        )  # fmt: skip
    return tokens, scores


def divergence_twin(logits: Tensor, pairs: Pairs, from_mixture: bool = False) -> Tensor:
    log_p, log_q = logits[pairs.tensor.T].double().log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    total = kl(log_m, log_p) + kl(log_m, log_q) if from_mixture else kl(log_p, log_m) + kl(log_q, log_m)
    return (total / 2).float()


def divergence(logits: Tensor, pairs: Pairs, from_mixture: bool = False) -> Tensor:
    """The Jensen-Shannon divergence in nats, [n], between the softmaxes of each pair of rows of finite logits.

    With m = (p+q)/2 that is ½[KL(p‖m) + KL(q‖m)]. `from_mixture` gives DoLa's ½[KL(m‖p) + KL(m‖q)] instead.
    """
    table = _pair_table(logits, pairs, lowest_second=0)
    backend = backend_for(logits.device)
    if backend == TWIN:
        return divergence_twin(logits, pairs, from_mixture)
    out = logits.new_empty(len(table), dtype=torch.float32)
    if backend == TRITON:
        triton_kernels("vocabulary").divergence(logits, table, out, from_mixture)
    else:
        run_native(
            backend, "divergence", logits.dtype,
            logits=logits, pairs=table, out=out, rows=len(table), vocabulary=logits.shape[1], from_mixture=from_mixture,
        )  # fmt: skip
    return out


def _pair_table(logits: Tensor, pairs: Pairs, lowest_second: int) -> Tensor:
    rows, vocabulary = logits.shape
    require("logits", logits, (rows, vocabulary), float_dtype("logits", logits), logits.device)
    if pairs.lowest[0] < 0 or pairs.lowest[1] < lowest_second or pairs.highest >= rows:
        raise ValueError(f"pairs must name rows of the logits, of which there are {rows}")
    require("pairs", pairs.tensor, (len(pairs.tensor), 2), torch.int32, logits.device)
    return pairs.tensor
