"""Lays out one step's attention once, for all layers.

Work is cut into pieces: a few queries against a few spans of keys. Streams that begin with the same keys
share the pieces of that prefix, so it is read once. A row's pieces are merged by log-sum-exp afterwards.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError

PIECE_SENTENCES = 32  # as in the kernels
LEAST_SHARED_KEYS = 64  # below this, a piece of its own costs more than reading the keys twice
LEAST_SPLIT_KEYS = 256


class Span(NamedTuple):
    """Keys in consecutive slots, at consecutive positions."""

    slot: int
    length: int
    position: int


def clip(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    """The parts of the spans at positions in [start, end)."""
    clipped = []
    for slot, length, position in spans:
        low, high = max(position, start), min(position + length, end)
        if low < high:
            clipped.append(Span(slot + low - position, high - low, low))
    return clipped


def slots_of(spans: Sequence[Span]) -> np.ndarray:
    return np.concatenate([np.arange(slot, slot + length) for slot, length, _ in spans])


@dataclass(eq=False)
class Pooling:
    """Asks for the attention mass on each sentence, summed over layers and heads with these weights."""

    sentences: Sequence[tuple[int, int]]  # ranges of positions, in order; neighbours may share a token
    head_weights: Tensor  # [layers, heads] fp32

    def __post_init__(self) -> None:
        self._starts = [start for start, _ in self.sentences]
        self._ends = [end for _, end in self.sentences]
        reversed_range = any(start > end for start, end in self.sentences)
        if reversed_range or self._starts != sorted(self._starts) or self._ends != sorted(self._ends):
            raise ValueError("sentences must be in order")
        if any(start < end for start, end in zip(self._starts[PIECE_SENTENCES:], self._ends, strict=False)):
            raise FaithsumError(f"more than {PIECE_SENTENCES} sentences share one token")

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Cuts positions [start, end) into (start, end, first sentence, sentences) that each fit a piece."""
        while start < end:
            first = bisect_right(self._ends, start)
            beyond = first + PIECE_SENTENCES
            cut = min(end, self._starts[beyond]) if beyond < len(self._starts) else end
            yield start, cut, first, bisect_right(self._starts, cut - 1) - first
            start = cut


class Reader(NamedTuple):
    """Consecutive queries of one stream. Each sees the spans' keys up to its own position, or all of them."""

    position: int
    queries: int
    spans: Sequence[Span]  # in order of position; a gap hides those positions
    pooling: Pooling | None = None
    causal: bool = True

    @classmethod
    def seeing_all(cls, queries: int, spans: Sequence[Span], pooling: Pooling | None = None) -> "Reader":
        """For an encoder or cross-attention. Every query stands at the last key."""
        return cls(spans[-1].position + spans[-1].length - 1, queries, spans, pooling, causal=False)

    @property
    def positions(self) -> Sequence[int]:
        return range(self.position, self.end) if self.causal else [self.position] * self.queries

    @property
    def end(self) -> int:
        return self.position + (self.queries if self.causal else 1)


class Tables(NamedTuple):
    """The plan as int32 tensors. The structs in csrc/cpu/kernels.h name the columns."""

    pieces: Tensor  # [pieces, 7]
    spans: Tensor  # [spans, 3]
    entries: Tensor  # [entries, 3]: one per query of each piece
    rows: Tensor  # [rows, 3]
    links: Tensor  # [entries]: the entries, ordered by row
    sentences: Tensor  # [sentences, 2]
    most_entries: int  # in one piece


class Gathered(NamedTuple):
    """The plan as FlashAttention takes it: every reader's keys side by side."""

    slots: Tensor  # [keys]
    query_offsets: Tensor  # [readers + 1]
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    has_gaps: bool
    causal: bool


class _Task(NamedTuple):
    queries: list[tuple[int, int]]  # (row, position)
    spans: Sequence[Span]
    start: int
    end: int
    pooling: Pooling | None


