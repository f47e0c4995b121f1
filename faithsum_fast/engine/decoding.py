"""Python's side of the stepping rule in csrc/engine/decoding.h."""

import operator
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from faithsum_fast.engine.batch import BatchBuilder, StepOutput
from faithsum_fast.engine.config import Speculation
from faithsum_fast.engine.draws import first_draw
from faithsum_fast.engine.requests import Generation, Move, NotFiniteError, Rule
from faithsum_fast.engine.sampler import Choices
from faithsum_fast.engine.sequence import SequenceGroup
from faithsum_fast.ops.attention_plan import HeadSets, NativeReaders
from faithsum_fast.ops.backend import native
from faithsum_fast.ops.vocabulary import NOT_FINITE

_NO_MASS = np.zeros((1, 1), np.float32)


class _Numbering:
    """Numbers the distinct values in use. A freed number holds a blank value, which costs a step nothing."""

    def __init__(self, equal: Callable[[Any, Any], bool], blank: Callable[[Any], Any]) -> None:
        self._equal, self._blank = equal, blank
        self.values: list[Any] = []
        self._users: list[int] = []

    def take(self, value: Any) -> int:
        known = (number for number, each in enumerate(self.values) if self._equal(each, value))
        if (number := next(known, [*self._users, 0].index(0))) == len(self._users):
            self._users.append(0)
        self.values[number : number + 1] = [value]
        self._users[number] += 1
        return number

    def give(self, number: int) -> None:
        self._users[number] -= 1
        if not self._users[number]:
            self.values[number] = self._blank(self.values[number])
        while self._users and not self._users[-1]:
            del self._users[-1], self.values[-1]


