"""What the scheduler hands the model runner for one step, and what comes back."""

from collections import abc
from typing import NamedTuple

import numpy as np
from torch import Tensor

from faithsum_fast.engine.sampler import Choices, Picked
from faithsum_fast.engine.sequence import Chunk, Sequence, SourceSequence
from faithsum_fast.models.base import Source
from faithsum_fast.ops.attention_plan import NativeReaders, Reader, slots_of


class BatchBuilder:
    """Collects one step's rows, as integers. Scored rows come first, then decoding rows, then prefill."""

    def __init__(self, room: int) -> None:
        self.room = room  # tokens that may still be added, though decoding rows are always let in
        self.scored: list[Chunk] = []
        self.scored_rows = 0
        self.targets: dict[int, int] = {}  # for a scored row, the token whose log-odds it gives
        self.by_head = False  # whether a request needs each head's own mass
        self.decoding: NativeReaders | None = None
        self.decoding_inputs = np.empty((3, 0), np.int64)
        self.has_placeholders = False  # negative tokens, which stand for those that the last step is still picking
        self.inside: Choices | None = None  # for the sampler to choose
        self.outside: Choices | None = None  # for beam search and callers, who choose from the scores
        self.best_tokens: list[int] = []  # to list for each of those; 0 asks for the whole scores
        self.log_totals = False  # whether one of those needs log-probabilities
        self.copies = np.empty((0, 2), np.int64)  # from slot, to slot
        self.prefill: list[Chunk] = []
        self.new_sources: list[Source] = []
        self.cross: list[tuple[Source, Reader]] = []

    def __bool__(self) -> bool:
        return bool(self.scored or self.decoding or self.prefill or self.new_sources)

    def add_prefill(self, sequence: Sequence) -> bool:
        """Adds as much of the sequence's prefill as there is room for; True once it is all in."""
        if isinstance(sequence, SourceSequence) and sequence.prefill_left() and self.room > 0:
            self.new_sources.append(sequence.source)
            sequence.computed, self.room = sequence.length, self.room - sequence.length
        while (left := sequence.prefill_left()) and self.room > 0:
            self.prefill.append(sequence.advance(min(left, self.room)))
            self.room -= len(self.prefill[-1].tokens)
        return not left

    def add_cross(self, source: SourceSequence | None, rows: int) -> None:
        if source is not None:
            self.cross.append((source.source, Reader.seeing_all(rows, source.lease.spans, source.pooling)))

    def inputs(self) -> np.ndarray:
        """Tokens, positions and slots, [3, rows]."""
        scored, prefill = (
            [np.array([each.tokens, each.reader.positions, slots_of(each.slots)], np.int64) for each in chunks]
            for chunks in (self.scored, self.prefill)
        )
        return np.concatenate([*scored, self.decoding_inputs, *prefill], 1, dtype=np.int64)


class StepOutput(NamedTuple):
    """The next step may overwrite `mass`."""

    tokens: Tensor | None = None  # [choices made inside], on the CPU
    logprobs: Tensor | None = None  # of those tokens, as `Sampler.tokens` gives them; only logged rows have meaning
    picks: abc.Sequence[Picked] = ()  # for the choices made outside
    log_odds: Tensor | None = None  # [targets], on the CPU
    mass: Tensor | None = None  # [read rows, sentences], on the CPU
    by_head: list[Tensor] | None = None  # as in ForwardBatch
    gates: list[float] | None = None  # PROM's, for each read row
