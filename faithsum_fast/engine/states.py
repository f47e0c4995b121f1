"""Requests in progress: what each kind puts into a step, and what it takes from the output."""

import math
from collections import abc, deque
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.engine.batch import BatchBuilder, StepOutput
from faithsum_fast.engine.beams import Beams
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.decoding import Decoding
from faithsum_fast.engine.requests import Generate, Generation, Lockstep, Move, NotFiniteError, Score, Search
from faithsum_fast.engine.sampler import Picked
from faithsum_fast.engine.sequence import Sequence, SequenceGroup, SourceSequence, check_fit
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.ops.attention_plan import PIECE_SENTENCES


class RequestState:
    """Owns a request's sequences and, once it is `done`, its result or the error to raise in its recipe."""

    groups: abc.Sequence[SequenceGroup] = ()
    sequences: abc.Sequence[Sequence] = ()
    done = False
    isolated = False  # it shares no keys with other requests, and makes no guesses
    result: Any = None

    def __init__(self, request: Any, owner: abc.Hashable, quota: Quota, config: ModelConfig) -> None:
        self.request, self.owner, self.quota, self.config = request, owner, quota, config
        self.start()

    def start(self) -> None:
        """From the beginning, also if it has run before."""
        self.done, self.result, self.sequences = False, None, ()
        self._set_up(self.request)
        self.sequences = self.sequences or [sequence for group in self.groups for sequence in group.sequences]

    def _set_up(self, request: Any) -> None:
        """Makes the groups or the sequences. It raises if the request cannot run."""

    def join(self, batch: BatchBuilder, decoding: Decoding) -> None:
        """Called once its prefill is in, to hand its groups to the decoding state. With none, called in each step."""

    def record(self, output: StepOutput, decoding: Decoding) -> None:
        """Takes its share of a step's output, unless the decoding state does that for it."""

    def finish(self, result: Any) -> None:
        self.done, self.result = True, result


class GenerateState(RequestState):
    def _set_up(self, request: Generate) -> None:
        if request.beams > 1 or request.source is not None:
            raise ValueError("beams and sources need a Search or a Lockstep")
        if request.max_new_tokens < 1:
            raise FaithsumError(f"max_new_tokens must be at least 1, not {request.max_new_tokens}")
        if not 0 <= request.rule.temperature < math.inf:
            raise FaithsumError(f"temperature must be 0 or a positive number, not {request.rule.temperature!r}")
        if not 0 <= request.rule.top_p <= 1:
            raise FaithsumError(f"top_p must be from 0 to 1, not {request.rule.top_p!r}")
        self.groups = [SequenceGroup(request, self.config)]
        if (tokens := len(request.prompt) + request.reserve_tokens) > self.quota.cache_tokens:
            raise self.quota.refusal(tokens)

    def join(self, batch: BatchBuilder, decoding: Decoding) -> None:
        decoding.add(self.groups[0], self, self.quota.speculate and not self.isolated)


class SearchState(RequestState):
    def _set_up(self, search: Search) -> None:
        request = search.generate
        if request.rule.temperature:
            raise FaithsumError("sampling needs a decoder-only model: with beam search, temperature must be 0")
        if request.stop is not None:
            raise ValueError("a Search takes no `stop`")
        self.groups, self._written = [SequenceGroup(request, self.config)], 0
        # With one beam, stopping at the first end token makes the search greedy decoding.
        stopping = request.beams == 1 or search.early_stopping
        self._beams = Beams(
            request.beams, search.length_penalty, stopping, request.max_new_tokens, len(request.end_tokens)
        )
        self._mass: list[Tensor] = []  # of each step, [beams, sentences]
        self._gates: list[list[float]] = []
        self._logprobs: list[dict[Move, float]] = []  # of each step's candidates

    def join(self, batch: BatchBuilder, decoding: Decoding) -> None:
        decoding.add(self.groups[0], self, False, self._beams.candidates, self.request.no_repeat_ngram_size)

    def record(self, output: StepOutput, decoding: Decoding) -> None:
        (group,), search, request, self._written = self.groups, self.request, self.request.generate, self._written + 1
        if not all(each.best for each in output.picks[group.choices]):
            raise NotFiniteError()
        if request.pooling and output.mass is not None:
            self._mass.append(output.mass[group.rows, : len(request.pooling.sentences)].clone())
        if output.gates is not None:
            self._gates.append(output.gates[group.rows])
        at_limit = self._written == request.max_new_tokens
        forced = (at_limit and search.forced_last) or (self._written == 1 and search.forced_first) or ()
        candidates = self._beams.rank([[(0.0, t) for t in forced] or each.best for each in output.picks[group.choices]])
        if request.logprobs:
            self._logprobs.append(_logprobs(output.picks[group.choices], forced))
        ends = [at_limit or each.token in request.end_tokens for each in candidates]
        decoding.follow(group, self._beams.advance(candidates, ends))
        if self._beams.done:
            _, tokens, path = self._beams.finished[0]
            cut = len(tokens) == request.max_new_tokens and (forced or tokens[-1] not in request.end_tokens)
            mass = [step[beam] for step, beam in zip(self._mass, path, strict=False)]
            gates = [step[beam] for step, beam in zip(self._gates, path, strict=False)]
            logprobs = [step[beam, token] for step, beam, token in zip(self._logprobs, path, tokens, strict=False)]
            stacked = torch.stack(mass) if mass else None
            self.finish(Generation(list(tokens), "length" if cut else "stop", stacked, gates or None, logprobs or None))