class Decoding:
    """Owns the groups whose prompts are cached. Python meets one that it does not watch only at its two ends."""

    def __init__(self) -> None:
        self.state = native.Decoding()
        self._rules, self._head_sets = (
            _Numbering(operator.eq, lambda _: Rule()),
            _Numbering(torch.equal, torch.zeros_like),
        )
        self._members: dict[int, tuple[SequenceGroup, Any, int | None, int, int]] = {}

    def add(self, group: SequenceGroup, owner: Any, speculates: bool, best: int | None = None, ngram: int = 0) -> None:
        """Unless `best` is None, the owner chooses the tokens: from so many of the best, or at 0 from all scores."""
        request, rule = group.request, group.request.rule
        pooling = None if group.source else request.pooling
        numbers = self._rules.take(rule), self._head_sets.take(pooling.head_weights) if pooling else -1
        first_penalised = 0 if rule.convention == "transformers" else len(request.prompt) - request.written
        group.id = self.state.add(
            sequences=[(each.tokens, each.origin, each.lease.spans) for each in group.writers],
            beams=request.beams,
            draft_hint=request.draft_hint,
            max_new_tokens=request.max_new_tokens,
            min_new_tokens=request.min_new_tokens,
            rule=numbers[0],
            end_tokens=list(request.end_tokens),
            first_penalised=-1 if rule.penalty == 1 else first_penalised,
            no_repeat_ngram_size=min(ngram, 2**30),
            sentences=pooling.sentences if pooling else (),
            head_set=numbers[1],
            speculates=speculates,
            chosen_outside=best is not None,
            watched=request.stop is not None or request.watch is not None,
            logged=request.logprobs * (1 + 2 * rule.alternatives),
            first_draw=first_draw(request.seed) + request.written if rule.temperature else None,
        )
        self._members[group.id] = group, owner, best, *numbers

    def remove(self, group: SequenceGroup) -> None:
        if group.id is not None:
            self.state.remove(group.id)
            self._forget(group.id)

    def fork(self, best: int) -> tuple["Decoding", list[SequenceGroup]]:
        """A copy of the groups that can guess, for a draft model to write on. Each is its own owner there."""
        fork = copy(self)
        fork.state, fork._head_sets = self.state.fork(), _Numbering(torch.equal, torch.zeros_like)
        fork._rules = copy(self._rules)
        fork._rules.values = [replace(rule, dola_layers=()) for rule in self._rules.values]  # it has other layers
        groups = [copy(self._members[key][0]) for key in fork.state.ids()]
        fork._members = {group.id: (group, group, best, 0, -1) for group in groups if group.id is not None}
        return fork, groups

    def follow(self, group: SequenceGroup, moves: Sequence[Move]) -> bool:
        """Takes tokens chosen outside. True if they were guessed, so that the next choice is in the same step."""
        return self.state.follow(group.id, moves)

    def read(self, batch: BatchBuilder, speculation: Speculation) -> list[Any]:
        """Adds the groups' rows after the scored ones. Returns the owners who must choose tokens from them."""
        rows, owners = self.state.read(batch.scored_rows, **speculation._asdict()), dict[Any, None]()
        if rows.readers.rows:
            batch.decoding = NativeReaders(rows.readers, HeadSets(self._head_sets.values))
            batch.decoding_inputs, batch.copies = np.stack(rows.inputs), rows.copies
            both = (Choices(list(self._rules.values), **arrays) for arrays in (rows.inside, rows.outside))
            batch.inside, batch.outside = (each if len(each.pairs) else None for each in both)
        for place in rows.placements:
            group, owner, best, *_ = self._members[place.id]
            group.rows = slice(place.first_row, place.first_row + place.rows)
            group.choices, owners[owner] = slice(place.first_choice, place.first_choice + place.choices), None
            batch.best_tokens += [best or 0] * place.choices
            batch.log_totals |= group.request.logprobs
            batch.add_cross(group.source, place.rows)
        return list(owners)

    def record(self, output: StepOutput) -> Iterator[tuple[Any, Generation | Exception]]:
        """Yields the generations chosen inside that have ended, each with its owner."""
        if output.tokens is None:
            return
        mass = _NO_MASS if output.mass is None else output.mass.numpy()
        logprobs = None if output.logprobs is None else output.logprobs.numpy()
        for key, tokens, stopped in self.state.record(output.tokens.numpy(), logprobs, mass):
            group, owner, *_ = self._members[key]
            if (result := self._result(key, group, tokens, stopped)) is not None:
                self.remove(group)
                yield owner, result

    def _result(
        self, key: int, group: SequenceGroup, tokens: list[int], stopped: bool
    ) -> Generation | Exception | None:
        """None if the group goes on. `stopped` says that the last token is an end token, or NOT_FINITE."""
        request = group.request
        try:
            if length := group.stopping_point(tokens, len(tokens) - stopped):
                tokens, stopped = tokens[:length], True
            if not stopped and len(tokens) < request.max_new_tokens:
                if request.watch:
                    request.watch(self._written(key, group, tokens, stopped))
                return None
        except Exception as error:  # the caller's own, so it costs this request alone
            return error
        return NotFiniteError() if tokens[-1] == NOT_FINITE else self._written(key, group, tokens, stopped)

    def _written(self, key: int, group: SequenceGroup, tokens: list[int], stopped: bool) -> Generation:
        request, count, mass, logprobs, alternatives = group.request, len(tokens), None, None, None
        if request.pooling:
            width = len(request.pooling.sentences)
            mass = torch.from_numpy(self.state.mass(key)[: count * width]).view(count, width)
        if request.logprobs:
            rows = np.reshape(self.state.logprobs(key), (-1, 1 + 2 * request.rule.alternatives))[:count]
            logprobs = rows[:, 0].tolist()
            if request.rule.alternatives:
                alternatives = rows[:, 1:].reshape(count, -1, 2)
        reason: Literal["stop", "length"] = "stop" if stopped else "length"
        return Generation(tokens, reason, mass, None, logprobs, alternatives, group.writers[0].cached)

    def _forget(self, key: int) -> None:
        group, _, _, rule, head_set = self._members.pop(key)
        group.id = None
        self._rules.give(rule)
        if head_set >= 0:
            self._head_sets.give(head_set)
