"""From final states to tokens: contrast, DoLa, penalties and bans, for all of a step's rows together."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.engine.requests import Rule
from faithsum_fast.models.base import Model
from faithsum_fast.ops.vocabulary import BANNED, NO_ROW, PENALISED, PickRule, contrast_and_pick, divergence

DOLA_LOG_CUTOFF = math.log(0.1)
RUN = 64  # tokens

Logits = Callable[[Sequence[int]], Tensor]  # from rows of a step to their logits, [rows, vocabulary]


class Choice(NamedTuple):
    """One token to pick."""

    rule: Rule
    row: int  # of the step
    negative_row: int | None
    penalised: Collection[int]
    banned: Collection[int]
    keep_scores: bool
    top: int = 0  # how many of the best tokens to list


class Picked(NamedTuple):
    token: int
    scores: Tensor | None  # [vocabulary], if asked for
    logits: Tensor | None
    best: Sequence[tuple[float, int]]  # (score, token), best first; at least the `top` asked for


def choose(
    model: Model, logits: Logits, early: Mapping[int, Tensor], choices: Sequence[Choice], logit_rows: int
) -> Iterator[Picked]:
    """Works in groups that need about `logit_rows` rows of logits, to bound their memory."""
    start = rows = 0
    for end, choice in enumerate(choices, 1):
        rows += 1 + (choice.negative_row is not None) + len(choice.rule.dola_layers)
        if rows >= logit_rows or end == len(choices):
            yield from _choose_group(model, logits, early, choices[start:end])
            start, rows = end, 0


def _choose_group(
    model: Model, logits_of: Logits, early: Mapping[int, Tensor], choices: Sequence[Choice]
) -> Iterator[Picked]:
    rows: list[int] = []
    pairs = []
    for choice in choices:
        pairs.append((len(rows), NO_ROW if choice.negative_row is None else len(rows) + 1))
        rows += [choice.row] if choice.negative_row is None else [choice.row, choice.negative_row]
    logits = logits_of(rows)

    if candidates := [(i, layer) for i, choice in enumerate(choices) for layer in choice.rule.dola_layers]:
        # As in transformers 4, early states meet the output layer without the final norm.
        states = torch.stack([early[layer][choices[i].row] for i, layer in candidates])
        logits = torch.cat([logits, model.project(states).to(logits.dtype)])
        contrasts = [(pairs[i][0], len(rows) + n) for n, (i, _) in enumerate(candidates)]
        furthest: dict[int, float] = {}
        distances = divergence(logits, contrasts, from_mixture=True).tolist()
        for (i, _), pair, distance in zip(candidates, contrasts, distances, strict=True):
            if distance > furthest.get(i, -math.inf):
                furthest[i], pairs[i] = distance, pair

    rules = torch.tensor([_pick_rule(choice) for choice in choices], dtype=torch.float32, device=logits.device)
    if adaptive := [i for i, choice in enumerate(choices) if choice.rule.adaptive]:
        alpha = torch.maximum(rules[adaptive, 1], divergence(logits, [pairs[i] for i in adaptive]))
        rules[adaptive, :2] = torch.stack([1 + alpha, alpha], 1)

    top, keep_scores = max(choice.top for choice in choices), any(choice.keep_scores for choice in choices)
    tokens, scores = contrast_and_pick(logits, pairs, rules, _marks(choices, logits), keep_scores or top > 0)
    best = _best(scores, top) if scores is not None and top else [()] * len(choices)
    for i, token in enumerate(tokens.tolist()):
        if scores is not None and keep_scores:
            yield Picked(token, scores[i], logits[pairs[i][0]], best[i])
        else:
            yield Picked(token, None, None, best[i])


def _best(scores: Tensor, top: int) -> Sequence[Sequence[tuple[float, int]]]:
    """`topk` of each row of [rows, vocabulary]. It is slow on long rows, so it looks only in the best runs."""
    rows, vocabulary = scores.shape
    tokens, whole = torch.arange(vocabulary, device=scores.device), vocabulary // RUN * RUN
    runs = scores[:, :whole].unflatten(1, (-1, RUN)).amax(2).topk(min(top, whole // RUN)).indices
    near = torch.cat([(runs[..., None] * RUN + tokens[:RUN]).flatten(1), tokens[whole:].expand(rows, -1)], 1)
    values, places = scores.gather(1, near).topk(min(top, vocabulary))
    return [list(zip(*row, strict=True)) for row in zip(values.tolist(), near.gather(1, places).tolist(), strict=True)]


def _pick_rule(choice: Choice) -> PickRule:
    rule = choice.rule
    if rule.dola_layers:
        return PickRule(1.0, 1.0, rule.penalty, normalise=True, log_cutoff=DOLA_LOG_CUTOFF)
    if choice.negative_row is not None:
        return PickRule(1 + rule.alpha, rule.alpha, rule.penalty, normalise=rule.convention == "transformers")
    return PickRule(penalty=rule.penalty, normalise=rule.log_probabilities)


def _marks(choices: Sequence[Choice], logits: Tensor) -> Tensor | None:
    """[choices, vocabulary] uint8, or None if no token is marked."""
    marks, vocabulary = None, logits.shape[1]
    for mark, lists in ((PENALISED, [c.penalised for c in choices]), (BANNED, [c.banned for c in choices])):
        marked = [
            row * vocabulary + token for row, tokens in enumerate(lists) for token in tokens if token < vocabulary
        ]
        if marked:
            marks = logits.new_zeros((len(choices), vocabulary), dtype=torch.uint8) if marks is None else marks
            marks.view(-1).index_fill_(0, torch.from_numpy(np.array(marked)).to(logits.device), mark)
    return marks


def log_odds(logits_of: Logits, rows: Sequence[int], targets: Sequence[int], logit_rows: int) -> Tensor:
    """z[target] − logsumexp(z[others]) for each of the rows, on the CPU."""
    parts = []
    for start in range(0, len(targets), logit_rows):
        logits = logits_of(rows[start : start + logit_rows]).float()
        index = torch.tensor(targets[start : start + logit_rows], device=logits.device)[:, None]
        chosen = logits.gather(1, index)
        most = logits.scatter_(1, index, -math.inf).amax(1, keepdim=True)
        parts.append(chosen - most - logits.sub_(most).exp_().sum(1, keepdim=True).log())
    return torch.cat(parts)[:, 0].cpu()
