"""Guesses from a smaller model. The main model checks them like the look-up's, so they change only the time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from faithsum_fast.engine.batch import BatchBuilder
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.engine.decoding import Decoding
from faithsum_fast.engine.runner import ModelRunner
from faithsum_fast.engine.sampler import Picked
from faithsum_fast.engine.scheduler import Scheduler
from faithsum_fast.engine.sequence import Chunk, Sequence, SequenceGroup
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.models.base import Model
from faithsum_fast.ops.attention_plan import Reader, clip, slots_of

BEST_TOKENS = 8  # a guess's confidence is its probability in a softmax of the draft model's best 8 logits
# A pass is made if its guess is likelier to be accepted than this floor plus so many times the draft model's share of
# the weights. The cap leaves a draft model that is too large at work while it is nearly always right.
PROMISE_FLOOR, PROMISE_SLOPE, PROMISE_CAP = 0.1, 1.5, 0.6
# Drafting saves about a quarter of a step for each token, if a step has room for eight guesses. That must pay for the
# draft model's prefill.
STEPS_SAVED, AMPLE_GUESSES = 0.25, 8


class DraftModel(NamedTuple):
    name: str
    model: Model


@dataclass
class _Draft:
    """One generation's latest guesses, and how good its earlier ones were."""

    start: int = 0  # where the guesses begin among its tokens
    guesses: list[tuple[int, float]] = field(default_factory=list)  # a token, and the confidence in it alone
    # It starts as if two of three guesses had been right, and as many expected.
    judged: int = 3
    right: int = 2
    expected: float = 2.0

    def judge(self, tokens: np.ndarray) -> None:
        """Compares the guesses with what was written since, up to the first wrong one."""
        for (guess, confidence), token in zip(self.guesses, tokens[self.start :].tolist(), strict=False):
            self.judged, self.expected = self.judged + 1, self.expected + confidence
            if guess != token:
                break
            self.right += 1
        self.start, self.guesses = len(tokens), []

    def offer(self) -> list[tuple[int, float]]:
        """Each guess with the chance that it and those before it are right."""
        offered, chance = [], 1.0
        for token, confidence in self.guesses:
            chance *= min(1.0, confidence * self.right / self.expected)
            offered.append((token, chance))
        return offered

    def promise(self) -> float:
        """The chance that one more guess would be accepted."""
        return (self.offer()[-1][1] if self.guesses else 1) * self.right / self.judged


