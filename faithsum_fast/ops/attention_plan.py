"""Lays out one step's attention once, for all layers.

Work is cut into pieces: a few queries against a few spans of keys. Sequences that begin with the same keys
share the pieces of that prefix, so it is read once. A row's pieces are merged by log-sum-exp afterwards.
csrc/engine/plan.h does the cutting. For the C++ kernels it cuts only at fixed positions, which fixes their sums' order.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import TRITON, backend_for, native, upload

PIECE_SENTENCES = 32  # as in the Triton kernel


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
        starts, ends = [start for start, _ in self.sentences], [end for _, end in self.sentences]
        if any(start > end for start, end in self.sentences) or starts != sorted(starts) or ends != sorted(ends):
            raise ValueError("sentences must be in order")
        if any(start < end for start, end in zip(starts[PIECE_SENTENCES:], ends, strict=False)):
            raise FaithsumError(f"more than {PIECE_SENTENCES} sentences share one token")


class Reader(NamedTuple):
    """Consecutive queries of one sequence. Each sees the spans' keys up to its own position, or all of them."""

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


class HeadSets:
    """Numbers the distinct head weights that poolings use. Most runs have one."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)

    def index(self, pooling: Pooling | None) -> int:
        if pooling is None:
            return -1
        for number, known in enumerate(self.tensors):
            if known is pooling.head_weights or torch.equal(known, pooling.head_weights):
                return number
        self.tensors.append(pooling.head_weights)
        return len(self.tensors) - 1


class NativeReaders(NamedTuple):
    """Causal readers that were listed in C++."""

    readers: Any
    head_sets: HeadSets


class Tables(NamedTuple):
    """The plan as int32 tensors. The structs in csrc/cpu/kernels.h name the columns."""

    pieces: Tensor  # [pieces, 7]; one with no entries is padding
    spans: Tensor  # [spans, 3]
    entries: Tensor  # [entries, 4]: one per query of each piece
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


class AttentionPlan:
    """Rows are the readers' queries in order. A family is a list of readers that may share a prefix."""

    def __init__(
        self,
        families: Sequence[Sequence[Reader]],
        heads: int,
        kv_heads: int,
        device: torch.device,
        rest: NativeReaders | None = None,
    ) -> None:
        """`rest` come after the families."""
        self.heads, self.kv_heads, self.device = heads, kv_heads, device
        self._readers, self._head_sets = native.Readers(), HeadSets(rest.head_sets.tensors if rest else ())
        kinds = {reader.causal for family in families for reader in family} | ({True} if rest else set())
        if len(kinds) > 1:
            raise ValueError("a plan's readers must be all causal or all not")
        self._causal = True in kinds
        poolings: dict[Pooling | None, tuple[int, int, int]] = {None: (0, 0, -1)}
        for family in families:
            for index, reader in enumerate(family):
                if (pooling := reader.pooling) and pooling not in poolings:
                    first = self._readers.add_sentences(pooling.sentences)
                    poolings[pooling] = first, len(pooling.sentences), self._head_sets.index(pooling)
                extent = reader.position, reader.queries, reader.end
                self._readers.add(index == 0, *extent, reader.spans, *poolings[pooling])
        if rest:
            self._readers.extend(rest.readers)
        self.rows: int = self._readers.rows
        self.keys: int = self._readers.keys  # counted for each reader
        self.slot_end: int = self._readers.slot_end
        self.position_end: int = self._readers.position_end
        self.mass_width: int = self._readers.mass_width
        if not self.keys or self._readers.slot_start < 0:
            raise ValueError("a plan needs keys, in slots that are not negative")
        self._tables: dict[int, Tables] = {}

    @cached_property
    def readers(self) -> list[Reader]:
        """Each with the spans that it sees."""
        readers = []
        for position, queries, spans, sentences, head_set in self._readers.listed():
            pooling = None if head_set < 0 else Pooling(sentences.tolist(), self._head_sets.tensors[head_set])
            readers.append(Reader(position, queries, [Span(*span) for span in spans.tolist()], pooling, self._causal))
        return readers

    @cached_property
    def host_head_weights(self) -> np.ndarray:
        """[layers, head sets, heads] fp32"""
        return np.stack([tensor.numpy(force=True) for tensor in self._head_sets.tensors], 1, dtype=np.float32)

    @cached_property
    def pooled_layers(self) -> frozenset[int]:
        """Those with a weight on some head. The others run the kernel that pools nothing."""
        return frozenset(np.flatnonzero(self.host_head_weights.any((1, 2))).tolist() if self.mass_width else ())

    @cached_property
    def head_weights(self) -> Tensor:
        return upload(self.host_head_weights, self.device)

    @cached_property
    def gathered(self) -> Gathered:
        slots = [slots_of(reader.spans) for reader in self.readers]
        queries, keys = [reader.queries for reader in self.readers], [len(own) for own in slots]
        offsets = upload(np.array([[0, *accumulate(queries)], [0, *accumulate(keys)]], np.int32), self.device)
        has_gaps = any(a.position + a.length != b.position for own in self.readers for a, b in pairwise(own.spans))
        all_slots = upload(np.concatenate(slots), self.device)
        return Gathered(all_slots, offsets[0], offsets[1], max(queries), max(keys), has_gaps, self._causal)

    def host_tables(self, piece_rows: int) -> tuple[list[np.ndarray], int]:
        """What `tables` holds, as arrays."""
        wanted_pieces = -(-2 * _processors(self.device) // self.kv_heads)  # so that every processor has work
        tile, in_segments = max(1, piece_rows * self.kv_heads // self.heads), backend_for(self.device) != TRITON
        arrays = list(self._readers.tables(tile, wanted_pieces, in_segments))
        return arrays, int(arrays[0][:, 1].max())

    def tables(self, piece_rows: int) -> Tables:
        """The pieces, each with at most `piece_rows` (query, head) pairs for a key head, or else one query."""
        if piece_rows not in self._tables:
            arrays, most_entries = self.host_tables(piece_rows)
            self._tables[piece_rows] = Tables._make([*(upload(array, self.device) for array in arrays), most_entries])
        return self._tables[piece_rows]

    def fixed(self, piece_rows: int, tables: Tables, head_weights: Tensor, mass_width: int) -> "AttentionPlan":
        """A plan that reads the caller's tensors, to be filled with one plan's padded tables after another."""
        plan = copy(self)
        plan.rows, plan.mass_width, plan.head_weights = len(tables.rows), mass_width, head_weights
        plan._tables, plan._readers, plan.pooled_layers = {piece_rows: tables}, None, self.pooled_layers
        return plan


def _processors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return torch.get_num_threads()
