"""A job is a request in progress: it puts its streams' tokens into a step, and records what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faithsum_fast.engine.beams import Beams, repeating_tokens
from faithsum_fast.engine.choosing import Choice, Logits, Picked, log_odds
from faithsum_fast.engine.requests import Call, Fork, Generate, Generation, Lockstep, Request, Score, Search
from faithsum_fast.engine.rows import Row, check_fit, source_stream, streams_of
from faithsum_fast.engine.streams import Batch, Stream
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.ops.attention_plan import PIECE_SENTENCES


class Outputs(NamedTuple):
    logits: Logits
    mass: Tensor | None  # [read rows, sentences], on the CPU; the next step may overwrite it
    by_head: list[Tensor] | None  # as in ForwardBatch
    gates: list[float] | None  # PROM's, for each read row
    picks: Iterator[Picked]  # for all jobs' choices, in order


class Job:
    streams: list[Stream]
    done = False
    result: Any = None


class Greedy(Job):
    """It joins the run's Decoding as soon as its prefill is in."""

    def __init__(self, request: Generate, model: Model) -> None:
        if request.beams > 1 or request.source is not None:
            raise ValueError("beams and sources need a Search or a Lockstep")
        beams, negative = streams_of(request, model, request.pooling)
        self.request, self.streams = request, beams + negative


class Calling(Job):
    """It takes part in no step."""

    def __init__(self, request: Call) -> None:
        self.request, self.streams = request, []


class Forking(Job):
    def __init__(self, request: Fork) -> None:
        self.recipes, self.streams = request.recipes, []
        self._left, self.result = len(request.recipes), [None] * len(request.recipes)

    def record(self, index: int, result: Any) -> bool:
        """True for the last of its recipes."""
        self.result[index], self._left = result, self._left - 1
        self.done = not self._left
        return self.done


def call_together(calls: Sequence[Calling]) -> None:
    for function in dict.fromkeys(call.request.function for call in calls):
        own = [call for call in calls if call.request.function == function]
        results = iter(function([item for call in own for item in call.request.items]))
        for call in own:
            call.done, call.result = True, list(islice(results, len(call.request.items)))


class Stepped(Job, ABC):
    """It takes part in each step by itself."""

    @abstractmethod
    def read(self, batch: Batch) -> list[Choice]:
        """Adds the rows whose output it needs, once its prefill is in. Returns the tokens to pick from them."""

    @abstractmethod
    def record(self, outputs: Outputs) -> None:
        """Takes its share of the step that it last read in."""


def start(request: Request, model: Model, logit_rows: int) -> Job:
    if isinstance(request, Call):
        return Calling(request)
    if isinstance(request, Fork):
        return Forking(request)
    if isinstance(request, Score):
        return _Scoring(request, model, logit_rows)
    if isinstance(request, Search):
        return _Searching(request, model)
    return Greedy(request, model) if isinstance(request, Generate) else _Lockstep(request, model)


class _Searching(Stepped):
    def __init__(self, request: Search, model: Model) -> None:
        generate = request.generate
        self._search, self._row = request, Row(generate, model)
        self.streams = self._row.streams
        # With one beam, stopping at the first end token makes the search greedy decoding.
        early_stopping = generate.beams == 1 or request.early_stopping
        limits = generate.max_new_tokens, len(generate.end_tokens)
        self._beams = Beams(generate.beams, request.length_penalty, early_stopping, *limits)
        self._mass: list[Tensor] = []  # of each step, [beams, sentences]
        self._gates: list[list[float]] = []

    def _forced(self) -> Sequence[int]:
        search, generated = self._search, self._row.generated
        last = search.forced_last if generated == search.generate.max_new_tokens - 1 else ()
        return last or (search.forced_first if generated == 0 else ())

    def read(self, batch: Batch) -> list[Choice]:
        choices, size = self._row.read(batch), self._search.no_repeat_ngram_size
        if self._forced():
            return []
        return [
            choice._replace(banned=[*choice.banned, *repeating_tokens(beam.tokens, size)], top=self._beams.candidates)
            for choice, beam in zip(choices, self._row.beams, strict=True)
        ]

    def record(self, outputs: Outputs) -> None:
        row, request, forced = self._row, self._row.request, [(0.0, token) for token in self._forced()]
        rows = slice(row.index, row.index + request.beams)
        if request.pooling and outputs.mass is not None:
            self._mass.append(outputs.mass[rows, : len(request.pooling.sentences)].clone())
        if outputs.gates is not None:
            self._gates.append(outputs.gates[rows])
        candidates = self._beams.rank([forced or next(outputs.picks).best for _ in row.beams])
        at_limit = row.generated + 1 == request.max_new_tokens
        row.follow(
            self._beams.advance(candidates, [at_limit or each.token in request.end_tokens for each in candidates])
        )
        if self._beams.done:
            _, tokens, path = self._beams.finished[0]
            cut = len(tokens) == request.max_new_tokens and (forced or tokens[-1] not in request.end_tokens)
            mass = (
                torch.stack([step[beam] for step, beam in zip(self._mass, path, strict=False)])
                if self._mass and path
                else None
            )
            gates = [step[beam] for step, beam in zip(self._gates, path, strict=False)] or None
            self.done, self.result = True, Generation(list(tokens), "length" if cut else "stop", mass, gates)


