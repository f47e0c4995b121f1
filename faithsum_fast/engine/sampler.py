"""From final states to tokens: contrast, DoLa, penalties, bans and sampling, for all of a step's rows together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.engine.draws import sample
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
SCORED_SHARE = 16  # one in so many of the logits' rows is sampled at once, since sorting takes several copies

Logits = Callable[[np.ndarray], Tensor]  # from rows of a step to their logits, [rows, vocabulary]


class Picked(NamedTuple):
    """What a choice that is made outside the engine gets: the best tokens, or else all scores and the raw logits."""

    best: Sequence[tuple[float, int]]  # (score, token), best first; none if the logits are not finite
    scores: Tensor | None = None  # [vocabulary]
    logits: Tensor | None = None
    log_total: float = 0.0  # beside the best tokens, if asked for: the log-sum-exp of all scores


class Choices(NamedTuple):
    """Many tokens to pick, as arrays."""

    rules: Sequence[Rule]
    pairs: np.ndarray  # [choices, 2]: the row of the step, and the negative row or NO_ROW
    kinds: np.ndarray  # [choices]: which of the rules
    penalised: np.ndarray  # [any, 2]: a choice and a token, in order of choice
    banned: np.ndarray
    draws: np.ndarray = np.empty((0, 2), np.int64)  # [any, 2]: a choice that is sampled, and the number of its draw
    logged: np.ndarray = np.empty(0, np.int32)  # [any]: the choices whose log-probability is needed

    @property
    def fixed(self) -> bool:
        """Whether the best token under `pick_rules` is all that is wanted, so that a graph can pick it."""
        by_logits = any(rule.dola_layers or rule.adaptive for rule in self.rules)
        return not (by_logits or len(self.draws) or len(self.logged))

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
            penalised, banned, draws = (
                each[slice(*each[:, 0].searchsorted([start, end]))] - (start, 0)
                for each in (self.penalised, self.banned, self.draws)
            )
            logged = self.logged[slice(*self.logged.searchsorted([start, end]))] - start
            yield Choices(self.rules, self.pairs[start:end], self.kinds[start:end], penalised, banned, draws, logged)


class _Picking(NamedTuple):
    """What `contrast_and_pick` takes."""

    logits: Tensor
    pairs: Pairs
    rules: Tensor
    marks: Tensor | None

    def scores(self, index: Tensor) -> Tensor:
        """[index, vocabulary], of some of the choices."""
        rules, marks = (
            self.rules.index_select(0, index),
            None if self.marks is None else self.marks.index_select(0, index),
        )
        _, scores = contrast_and_pick(self.logits, self.pairs.select(index), rules, marks, keep_scores=True)
        assert scores is not None
        return scores


class Sampler:
    """Picks tokens from one step's rows. It computes their logits a few at a time, and keeps none."""

    def __init__(
        self, model: Model, logits: Logits, early: Mapping[int, Tensor], logit_rows: int, awaited: Tensor | None
    ) -> None:
        self._model, self._logits, self._early, self._logit_rows = model, logits, early, logit_rows
        self._awaited = awaited

    def tokens(self, choices: Choices) -> tuple[Tensor, Tensor | None]:
        """[choices] on the device, and their log-probabilities if any is logged. Nothing here waits for it.

        Those are [choices, 1 + 2 × alternatives]: the token's own, then each alternative's id and log-probability.
        """
        tokens, logprobs = [], []
        for group in choices.groups(self._logit_rows):
            picking, _ = self._picking(group)
            tokens.append(contrast_and_pick(*picking)[0])
            self._sample(picking, group, tokens[-1])
            if len(choices.logged):
                logprobs.append(self._logprobs(picking, group, tokens[-1]))
            del picking  # before the next group's logits are made
        return torch.cat(tokens), torch.cat(logprobs) if logprobs else None

    def picks(self, choices: Choices, best_tokens: Sequence[int], log_totals: bool) -> list[Picked]:
        """For each choice, that many of its best tokens, or at 0 all its scores."""
        picks: list[Picked] = []
        for group in choices.groups(self._logit_rows):
            picking, rows = self._picking(group)
            tokens, scores = contrast_and_pick(*picking, keep_scores=True)
            assert scores is not None
            counts = best_tokens[len(picks) : len(picks) + len(rows)]
            best = _best(scores, max(counts)) if any(counts) else ()
            totals = _log_totals(scores) if log_totals else [0.0] * len(rows)
            for i, token in enumerate(tokens.tolist()):
                listed = best[i] if counts[i] and token != NOT_FINITE else ()
                picks.append(
                    Picked(listed, log_total=totals[i]) if counts[i] else Picked((), scores[i], picking.logits[rows[i]])
                )
        return picks

    def _sample(self, picking: _Picking, choices: Choices, tokens: Tensor) -> None:
        """Puts drawn tokens in place of the best ones, for the choices that sample. No other's scores are written."""
        for own, draws in (part.T.copy() for part in self._few_at_a_time(choices.draws)):
            index, rules = upload(own, tokens.device), [choices.rules[kind] for kind in choices.kinds[own]]
            temperatures, top_ps = np.array([(rule.temperature, rule.top_p) for rule in rules], np.float64).T
            scores, best = picking.scores(index), tokens.index_select(0, index)
            # An infinite score leaves nothing to draw from, or no choice.
            drawable = (best != NOT_FINITE) & scores.gather(1, best.clamp(min=0)[:, None])[:, 0].isfinite()
            tokens.index_copy_(0, index, torch.where(drawable, sample(scores, draws, temperatures, top_ps), best))

    def _logprobs(self, picking: _Picking, choices: Choices, tokens: Tensor) -> Tensor:
        most = max(rule.alternatives for rule in choices.rules)
        logprobs = tokens.new_zeros(len(tokens), 1 + 2 * most, dtype=torch.float32)
        for own in self._few_at_a_time(choices.logged):
            index = upload(own.astype(np.int64), tokens.device)
            chosen = tokens.index_select(0, index).clamp(min=0)[:, None]
            rows = picking.scores(index).log_softmax(1)
            columns = [rows.gather(1, chosen)]
            if most:
                values, ids = rows.topk(most)
                columns.append(torch.stack([ids.float(), values], 2).flatten(1))
            logprobs.index_copy_(0, index, torch.cat(columns, 1))
        return logprobs

    def _few_at_a_time(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        most = max(1, self._logit_rows // SCORED_SHARE)
        return (rows[start : start + most] for start in range(0, len(rows), most))

    def _picking(self, choices: Choices) -> tuple[_Picking, np.ndarray]:
        """With each choice's own row in the logits."""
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
        return _Picking(logits, pairs, rules, marks), local[:, 0]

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


def _log_totals(scores: Tensor) -> list[float]:
    """Each row's log-sum-exp. `logsumexp` would sum a lone row in another order than one in a batch."""
    return (scores.amax(1) - scores.log_softmax(1).amax(1)).tolist()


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
