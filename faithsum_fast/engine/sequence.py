"""A sequence is one run of tokens in the cache. A group is the sequences that write one text."""

from collections import abc
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Generate
from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.kvcache.radix import Lease, RadixCache
from faithsum_fast.models.base import ModelConfig, Source
from faithsum_fast.ops.attention_plan import Pooling, Reader, Span, clip


class Chunk(NamedTuple):
    """Consecutive tokens of a sequence, in one step."""

    reader: Reader
    tokens: list[int]
    slots: list[Span]


@dataclass(eq=False)
class Sequence:
    """Owns a lease of slots. computed <= len(tokens) <= length, and shared <= read_from."""

    tokens: list[int]
    length: int  # the most tokens that it will hold
    read_from: int  # outputs are needed from this token on; those before are prefill
    shared: int  # leading tokens that other sequences may share
    origin: int = 0  # the position of its first token
    pooling: Pooling | None = None
    masked_ranges: abc.Sequence[tuple[int, int]] = ()  # positions that its unshared tokens cannot see
    pinned: bool = False  # its shared tokens stay held until its recipe ends
    computed: int = 0
    cached: int = 0  # tokens that were already computed when it got its slots
    lease: Lease = field(init=False)
    _visible: list[Span] = field(init=False)

    def attach(self, cache: RadixCache, end: int, salt: str | None) -> bool:
        """Leases its slots, if there are enough below `end`."""
        lease = cache.lease(self.tokens[: self.shared], self.length - self.shared, self.origin, end, salt)
        if lease is None:
            return False
        self.lease, self._visible, start = lease, [], 0
        self.cached = self.computed = lease.computed
        for gap_start, gap_end in (*self.masked_ranges, (self.origin + self.length, 0)):
            self._visible += clip(lease.spans, start, gap_start)
            start = max(start, gap_end)
        return True

    def prefill_left(self) -> int:
        """Any holder of a shared prefix may have computed more of it, so this first catches up with them."""
        if self.computed < self.shared:
            self.computed = self.lease.computed
        return max(0, self.read_from - self.computed)

    def advance(self, count: int) -> Chunk:
        """The next tokens, at most `count`. A chunk stops where masking starts, since shared keys are never masked."""
        start = self.computed
        unmasked = bool(self.masked_ranges) and start < self.shared
        self.computed = min(start + count, self.shared) if unmasked else start + count
        self.lease.mark_computed(self.computed)
        position, tokens = self.origin + start, self.tokens[start : self.computed]
        pooling = self.pooling if start >= self.read_from else None
        reader = Reader(position, len(tokens), self.lease.spans if unmasked else self._visible, pooling)
        return Chunk(reader, tokens, clip(self.lease.spans, position, reader.end))


class SourceSequence(Sequence):
    """An encoder's input. Each of its keys depends on all its tokens, so it is computed whole and shares nothing."""

    def __init__(self, tokens: abc.Sequence[int], pooling: Pooling | None, config: ModelConfig) -> None:
        check_fit(config, tokens, 0)
        super().__init__(list(tokens), len(tokens), read_from=len(tokens), shared=0, pooling=pooling)

    @cached_property
    def source(self) -> Source:
        return Source(self.tokens, self.lease.spans)


class SequenceGroup:
    """The beams of one generation, the negative sequence of its contrast, and the source that they read."""

    id: int | None = None  # in the native decoding state, while it is there
    rows = choices = slice(0)  # in its last step, if its tokens are chosen outside that state
    _offered = 0  # tokens that the request's `stop` has seen

    def __init__(self, request: Generate, config: ModelConfig) -> None:
        def sequence(prompt: abc.Sequence[int], origin: int = 0, **more: Any) -> Sequence:
            check_fit(config, prompt, request.max_new_tokens, origin)
            last = len(prompt) - 1  # a decoding row like any other, so that a contrasted pair always moves together
            return Sequence(list(prompt), last + request.max_new_tokens, last, last, origin, **more)

        self.request = request
        self.source = None if request.source is None else SourceSequence(request.source, request.pooling, config)
        self.writers = [sequence(request.prompt, pinned=request.pin_prompt) for _ in range(request.beams)]
        self.writers += [] if request.negative is None else [sequence(request.negative, request.negative_origin)]
        self.sequences = [self.source, *self.writers] if self.source else self.writers

    def stopping_point(self, tokens: list[int], count: int) -> int:
        """Offers `stop` each new prefix of the first `count` tokens. The length of the one that it takes, or 0."""
        if (stop := self.request.stop) is not None:
            first, self._offered = max(self._offered + 1, self.request.min_new_tokens), count
            for length in range(first, count + 1):
                if stop(tokens[:length]):
                    return length
        return 0


def check_fit(config: ModelConfig, prompt: abc.Sequence[int], new_tokens: int, origin: int = 0) -> None:
    if not prompt:
        raise FaithsumError("the prompt has no tokens")
    if not 0 <= min(prompt) <= max(prompt) < config.vocabulary:
        raise FaithsumError(f"the prompt has token ids outside the model's vocabulary of {config.vocabulary}")
    if origin + len(prompt) + new_tokens > config.context:
        more = f" and {new_tokens:,} more exceed" if new_tokens else " exceeds"
        raise FaithsumError(f"{TOO_LONG}: a prompt of {origin + len(prompt):,} tokens{more} {config.context_limit}")