def _logprobs(picks: abc.Sequence[Picked], forced: abc.Sequence[int]) -> dict[Move, float]:
    """Of every beam's best tokens. Forced tokens are all that can be chosen, and equally good."""
    if forced:
        return {(beam, token): math.log(1 / len(forced)) for beam in range(len(picks)) for token in forced}
    return {(beam, token): score - pick.log_total for beam, pick in enumerate(picks) for score, token in pick.best}


class LockstepState(RequestState):
    """It waits for its caller's answers outside the batch, so that a slow caller holds up nobody else."""

    def _set_up(self, request: Lockstep) -> None:
        if any(row.rule.temperature or row.stop is not None or row.logprobs for row in request.rows):
            raise ValueError("a Lockstep's caller has the scores, and does its own sampling and stopping")
        self.groups, self._turn = [SequenceGroup(row, self.config) for row in request.rows], 0
        self.questions: deque[list[Picked]] = deque()  # for the next token, then for the one after each guess

    def join(self, batch: BatchBuilder, decoding: Decoding) -> None:
        for group in self.groups:  # the rows advance together, so only a lone one can run ahead on a guess
            decoding.add(group, self, self.quota.speculate and len(self.groups) == 1, best=0)

    def record(self, output: StepOutput, decoding: Decoding) -> None:
        picks = [pick for group in self.groups for pick in output.picks[group.choices]]
        width = sum(group.request.beams for group in self.groups)
        self.questions.extend(picks[start : start + width] for start in range(0, len(picks), width))
        self.take_answers(decoding)

    def take_answers(self, decoding: Decoding) -> None:
        """After a restart it takes the earlier answers again, so the caller sees each question once."""
        while self.questions and (answers := self.request.exchange.answer(self._turn, self.questions[0])) is not None:
            self._turn, guessed = self._turn + 1, False
            for group, moves in zip(self.groups, answers, strict=True):
                if moves is None:
                    decoding.remove(group)
                elif self._turn == group.request.max_new_tokens:
                    self.finish(self._overrun(group))
                else:
                    guessed = decoding.follow(group, moves)
            self.groups = [group for group in self.groups if group.id is not None]
            if len(self.groups) == 1 and self.quota.speculate:
                decoding.state.allow_guesses(self.groups[0].id)
            self.done |= not self.groups
            self.questions.popleft()
            if not guessed:
                self.questions.clear()

    def _overrun(self, group: SequenceGroup) -> FaithsumError:
        full = max(each.origin + each.length + 1 for each in group.writers) >= self.config.context
        limit = self.config.context_limit if full else f"the {self._turn:,} tokens that memory holds"
        return FaithsumError(f"generation ran past {limit}")


class ScoreState(RequestState):
    def _set_up(self, request: Score) -> None:
        check_fit(self.config, request.prompt, len(request.continuation))
        check_fit(self.config, request.continuation, 0)
        tokens, last = [*request.prompt, *request.continuation[:-1]], len(request.prompt) - 1
        shared = last if request.masked_from is None else min(last, request.masked_from)
        masked = [(start, min(end, shared)) for start, end in request.masked_ranges if start < shared]
        self._source = None if request.source is None else SourceSequence(request.source, request.pooling, self.config)
        pooling = None if self._source else request.pooling
        self._text = Sequence(tokens, len(tokens), last, shared, 0, pooling, masked, request.pin_prompt)
        self.sequences = [self._source, self._text] if self._source else [self._text]
        self._parts: list[Tensor] = []

    def join(self, batch: BatchBuilder, decoding: Decoding) -> None:
        request, scored = self.request, self._text.computed - self._text.read_from
        # A pooled row has a partial result for each piece of sentences, so it takes that much of the step's room.
        cost = 1 + len(request.pooling.sentences) // PIECE_SENTENCES if request.pooling else 1
        count = min(len(request.continuation) - scored, max(1, batch.room // cost))
        first = batch.scored_rows if request.pooling else len(batch.targets)
        self._own = slice(first, first + count)  # of the output's mass or log-odds
        if not request.pooling:
            batch.targets.update(enumerate(request.continuation[scored : scored + count], batch.scored_rows))
        batch.scored.append(self._text.advance(count))
        batch.add_cross(self._source, count)
        batch.scored_rows, batch.room = batch.scored_rows + count, batch.room - cost * count
        batch.by_head |= request.by_head

    def record(self, output: StepOutput, decoding: Decoding) -> None:
        pooling = self.request.pooling
        own = (self._own, ..., slice(len(pooling.sentences))) if pooling else self._own
        if self.request.by_head and output.by_head:
            self._parts.append(torch.stack([layer[own] for layer in output.by_head], 1).cpu())
        else:
            found = output.mass if pooling else output.log_odds
            assert found is not None
            self._parts.append(found[own].clone())
        if self._text.computed == self._text.length:
            result = torch.cat(self._parts)
            self.finish(result if (result < math.inf).all() else NotFiniteError())


STATES = {Generate: GenerateState, Search: SearchState, Lockstep: LockstepState, Score: ScoreState}
