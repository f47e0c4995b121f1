"""A stream is one sequence in the cache; a batch is the streams' tokens for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from faithsum_fast.engine.cache import Lease, PrefixCache
from faithsum_fast.engine.limits import Guessing
from faithsum_fast.engine.store import Store
from faithsum_fast.models.base import Cross, ForwardBatch, Model, Source
from faithsum_fast.ops.attention_plan import AttentionPlan, NativeReaders, Pooling, Reader, Span, clip, slots_of
from faithsum_fast.ops.layer_steps import Slots


@dataclass(eq=False)
class Stream:
    """computed <= len(tokens) <= length, and shared <= read_from < length."""

    tokens: list[int]
    length: int  # the most tokens that it will hold
    read_from: int  # outputs are needed from this token on; those before are prefill
    shared: int  # leading tokens that may be shared with other streams
    origin: int = 0  # the position of its first token
    pooling: Pooling | None = None
    hidden: Sequence[tuple[int, int]] = ()  # positions that its unshared tokens cannot see
    keep: bool = False
    computed: int = 0
    lease: Lease = field(init=False)
    _visible: list[Span] = field(init=False)

    def attach(self, cache: PrefixCache) -> bool:
        lease = cache.lease(self.tokens[: self.shared], self.length - self.shared, self.origin)
        if lease is None:
            return False
        self.lease, self.computed, self._visible = lease, lease.reused, []
        start = 0
        for gap_start, gap_end in (*self.hidden, (self.origin + self.length, 0)):
            self._visible += clip(lease.spans, start, gap_start)
            start = max(start, gap_end)
        return True

    @property
    def prefill_left(self) -> int:
        return max(0, self.read_from - self.computed)

    def advance(self, count: int, guesses: Sequence[int] = ()) -> "Chunk":
        """The next tokens, at most `count`; a chunk stops where hiding starts.

        Guesses ride along without counting as computed, so the keys of wrong ones are overwritten unread.
        """
        start = self.computed
        unmasked = bool(self.hidden) and start < self.shared
        self.computed = min(start + count, self.shared) if unmasked else start + count
        position, tokens = self.origin + start, [*self.tokens[start : self.computed], *guesses]
        pooling = self.pooling if start >= self.read_from else None
        reader = Reader(position, len(tokens), self.lease.spans if unmasked else self._visible, pooling)
        return Chunk(reader, tokens, clip(self.lease.spans, position, reader.end))

    def become(self, other: "Stream") -> "Copy":
        """Takes over another beam's tokens. Only the keys after the last token that they share need copying."""
        pairs = enumerate(zip(self.tokens[self.shared :], other.tokens[self.shared :], strict=True), self.shared)
        same = next((index for index, (ours, theirs) in pairs if ours != theirs), self.computed)
        self.tokens[same:] = other.tokens[same:]
        return clip(other.lease.spans, same, self.computed), clip(self.lease.spans, same, self.computed)


class SourceStream(Stream):
    """An encoder's input. Each of its keys depends on all its tokens, so it is computed whole and shares nothing."""

    def __init__(self, tokens: Sequence[int], pooling: Pooling | None) -> None:
        super().__init__(list(tokens), len(tokens), read_from=len(tokens), shared=0, pooling=pooling)

    @cached_property
    def source(self) -> Source:
        return Source(self.tokens, self.lease.spans)


Copy = tuple[list[Span], list[Span]]  # from, to


@dataclass
class Chunk:
    reader: Reader
    tokens: list[int]
    slots: list[Span]


class Batch:
    def __init__(self, budget: int, guessing: Guessing) -> None:
        self.room = budget  # tokens that may still be added, though decoding rows are always let in
        self.guessing = guessing
        self.reads = 0
        self.early_layers: set[int] = set()
        self.by_head = False  # whether a job needs each head's own mass
        self.copies: list[Copy] = []
        self._new_sources: list[Source] = []
        self._cross: list[tuple[Source, Reader]] = []
        self._families: list[list[Chunk]] = []
        self._prefill: list[Chunk] = []
        self._rest: NativeReaders | None = None
        self._rest_rows = np.empty((3, 0), np.int64)

    def prefill(self, stream: Stream) -> bool:
        """Adds as much of the stream's prefill as there is room for; True once it is all in."""
        if isinstance(stream, SourceStream) and stream.prefill_left and self.room > 0:
            self._new_sources.append(stream.source)
            stream.computed, self.room = stream.length, self.room - stream.length
        while stream.prefill_left and self.room > 0:
            self._prefill.append(stream.advance(min(stream.prefill_left, self.room)))
            self.room -= self._prefill[-1].reader.queries
        return not stream.prefill_left

    def read(
        self, family: Sequence[Stream], count: int, source: SourceStream | None, guesses: Sequence[int] = ()
    ) -> int:
        """Adds `count` tokens and the guesses to each stream in turn, and returns the row of the first."""
        first = self.reads
        self._families.append([stream.advance(count, guesses) for stream in family])
        count += len(guesses)
        if source is not None:
            reader = Reader.seeing_all(count * len(family), source.lease.spans, source.pooling)
            self._cross.append((source.source, reader))
        self.reads += count * len(family)
        self.room -= count * len(family)
        return first

    def end_reads(self, readers: NativeReaders, rows: np.ndarray) -> None:
        """Adds the last rows to be read: their tokens, positions and slots, [3, rows]."""
        self._rest, self._rest_rows = readers, rows

    def step(self, model: Model, store: Store) -> ForwardBatch | None:
        """Puts in the store what the step reads. None if encoding was all there was to do."""
        if self._new_sources:
            model.encode(self._new_sources, store.keys, store.values)
        origins, targets = ([span for copy in self.copies for span in copy[side]] for side in (0, 1))
        if origins:
            store.copy(slots_of(origins), slots_of(targets))
        parts = (
            _rows_of([chunk for family in self._families for chunk in family]),
            self._rest_rows,
            _rows_of(self._prefill),
        )
        tokens, positions, slots = np.concatenate(parts, 1)
        if not len(tokens):
            return None

        def plan(families: list[list[Reader]], rest: NativeReaders | None = None) -> AttentionPlan | None:
            heads = model.config.heads, model.config.kv_heads
            return AttentionPlan(families, *heads, model.device, rest) if families or rest else None

        read = plan([[chunk.reader for chunk in family] for family in self._families], self._rest)
        prefill = plan([[chunk.reader] for chunk in self._prefill])
        inputs = torch.from_numpy(tokens), torch.from_numpy(positions), Slots(slots, model.device)
        step = ForwardBatch(*inputs, store.keys, store.values, read, prefill, None, self.early_layers)
        step.by_head = [] if self.by_head else None
        if cross := plan([[reader] for _, reader in self._cross]):
            step.cross = Cross(cross, [source for source, reader in self._cross for _ in range(reader.queries)])
        return step


def _rows_of(chunks: Sequence[Chunk]) -> np.ndarray:
    """Tokens, positions and slots, [3, rows]."""
    tokens = [token for chunk in chunks for token in chunk.tokens]
    positions = [position for chunk in chunks for position in chunk.reader.positions]
    slots = [slot for chunk in chunks for first, length, _ in chunk.slots for slot in range(first, first + length)]
    return np.array([tokens, positions, slots], np.int64)
