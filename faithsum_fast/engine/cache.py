"""Decides which slot holds which token's keys and values. It holds no tensors.

Prompts live in a tree of token runs, so streams share their longest common prefix. A run is freed with the
last lease that passes through it.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from faithsum_fast.ops.attention_plan import Span

Extent = tuple[int, int]  # first slot, length


class FreeSlots:
    """Hands out the lowest slots that are free, in one extent if there is room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.count = capacity
        self._extents: list[Extent] = [(0, capacity)]

    @property
    def top(self) -> int:
        """One past the highest slot in use."""
        start, length = self._extents[-1] if self._extents else (0, 0)
        return start if start + length == self.capacity else self.capacity

    def take(self, count: int) -> list[Extent]:
        taken = []
        while count:
            index = next((i for i, (_, length) in enumerate(self._extents) if length >= count), 0)
            start, length = self._extents[index]
            used = min(count, length)
            self._extents[index : index + 1] = [(start + used, length - used)] if used < length else []
            taken.append((start, used))
            count -= used
            self.count -= used
        return taken

    def give(self, start: int, length: int) -> None:
        self.count += length
        low = high = bisect(self._extents, (start, length))
        if high < len(self._extents) and self._extents[high][0] == start + length:
            length += self._extents[high][1]
            high += 1
        if low and sum(self._extents[low - 1]) == start:
            low -= 1
            start, length = self._extents[low][0], length + self._extents[low][1]
        self._extents[low:high] = [(start, length)]


@dataclass(eq=False)
class _Run:
    tokens: Sequence[int]
    slot: int
    parent: "_Run | None"
    leases: int = 0
    children: dict[int, "_Run"] = field(default_factory=dict)  # by first token

    def path(self) -> Iterator["_Run"]:
        """This run and those before it, last first, without the empty root."""
        run = self
        while run.parent is not None:
            yield run
            run = run.parent


@dataclass(eq=False)
class Lease:
    """Slots for one stream. They stay put until it is released."""

    spans: list[Span]
    reused: int  # leading tokens that an earlier lease computes
    _leaf: _Run
    _private: list[Extent]


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.free = FreeSlots(capacity)
        self._roots: dict[int, _Run] = {}  # keys depend on positions, so each first position has its own tree

    def lease(self, shared: Sequence[int], private: int, origin: int = 0) -> Lease | None:
        """Slots for tokens that others may share, then `private` more; None if there is no room.

        The holder must compute shared[reused:] no later than any stream leased after it reads them.
        """
        leaf, reused = self._match(self._roots.setdefault(origin, _Run((), 0, None)), shared)
        if len(shared) - reused + private > self.free.count:
            return None
        placed, own = reused, []
        for slot, length in self.free.take(len(shared) - reused + private):
            if tokens := shared[placed : placed + length]:
                leaf.children[tokens[0]] = _Run(tokens, slot, leaf)
                leaf, placed = leaf.children[tokens[0]], placed + len(tokens)
            if len(tokens) < length:
                own.append((slot + len(tokens), length - len(tokens)))
        runs = list(leaf.path())
        for run in runs:
            run.leases += 1
        return Lease(_joined([(run.slot, len(run.tokens)) for run in reversed(runs)] + own, origin), reused, leaf, own)

    def release_private(self, lease: Lease) -> None:
        """Frees the private slots; the shared tokens stay cached until `release`."""
        while lease._private:
            self.free.give(*lease._private.pop())

    def release(self, lease: Lease) -> None:
        self.release_private(lease)
        for run in lease._leaf.path():
            run.leases -= 1
            if not run.leases and run.parent is not None:
                del run.parent.children[run.tokens[0]]
                self.free.give(run.slot, len(run.tokens))

    @staticmethod
    def _match(run: _Run, tokens: Sequence[int]) -> tuple[_Run, int]:
        """The run that ends the longest cached prefix of the tokens, and that prefix's length."""
        matched = 0
        while matched < len(tokens) and (child := run.children.get(tokens[matched])):
            pairs = zip(child.tokens, tokens[matched : matched + len(child.tokens)], strict=False)
            most = min(len(child.tokens), len(tokens) - matched)
            same = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), most)
            if same < len(child.tokens):
                # The tail keeps its identity, since leases point at it.
                head = _Run(child.tokens[:same], child.slot, run, child.leases, {child.tokens[same]: child})
                child.tokens, child.slot, child.parent = child.tokens[same:], child.slot + same, head
                child = run.children[head.tokens[0]] = head
            run, matched = child, matched + same
        return run, matched


def _joined(extents: Sequence[Extent], position: int) -> list[Span]:
    spans: list[Span] = []
    for slot, length in extents:
        if spans and spans[-1].slot + spans[-1].length == slot:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + length)
        else:
            spans.append(Span(slot, length, position))
        position += length
    return spans
