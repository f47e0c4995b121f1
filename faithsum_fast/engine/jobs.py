"""A job is a request in progress: it puts its streams' tokens into a step, and records what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faithsum_fast.engine.choosing import Choice, Picked, log_odds
from faithsum_fast.engine.requests import Generate, Generation, Lockstep, Request, Score
from faithsum_fast.engine.streams import Batch, Stream
from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.ops.attention_plan import PIECE_SENTENCES


class Outputs(NamedTuple):
    hidden: Tensor  # [read rows, hidden]
    mass: Tensor | None  # [read rows, sentences], on the CPU
    picks: Iterator[Picked]  # for all jobs' choices, in order


class Job(ABC):
    streams: list[Stream]
    done = False
    result: Any = None

    @abstractmethod
    def read(self, batch: Batch) -> list[Choice]:
        """Adds the rows whose output it needs, once its prefill is in. Returns the tokens to pick from them."""

    @abstractmethod
    def record(self, outputs: Outputs) -> None:
        """Takes its share of the step that it last read in."""


def start(request: Request, model: Model, logit_rows: int) -> Job:
    if isinstance(request, Score):
        return _Scoring(request, model, logit_rows)
    return _Generating(request, model) if isinstance(request, Generate) else _Lockstep(request, model)


def _check(model: Model, prompt: Sequence[int], new_tokens: int, origin: int = 0) -> None:
    shape = model.shape
    if not prompt:
        raise FaithsumError("the prompt has no tokens")
    if not 0 <= min(prompt) <= max(prompt) < shape.vocabulary:
        raise FaithsumError(f"the prompt has token ids outside the model's vocabulary of {shape.vocabulary}")
    if origin + len(prompt) + new_tokens > shape.context:
        raise FaithsumError(
            f"{TOO_LONG}: a prompt of {origin + len(prompt):,} tokens and {new_tokens:,} more "
            f"exceed {shape.context_limit}"
        )


class _Row:
    """One generation: a stream or a contrasted pair."""

    def __init__(self, request: Generate, model: Model) -> None:
        def stream(prompt: Sequence[int], origin: int = 0, **more: Any) -> Stream:
            _check(model, prompt, request.max_new_tokens, origin)
            # The prompt's last token is a decoding row like any other, so a pair always moves together.
            last = len(prompt) - 1
            return Stream(list(prompt), last + request.max_new_tokens, last, last, origin, **more)

        self.request, self.index = request, 0
        self.tokens: list[int] = []
        self.streams = [stream(request.prompt, pooling=request.pooling, keep=request.keep)]
        if request.negative is not None:
            self.streams.append(stream(request.negative, request.negative_origin))

    def read(self, batch: Batch, keep_scores: bool) -> Choice:
        request, rule = self.request, self.request.rule
        self.index = batch.read(self.streams)
        batch.early_layers.update(rule.dola_layers)
        seen = self.streams[0].tokens if rule.convention == "transformers" else self.tokens
        banned = request.end_tokens if len(self.tokens) < request.min_new_tokens else ()
        return Choice(rule, self.index, len(self.streams) > 1, seen if rule.penalty != 1 else (), banned, keep_scores)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        for stream in self.streams:
            stream.tokens.append(token)


class _Generating(Job):
    def __init__(self, request: Generate, model: Model) -> None:
        self._row = _Row(request, model)
        self._mass: list[Tensor] = []
        self.streams = self._row.streams

    def read(self, batch: Batch) -> list[Choice]:
        return [self._row.read(batch, keep_scores=False)]

    def record(self, outputs: Outputs) -> None:
        row, request = self._row, self._row.request
        row.append(next(outputs.picks).token)
        if request.pooling and outputs.mass is not None:
            self._mass.append(outputs.mass[row.index, : len(request.pooling.sentences)].clone())
        stopped = row.tokens[-1] in request.end_tokens
        if stopped or len(row.tokens) == request.max_new_tokens:
            mass = torch.stack(self._mass) if self._mass else None
            self.done, self.result = True, Generation(row.tokens, "stop" if stopped else "length", mass)


class _Lockstep(Job):
    def __init__(self, request: Lockstep, model: Model) -> None:
        self._choose, self._shape = request.choose, model.shape
        self._live = [_Row(row, model) for row in request.rows]
        self.streams = [stream for row in self._live for stream in row.streams]

    def read(self, batch: Batch) -> list[Choice]:
        return [row.read(batch, keep_scores=True) for row in self._live]

    def record(self, outputs: Outputs) -> None:
        _, scores, logits = zip(*(next(outputs.picks) for _ in self._live), strict=True)
        with torch.inference_mode(False), torch.no_grad():  # the caller may keep these tensors and change them
            tokens = self._choose(torch.stack(scores), torch.stack(logits).float())
        live = []
        for row, token in zip(self._live, tokens, strict=True):
            if token is not None:
                row.append(token)
                if len(row.tokens) == row.request.max_new_tokens:
                    full = max(stream.origin + stream.length for stream in row.streams) + 1 >= self._shape.context
                    limit = self._shape.context_limit if full else f"the {len(row.tokens):,} tokens that memory holds"
                    raise FaithsumError(f"generation ran past {limit}")
                live.append(row)
        self._live, self.done = live, not live


class _Scoring(Job):
    def __init__(self, request: Score, model: Model, logit_rows: int) -> None:
        _check(model, request.prompt, len(request.continuation))
        _check(model, request.continuation, 0)
        self._request, self._model, self._logit_rows = request, model, logit_rows
        tokens, last = [*request.prompt, *request.continuation[:-1]], len(request.prompt) - 1
        shared = last if request.hidden_from is None else min(last, request.hidden_from)
        hidden = [(start, min(end, shared)) for start, end in request.hidden if start < shared]
        self.streams = [Stream(tokens, len(tokens), last, shared, 0, request.pooling, hidden, request.keep)]
        self._parts: list[Tensor] = []
        self._scored = 0
        self._rows = slice(0, 0)

    def read(self, batch: Batch) -> list[Choice]:
        # A pooled row has a partial result for each piece of sentences, so it takes that much of the step's room.
        pooling = self._request.pooling
        cost = 1 + len(pooling.sentences) // PIECE_SENTENCES if pooling else 1
        count = min(len(self._request.continuation) - self._scored, max(1, batch.room // cost))
        first = batch.read(self.streams, count)
        batch.room -= (cost - 1) * count
        self._rows = slice(first, first + count)
        return []

    def record(self, outputs: Outputs) -> None:
        request, count = self._request, self._rows.stop - self._rows.start
        if request.pooling and outputs.mass is not None:
            self._parts.append(outputs.mass[self._rows, : len(request.pooling.sentences)])
        else:
            targets = request.continuation[self._scored : self._scored + count]
            self._parts.append(log_odds(self._model, outputs.hidden[self._rows], targets, self._logit_rows))
        self._scored += count
        if self._scored == len(request.continuation):
            self.done, self.result = True, torch.cat(self._parts)
