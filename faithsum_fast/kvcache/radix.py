"""Decides which slot holds which token's keys and values. It holds no tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from faithsum_fast.kvcache.slots import LEAST_EXTENT, Extent, FreeSlots
from faithsum_fast.ops.attention_plan import Span


@dataclass(eq=False)
class RadixNode:
    """Consecutive tokens in consecutive slots. A prefix is shared before it is computed, so a node says how much is."""

    tokens: Sequence[int]
    slot: int
    parent: "RadixNode | None"
    computed: int = 0  # leading tokens whose keys are in the pool, or in the step being built
    holders: int = 0  # leases that pass through it
    children: dict[int, "RadixNode"] = field(default_factory=dict)  # by first token

    def path(self) -> Iterator["RadixNode"]:
        """This node and those before it, last first, without the empty root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


@dataclass(eq=False)
class Lease:
    """The slots of one sequence: a path in the tree, then private ones. They stay put until it is released."""

    spans: list[Span]
    leaf: RadixNode
    private: list[Extent]

    @property
    def computed(self) -> int:
        return sum(node.computed for node in self.leaf.path())

    def mark_computed(self, tokens: int) -> None:
        for node in reversed(list(self.leaf.path())):
            node.computed, tokens = max(node.computed, min(tokens, len(node.tokens))), tokens - len(node.tokens)


class RadixCache:
    """Owns the tree of prompts and the free slots, so that sequences share their longest common prefix.

    A prefix that no lease holds stays for later requests, but only in the first `kept_slots` slots. New work evicts
    such prefixes, least recently used first, before it takes a higher slot. So they never add to a large batch's peak.
    """

    def __init__(self, kept_slots: int) -> None:
        self.kept_slots, self.slots = kept_slots, FreeSlots()
        # Keys depend on positions, so each first position has its own tree. So has each salt.
        self._roots: dict[tuple[int, str | None], RadixNode] = {}
        self._unheld: dict[RadixNode, None] = {}  # least recently used first, which puts a child before its parent

    @property
    def held(self) -> int:
        return self.slots.used - sum(len(node.tokens) for node in list(self._unheld))  # another thread may ask

    def lease(
        self, shared: Sequence[int], private: int, origin: int, end: int, salt: str | None = None
    ) -> Lease | None:
        """Slots for tokens that others with this salt may share, then `private` more.

        None if too few are free below `end`.
        """
        if (origin, salt) not in self._roots:
            self._roots = {key: root for key, root in self._roots.items() if root.children}
        leaf, matched = self._match(self._roots.setdefault((origin, salt), RadixNode((), 0, None)), shared)
        for node in leaf.path():
            node.holders += 1
            self._unheld.pop(node, None)
        lease, needed, low_end = Lease([], leaf, []), len(shared) - matched + private, min(self.kept_slots, end)
        least = max(1, min(needed, LEAST_EXTENT))
        while not (fits_low := self.slots.count_below(low_end, least) >= needed) and self._unheld:
            self._cut(next(iter(self._unheld)), 0)
        if self.slots.count_below(end) < needed:
            self.release(lease)
            return None
        for slot, length in self.slots.take(needed, low_end if fits_low else end):
            if tokens := shared[matched : matched + length]:
                leaf.children[tokens[0]] = leaf = RadixNode(tokens, slot, leaf, holders=1)
                matched += len(tokens)
            if len(tokens) < length:
                lease.private.append((slot + len(tokens), length - len(tokens)))
        extents = [(node.slot, len(node.tokens)) for node in leaf.path()][::-1] + lease.private
        return Lease(_joined(extents, origin), leaf, lease.private)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """The leases taken inside share only with each other, and nothing cached so far is ever matched again."""
        self._roots = {}
        yield
        self._roots = {}

    def release_private(self, lease: Lease) -> None:
        """Frees the private slots. The shared tokens stay held until `release`."""
        while lease.private:
            self.slots.give(*lease.private.pop())

    def release(self, lease: Lease) -> None:
        self.release_private(lease)
        for node in lease.leaf.path():
            node.holders -= 1
            if not node.holders:
                self._unheld[node] = None
                self._cut(node, min(node.computed, self.kept_slots - node.slot))

    def evict(self, first_slot: int = 0) -> None:
        """Forgets the unheld tokens from this slot on, and those that follow them in the tree."""
        for node in list(self._unheld):
            self._cut(node, first_slot - node.slot)

    def _cut(self, node: RadixNode, length: int) -> None:
        """Shortens an unheld node to at most `length` tokens. If it loses any, its descendants go too."""
        doomed = [(node, max(0, length))] if length < len(node.tokens) else []
        while doomed:
            node, length = doomed.pop()
            doomed += [(child, 0) for child in node.children.values()]
            self.slots.give(node.slot + length, len(node.tokens) - length)
            if not length and node.parent is not None:
                del node.parent.children[node.tokens[0]], self._unheld[node]
            node.tokens, node.computed = node.tokens[:length], length

    @staticmethod
    def _match(node: RadixNode, tokens: Sequence[int]) -> tuple[RadixNode, int]:
        """The node that ends the longest cached prefix of the tokens, and that prefix's length."""
        matched = 0
        while matched < len(tokens) and (child := node.children.get(tokens[matched])):
            pairs = zip(child.tokens, tokens[matched : matched + len(child.tokens)], strict=False)
            most = min(len(child.tokens), len(tokens) - matched)
            same = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), most)
            if same < len(child.tokens):
                # The tail keeps its identity, since leases point at it.
                head = RadixNode(child.tokens[:same], child.slot, node, min(child.computed, same), child.holders)
                child.tokens, child.slot, child.parent = child.tokens[same:], child.slot + same, head
                child.computed, head.children = child.computed - head.computed, {child.tokens[0]: child}
                child = node.children[head.tokens[0]] = head
            node, matched = child, matched + same
        return node, matched


def _joined(extents: Sequence[Extent], position: int) -> list[Span]:
    spans: list[Span] = []
    for slot, length in extents:
        if spans and spans[-1].slot + spans[-1].length == slot:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + length)
        else:
            spans.append(Span(slot, length, position))
        position += length
    return spans