class _Lockstep(Stepped):
    def __init__(self, request: Lockstep, model: Model) -> None:
        self._choose, self._shape = request.choose, model.config
        self._live = [Row(row, model) for row in request.rows]
        self.streams = [stream for row in self._live for stream in row.streams]

    def read(self, batch: Batch) -> list[Choice]:
        # The rows advance together, so only a lone one can run ahead on a guess.
        alone = len(self._live) == 1
        return [choice for row in self._live for choice in row.read(batch, keep_scores=True, guessing=alone)]

    def record(self, outputs: Outputs) -> None:
        first, width = self._live[0], sum(len(row.beams) for row in self._live)
        for picks in [list(islice(outputs.picks, width)) for _ in range(1 + len(first.guesses))]:
            self._advance(picks)
            if self.done or not first.guessed_right():
                return

    def _advance(self, picks: Sequence[Picked]) -> None:
        _, scores, logits, _ = zip(*picks, strict=True)
        with torch.inference_mode(False), torch.no_grad():  # the caller may keep these tensors and change them
            answers = self._choose(torch.stack(scores), torch.stack(logits).float())
        live = []
        for row, moves in zip(self._live, answers, strict=True):
            if moves is not None:
                row.follow(moves)
                if row.generated == row.request.max_new_tokens:
                    full = max(stream.origin + len(stream.tokens) for stream in row.streams) >= self._shape.context
                    limit = self._shape.context_limit if full else f"the {row.generated:,} tokens that memory holds"
                    raise FaithsumError(f"generation ran past {limit}")
                live.append(row)
        self._live, self.done = live, not live


class _Scoring(Stepped):
    def __init__(self, request: Score, model: Model, logit_rows: int) -> None:
        check_fit(model, request.prompt, len(request.continuation))
        check_fit(model, request.continuation, 0)
        self._request, self._logit_rows = request, logit_rows
        tokens, last = [*request.prompt, *request.continuation[:-1]], len(request.prompt) - 1
        shared = last if request.masked_from is None else min(last, request.masked_from)
        hidden = [(start, min(end, shared)) for start, end in request.masked_ranges if start < shared]
        self._source = source_stream(model, request.source, request.pooling)
        pooling = None if self._source else request.pooling
        self._stream = Stream(tokens, len(tokens), last, shared, 0, pooling, hidden, request.pin_prompt)
        self.streams = [self._source, self._stream] if self._source else [self._stream]
        self._parts: list[Tensor] = []
        self._scored = 0
        self._rows = range(0)

    def read(self, batch: Batch) -> list[Choice]:
        # A pooled row has a partial result for each piece of sentences, so it takes that much of the step's room.
        pooling = self._request.pooling
        cost = 1 + len(pooling.sentences) // PIECE_SENTENCES if pooling else 1
        count = min(len(self._request.continuation) - self._scored, max(1, batch.room // cost))
        first = batch.read([self._stream], count, self._source)
        batch.room -= (cost - 1) * count
        batch.by_head |= self._request.by_head
        self._rows = range(first, first + count)
        return []

    def record(self, outputs: Outputs) -> None:
        request, count = self._request, len(self._rows)
        if request.pooling and outputs.mass is not None:
            own = slice(self._rows.start, self._rows.stop), ..., slice(len(request.pooling.sentences))
            if request.by_head and outputs.by_head:
                self._parts.append(torch.stack([layer[own] for layer in outputs.by_head], 1).cpu())
            else:
                self._parts.append(outputs.mass[own].clone())
        else:
            targets = request.continuation[self._scored : self._scored + count]
            self._parts.append(log_odds(outputs.logits, self._rows, targets, self._logit_rows))
        self._scored += count
        if self._scored == len(request.continuation):
            self.done, self.result = True, torch.cat(self._parts)