class Drafter:
    """Owns the draft model's keys and values, which lie in the same slots as the main model's.

    It holds no lease. Each slot has a checksum of the tokens that its keys were computed from, and is computed again
    when a sequence needs others there. So cancelling and evicting need not tell it, and a full batch costs it nothing.
    """

    def __init__(self, draft: Model, model: Model, config: EngineConfig) -> None:
        self.runner = ModelRunner(draft, config := config.for_draft())
        self._limits, self._vocabulary = draft.config, model.config.vocabulary
        self._share = draft.weight_bytes / model.weight_bytes
        self._least_promise = min(PROMISE_CAP, PROMISE_FLOOR + PROMISE_SLOPE * self._share)
        self._checksums, self._drafts = np.zeros(0, np.uint64), dict[int | None, _Draft]()
        footprint = Footprint.of(draft)
        self._weight_bytes, self.slot_bytes = draft.weight_bytes, footprint.slot_bytes
        self.fixed_bytes = sum(footprint.parts(0, config.step_tokens, config.logit_rows, 0).values())
        self.fixed_bytes += self.runner.graph_bytes

    @property
    def held_bytes(self) -> int:
        return self._weight_bytes + self.runner.pool.resident_slots * self.slot_bytes

    def guess(self, scheduler: Scheduler, most_slots: int) -> None:
        """Offers guesses for the next step, if it has a free row for a guess of every sequence."""
        config, rows, slots = scheduler.config, scheduler.rows, scheduler.cache.slots.top
        if not config.overhead_rows or not 0 < 2 * rows <= config.free_rows:
            return
        self.runner.config, speculation = config.for_draft(), config.speculation(rows)
        most = speculation.spare_rows // rows  # guesses for each sequence
        if slots > len(self._checksums):
            self._checksums = np.pad(self._checksums, (0, 2 * slots - len(self._checksums)))
        ahead, groups = scheduler.decoding.fork(BEST_TOKENS)
        self._drafts = {group.id: self._drafts.get(group.id) or _Draft() for group in groups}
        for group in list(groups):
            self._drafts[group.id].judge(ahead.state.tokens(group.id, 0))
            if not (self._pays(ahead, group, most) and self._can_read(ahead, group)):
                ahead.state.remove(group.id)
                groups.remove(group)
        batch = self._catch_up([chunk for group in groups for chunk in self._stale(ahead, group)], slots, most_slots)
        while writing := ahead.read(batch, speculation):
            self._checksums[batch.decoding_inputs[2]] = 0
            picks = self.runner.run(batch, slots, most_slots)().picks
            for group in writing:
                if not self._write(ahead, group, picks[group.choices], most):
                    scheduler.decoding.state.offer(group.id, self._drafts[group.id].offer())
                    for _, _, own, checksums in _cached(ahead, group):
                        self._checksums[own] = checksums
                    ahead.state.remove(group.id)
            batch = BatchBuilder(0)

    def shrink(self, slots: int) -> None:
        self._checksums, self._drafts = self._checksums[:slots].copy(), {}
        self.runner.shrink(slots)

    def _pays(self, ahead: Decoding, group: SequenceGroup, most: int) -> bool:
        """Generations share the steps that are saved and the rows for guesses, while each pays for its own prefill."""
        draft, sharers = self._drafts[group.id], len(self._drafts)
        if draft.promise() <= self._least_promise:
            return False
        if sharers == 1 and draft.start <= len(group.writers[0].tokens) + 1:  # alone from its start
            return True
        _, _, slots, checksums = next(_cached(ahead, group))
        steps = np.count_nonzero(self._checksums[slots] != checksums) * self._share / self.runner.config.free_rows
        return bool(steps < STEPS_SAVED * min(1, most / AMPLE_GUESSES) * _left(group, draft) / sharers)

    def _can_read(self, ahead: Decoding, group: SequenceGroup) -> bool:
        """Models of one family may differ in their context, and in unused rows at the end of their embeddings."""
        highest = [ahead.state.tokens(group.id, index).max() for index in range(len(group.writers))]
        known = max([*highest, *group.request.draft_hint]) < self._limits.vocabulary
        return known and all(each.origin + each.length <= self._limits.context for each in group.writers)

    def _stale(self, ahead: Decoding, group: SequenceGroup) -> Iterator[Chunk]:
        """The tokens whose keys the draft model lacks. They count as computed from now on."""
        most = self.runner.config.step_tokens
        for sequence, tokens, slots, checksums in _cached(ahead, group):
            first = next(iter(np.flatnonzero(self._checksums[slots] != checksums)), len(tokens))
            self._checksums[slots], spans = checksums, sequence.lease.spans
            for start in range(first, len(tokens), most):
                own = tokens[start : start + most].tolist()
                reader = Reader(sequence.origin + start, len(own), spans)
                yield Chunk(reader, own, clip(spans, reader.position, reader.end))

    def _catch_up(self, chunks: list[Chunk], slots: int, most_slots: int) -> BatchBuilder:
        """Runs all but the last batch of the chunks, to which the first guesses will be added."""
        config = self.runner.config
        batch = BatchBuilder(config.step_tokens)
        for chunk in chunks:
            if len(chunk.tokens) > batch.room:
                self.runner.run(batch, slots, most_slots)
                batch = BatchBuilder(config.step_tokens)
            batch.prefill.append(chunk)
            batch.room -= len(chunk.tokens)
        if (rows := config.step_tokens - batch.room) <= config.free_rows:  # a pass with no prefill can be replayed
            batch.scored, batch.scored_rows, batch.prefill = batch.prefill, rows, []
        return batch

    def _write(self, ahead: Decoding, group: SequenceGroup, picks: Iterable[Picked], most: int) -> bool:
        """Takes a pass's tokens, which are several where the look-up foresaw them. Returns whether to make another."""
        draft = self._drafts[group.id]
        for pick in picks:
            if not pick.best or pick.best[0][1] >= self._vocabulary:
                return False
            top, token = pick.best[0]
            draft.guesses.append((token, 1 / sum(math.exp(score - top) for score, _ in pick.best)))
            if not ahead.follow(group, [(0, token)]):
                break
        ended = len(draft.guesses) >= min(most, _left(group, draft)) or token in group.request.end_tokens
        return not ended and draft.promise() > self._least_promise


def _left(group: SequenceGroup, draft: _Draft) -> int:
    """The tokens that may still be guessed. The last one is never a row, so a guess of it would be of no use."""
    return len(group.writers[0].tokens) + group.request.max_new_tokens - 1 - draft.start


def _cached(ahead: Decoding, group: SequenceGroup) -> Iterator[tuple[Sequence, np.ndarray, np.ndarray, np.ndarray]]:
    """For each sequence: all its tokens but the last, their slots, and a checksum of the tokens up to each."""
    for index, sequence in enumerate(group.writers):
        tokens = ahead.state.tokens(group.id, index)[:-1]
        positions = np.arange(sequence.origin + 1, sequence.origin + 1 + len(tokens), dtype=np.uint64)
        mixed = (positions << 32 | tokens.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        yield sequence, tokens, slots_of(sequence.lease.spans)[: len(tokens)], (mixed ^ mixed >> 29).cumsum()
