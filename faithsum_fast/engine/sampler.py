"""From final states to tokens: contrast, DoLa, penalties and bans, for all of a step's rows together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.engine.requests import Rule
from faithsum_fast.models.base import Model
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.vocabulary import (
    BANNED,
    NO_ROW,
    NOT_FINITE,
    PENALISED,
    Pairs,
    PickRule,
    contrast_and_pick,
    divergence,
)

DOLA_LOG_CUTOFF = math.log(0.1)
RUN = 64  # tokens

Logits = Callable[[np.ndarray], Tensor]  # from rows of a step to their logits, [rows, vocabulary]


class Picked(NamedTuple):
    """What a choice that is made outside the engine gets: the best tokens, or else all scores and the raw logits."""

    best: Sequence[tuple[float, int]]  # (score, token), best first; none if the logits are not finite
    scores: Tensor | None = None  # [vocabulary]
    logits: Tensor | None = None


class Choices(NamedTuple):
    """Many tokens to pick, as arrays."""

    rules: Sequence[Rule]
    pairs: np.ndarray  # [choices, 2]: the row of the step, and the negative row or NO_ROW
    kinds: np.ndarray  # [choices]: which of the rules
    penalised: np.ndarray  # [any, 2]: a choice and a token, in order of choice
    banned: np.ndarray

    @property
    def fixed(self) -> bool:
        """Whether `pick_rules` is all that the rules say, so that nothing in them depends on the logits."""
        return not any(rule.dola_layers or rule.adaptive for rule in self.rules)

    def pick_rules(self) -> np.ndarray:
        """[choices, 5] fp32"""
        table = np.array([[_pick_rule(rule, False), _pick_rule(rule, True)] for rule in self.rules], np.float32)
        return table[self.kinds, (self.pairs[:, 1] != NO_ROW).astype(int)]

    def marked(self, vocabulary: int) -> np.ndarray:
        """[any, 3]: a choice, a token and its mark. An end token may lie outside the vocabulary, and is left out."""
        listed = np.concatenate([self.penalised, self.banned])
        marks = np.repeat(np.array([PENALISED, BANNED], listed.dtype), [len(self.penalised), len(self.banned)])
        inside = (listed[:, 1] < vocabulary) & ((listed[:, 1] >= 0) | (marks == PENALISED))
        return np.column_stack([listed, marks])[inside]

    def groups(self, logit_rows: int) -> Iterator["Choices"]:
        """Parts that each need about `logit_rows` rows of logits, to bound their memory."""
        rows = np.array([1 + len(rule.dola_layers) for rule in self.rules])[self.kinds] + (self.pairs[:, 1] != NO_ROW)
        group = (rows.cumsum() - rows) // logit_rows
        for start, end in pairwise([0, *(1 + np.flatnonzero(np.diff(group))), len(rows)]):
            marks = [
                each[slice(*each[:, 0].searchsorted([start, end]))] - (start, 0)
                for each in (self.penalised, self.banned)
            ]
            yield Choices(self.rules, self.pairs[start:end], self.kinds[start:end], *marks)


class Sampler:
    """Picks tokens from one step's rows. It computes their logits a few at a time, and keeps none."""

    def __init__(
        self, model: Model, logits: Logits, early: Mapping[int, Tensor], logit_rows: int, awaited: Tensor | None
    ) -> None:
        self._model, self._logits, self._early, self._logit_rows = model, logits, early, logit_rows
        self._awaited = awaited

    def tokens(self, choices: Choices) -> Tensor:
        """[choices], on the device. Nothing here waits for it."""
        return torch.cat([self._pick(group, False)[0] for group in choices.groups(self._logit_rows)])

    def picks(self, choices: Choices, best_tokens: Sequence[int]) -> list[Picked]:
        """For each choice, that many of its best tokens, or at 0 all its scores."""
        picks: list[Picked] = []
        for group in choices.groups(self._logit_rows):
            tokens, scores, logits, rows = self._pick(group, True)
            assert scores is not None
            counts = best_tokens[len(picks) : len(picks) + len(rows)]
            best = _best(scores, max(counts)) if any(counts) else ()
            for i, token in enumerate(tokens.tolist()):
                listed = best[i] if counts[i] and token != NOT_FINITE else ()
                picks.append(Picked(listed) if counts[i] else Picked((), scores[i], logits[rows[i]]))
        return picks

    def _pick(self, choices: Choices, keep_scores: bool) -> tuple[Tensor, Tensor | None, Tensor, np.ndarray]:
        """Tokens and their scores; the logits, and each choice's own row in them."""
        device, needed = self._model.device, choices.pairs != NO_ROW
        logits = self._logits(choices.pairs[needed])
        local = np.where(needed, needed.cumsum().reshape(-1, 2) - 1, NO_ROW)
        pairs, rules, marks = Pairs(local, device), upload(choices.pick_rules(), device), None
        for kind, rule in enumerate(choices.rules):
            if not (rule.dola_layers or rule.adaptive) or not len(own := np.flatnonzero(choices.kinds == kind)):
                continue
            index = upload(own, device)
            if rule.dola_layers:
                logits, furthest = self._add_early(logits, local[own, 0], choices.pairs[own, 0], rule.dola_layers)
                pairs.tensor[index, 1] = furthest
            else:
                alpha = torch.maximum(rules[index, 1], divergence(logits, Pairs(local[own], device)))
                rules[index, :2] = torch.stack([1 + alpha, alpha], 1)
        if len(choices.penalised) or len(choices.banned):
            marked = filled(upload(choices.marked(logits.shape[1]), device), self._awaited)
            marks = marks_of(marked, len(local), logits)
        return *contrast_and_pick(logits, pairs, rules, marks, keep_scores), logits, local[:, 0]

    def _add_early(
        self, logits: Tensor, own_rows: np.ndarray, step_rows: np.ndarray, layers: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """DoLa: appends the early layers' logits, and finds for each of the rows the one that differs most."""
        device, first, count = logits.device, len(logits), len(own_rows)
        index = upload(step_rows, device)
        # As in transformers 4, early states meet the output layer without the final norm.
        states = torch.cat([self._early[layer].index_select(0, index) for layer in layers])
        logits = torch.cat([logits, self._model.project(states).to(logits.dtype)])
        contrasts = Pairs(np.stack([np.tile(own_rows, len(layers)), np.arange(first, len(logits))], 1), device)
        furthest = divergence(logits, contrasts, from_mixture=True).view(-1, count).argmax(0, keepdim=True)
        return logits, contrasts.tensor[:, 1].view(-1, count).gather(0, furthest)[0]


def _best(scores: Tensor, top: int) -> Sequence[Sequence[tuple[float, int]]]:
    """`topk` on [rows, vocabulary]. It is slow on long rows, so it reads only the runs that peak highest."""
    rows, vocabulary = scores.shape
    tokens, whole = torch.arange(vocabulary, device=scores.device), vocabulary // RUN * RUN
    runs = scores[:, :whole].unflatten(1, (-1, RUN)).amax(2).topk(min(top, whole // RUN)).indices
    near = torch.cat([(runs[..., None] * RUN + tokens[:RUN]).flatten(1), tokens[whole:].expand(rows, -1)], 1)
    values, places = scores.gather(1, near).topk(min(top, vocabulary))
    return [list(zip(*row, strict=True)) for row in zip(values.tolist(), near.gather(1, places).tolist(), strict=True)]


def _pick_rule(rule: Rule, contrasted: bool) -> PickRule:
    if rule.dola_layers:
        return PickRule(1.0, 1.0, rule.penalty, normalise=True, log_cutoff=DOLA_LOG_CUTOFF)
    if contrasted:
        return PickRule(1 + rule.alpha, rule.alpha, rule.penalty, normalise=rule.convention == "transformers")
    return PickRule(penalty=rule.penalty, normalise=rule.log_probabilities)


def filled(numbers: Tensor, awaited: Tensor | None) -> Tensor:
    """Replaces each placeholder, a negative number, by its token among those that the host still awaits."""
    return numbers if awaited is None else torch.where(numbers < 0, awaited[numbers.clamp(max=0)], numbers)


def marks_of(marked: Tensor, choices: int, logits: Tensor) -> Tensor:
    """[choices, vocabulary] uint8, from the rows of `Choices.marked`. A row of zeros is padding."""
    size, (owners, tokens, kinds) = choices * logits.shape[1], marked.long().T
    marks, places = output_like(logits, (size + 1,), torch.uint8).zero_(), owners * logits.shape[1] + tokens
    for mark in (PENALISED, BANNED):  # rows with another mark all write to the spare last byte
        marks.index_fill_(0, places.masked_fill(kinds != mark, size), mark)
    return marks[:size].view(choices, -1)


def log_odds(logits_of: Logits, rows: Sequence[int], targets: Sequence[int], logit_rows: int) -> Tensor:
    """z[target] − logsumexp(z[others]) for each of the rows, on the CPU."""
    parts = []
    for start in range(0, len(targets), logit_rows):
        logits = logits_of(np.array(rows[start : start + logit_rows])).float()
        index = upload(np.array(targets[start : start + logit_rows]), logits.device)[:, None]
        chosen = logits.gather(1, index)
        most = logits.scatter_(1, index, -math.inf).amax(1, keepdim=True)
        weights = logits.sub_(most).exp_()
        if len(weights) == 1:  # torch would split a lone row among its threads, and so sum it in another order
            weights = weights.repeat(2, 1)
        parts.append(chosen - most - weights.sum(1, keepdim=True)[: len(most)].log())
    return torch.cat(parts)[:, 0].cpu()