class AttentionPlan:
    """Rows are the readers' queries in order. A family is a list of readers that may share a prefix."""

    def __init__(self, families: Sequence[Sequence[Reader]], heads: int, kv_heads: int, device: torch.device) -> None:
        self.families, self.heads, self.kv_heads, self.device = families, heads, kv_heads, device
        self.readers = [reader for family in families for reader in family]
        self.rows = sum(reader.queries for reader in self.readers)
        spans = [span for reader in self.readers for span in clip(reader.spans, 0, reader.end)]
        if not spans or min(span.slot for span in spans) < 0:
            raise ValueError("a plan needs keys, in slots that are not negative")
        if len({reader.causal for reader in self.readers}) > 1:
            raise ValueError("a plan's readers must be all causal or all not")
        self.position_end = max(reader.end for reader in self.readers)
        self.keys = sum(span.length for span in spans)  # counted for each reader
        self.slot_end = max(span.slot + span.length for span in spans)
        self._poolings = list(dict.fromkeys(reader.pooling for reader in self.readers if reader.pooling))
        self.mass_width = max((len(pooling.sentences) for pooling in self._poolings), default=0)
        self._head_sets = {id(pooling.head_weights): pooling.head_weights for pooling in self._poolings}
        self._tables: dict[int, Tables] = {}

    @cached_property
    def head_weights(self) -> Tensor:
        """[layers, head sets, heads]"""
        return torch.stack(list(self._head_sets.values()), 1).to(self.device, torch.float32)

    @cached_property
    def gathered(self) -> Gathered:
        spans = [clip(reader.spans, 0, reader.end) for reader in self.readers]
        slots = [slots_of(own) for own in spans]
        queries, keys = [reader.queries for reader in self.readers], [len(own) for own in slots]
        offsets = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32).to(self.device)
        has_gaps = any(a.position + a.length != b.position for own in spans for a, b in pairwise(own))
        all_slots = torch.from_numpy(np.concatenate(slots)).to(self.device)
        return Gathered(all_slots, offsets[0], offsets[1], max(queries), max(keys), has_gaps, self.readers[0].causal)

    def tables(self, piece_rows: int) -> Tables:
        """The pieces, each with at most `piece_rows` (query, head) pairs for a key head, or else one query."""
        if piece_rows not in self._tables:
            self._tables[piece_rows] = self._build(max(1, piece_rows * self.kv_heads // self.heads))
        return self._tables[piece_rows]

    def _tasks(self, tile: int) -> Iterator[_Task]:
        def tiles(
            queries: list[tuple[int, int]], spans: Sequence[Span], start: int, end: int, pooling: Pooling | None
        ) -> Iterator[_Task]:
            for first in range(0, len(queries), tile):
                some = queries[first : first + tile]
                yield _Task(some, spans, start, min(end, max(position for _, position in some) + 1), pooling)

        row = 0
        for family in self.families:
            queries = []
            for reader in family:
                queries.append(list(enumerate(reader.positions, row)))
                row += reader.queries
            poolings = {reader.pooling for reader in family if reader.pooling}
            shared = _shared_end(family) if len(family) > 1 and len(poolings) < 2 else 0
            if shared:
                everyone = [query for own in queries for query in own]
                yield from tiles(everyone, family[0].spans, 0, shared, next(iter(poolings), None))
            for reader, own in zip(family, queries, strict=True):
                yield from tiles(own, reader.spans, shared, reader.end, reader.pooling)

    def _build(self, tile: int) -> Tables:
        tasks = list(self._tasks(tile))
        # With few tasks, long keys are split so that every processor has work.
        wanted_pieces = -(-2 * _processors(self.device) // self.kv_heads)
        most_keys = max(LEAST_SPLIT_KEYS, -(-sum(task.end - task.start for task in tasks) // wanted_pieces))
        counts = (len(pooling.sentences) for pooling in self._poolings)
        sentence_offsets = dict(zip(self._poolings, accumulate(counts, initial=0), strict=False))

        pieces: list[tuple[int, ...]] = []
        spans: list[Span] = []
        entries: list[tuple[int, int, int]] = []
        for queries, task_spans, task_start, task_end, pooling in tasks:
            for split in range(task_start, task_end, most_keys):
                split_end = min(split + most_keys, task_end)
                runs = pooling.runs(split, split_end) if pooling else [(split, split_end, 0, 0)]
                for start, end, first, count in runs:
                    if own := clip(task_spans, start, end):
                        sentence = sentence_offsets[pooling] + first if pooling else 0
                        pieces.append((len(entries), len(queries), len(spans), len(own), sentence, count, first))
                        spans += own
                        entries += [(row, position, len(pieces) - 1) for row, position in queries]

        entry_table = np.array(entries, np.int32)
        link_counts = np.bincount(entry_table[:, 0], minlength=self.rows)
        set_index = {key: index for index, key in enumerate(self._head_sets)}
        head_sets = [set_index[id(r.pooling.head_weights)] if r.pooling else -1 for r in self.readers]
        head_set_of_row = np.repeat(head_sets, [reader.queries for reader in self.readers])
        rows = np.stack([np.cumsum(link_counts) - link_counts, link_counts, head_set_of_row], 1)
        links = np.argsort(entry_table[:, 0], kind="stable")
        sentences = [sentence for pooling in self._poolings for sentence in pooling.sentences] or [(0, 0)]

        def upload(table: object) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(table, np.int32)).to(self.device)

        return Tables(
            upload(pieces),
            upload(spans),
            upload(entry_table),
            upload(rows),
            upload(links),
            upload(sentences),
            most_entries=max(piece[1] for piece in pieces),
        )


def _shared_end(family: Sequence[Reader]) -> int:
    """The position up to which all readers see the same keys, or 0 if that is too few to be worth sharing."""
    end = keys = 0
    for spans in zip(*(reader.spans for reader in family), strict=False):
        if len({(span.slot, span.position) for span in spans}) > 1:
            break
        length = min(span.length for span in spans)
        end, keys = spans[0].position + length, keys + length
        if any(span.length != length for span in spans):
            break
    return min(end, *(reader.position for reader in family)) if keys >= LEAST_SHARED_KEYS else 0


def _processors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return torch.get_num_threads()
