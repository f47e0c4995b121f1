"""The streams of one generation: a single one, a contrasted pair or some beams, and the source that they read."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from faithsum_fast.engine.choosing import Choice
from faithsum_fast.engine.requests import Generate, Move
from faithsum_fast.engine.streams import Batch, Copy, SourceStream, Stream
from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.ops.backend import native


def check_fit(model: Model, prompt: Sequence[int], new_tokens: int, origin: int = 0) -> None:
    shape = model.config
    if not prompt:
        raise FaithsumError("the prompt has no tokens")
    if not 0 <= min(prompt) <= max(prompt) < shape.vocabulary:
        raise FaithsumError(f"the prompt has token ids outside the model's vocabulary of {shape.vocabulary}")
    if origin + len(prompt) + new_tokens > shape.context:
        more = f" and {new_tokens:,} more exceed" if new_tokens else " exceeds"
        raise FaithsumError(f"{TOO_LONG}: a prompt of {origin + len(prompt):,} tokens{more} {shape.context_limit}")


def source_stream(model: Model, tokens: Sequence[int] | None, pooling: Pooling | None) -> SourceStream | None:
    if tokens is None:
        return None
    check_fit(model, tokens, 0)
    return SourceStream(tokens, pooling)


def streams_of(request: Generate, model: Model, pooling: Pooling | None) -> tuple[list[Stream], list[Stream]]:
    """The beams, and the negative stream if there is one."""

    def stream(prompt: Sequence[int], origin: int = 0, **more: Any) -> Stream:
        check_fit(model, prompt, request.max_new_tokens, origin)
        # The prompt's last token is a decoding row like any other, so a pair always moves together.
        last = len(prompt) - 1
        return Stream(list(prompt), last + request.max_new_tokens, last, last, origin, **more)

    beams = [stream(request.prompt, pooling=pooling, keep=request.pin_prompt) for _ in range(request.beams)]
    return beams, [] if request.negative is None else [stream(request.negative, request.negative_origin)]


class Row:
    """A generation whose tokens are picked in Python: by beam search, or by the caller's logits processors."""

    def __init__(self, request: Generate, model: Model) -> None:
        self.request, self.generated = request, 0
        self.index = 0  # of its first row in the step that it last read in
        self._source = source_stream(model, request.source, request.pooling)
        self.beams, self._negative = streams_of(request, model, None if self._source else request.pooling)
        self.streams = [*([self._source] if self._source else []), *self.beams, *self._negative]
        self._copies: list[Copy] = []
        self._lookup = native.Lookup(request.prompt, request.draft_hint)
        self.guesses: list[int] = []  # in the step that it last read in, and not yet judged

    def new_tokens(self, beam: int) -> list[int]:
        return self.beams[beam].tokens[len(self.request.prompt) :]

    def read(self, batch: Batch, keep_scores: bool = False, guessing: bool = False) -> list[Choice]:
        """One choice for each beam. With `guessing`, a single beam has one more after each token that it guesses."""
        request, rule = self.request, self.request.rule
        least_chance, spare_rows = batch.guessing
        most = min(request.max_new_tokens - self.generated - 1, spare_rows // (1 + len(self._negative)))
        guessing &= request.beams == 1
        guesses = self._lookup.guesses(most, least_chance) if guessing else []
        self.index = batch.read(self.beams + self._negative, 1, self._source, guesses)
        batch.early_layers.update(rule.dola_layers)
        batch.copies += self._copies
        self._copies, self.guesses = [], guesses
        first_seen = 0 if rule.convention == "transformers" else len(request.prompt) - request.written
        choices = []
        for row, (beam, ahead) in enumerate(product(self.beams, range(1 + len(guesses))), self.index):
            negative_row = row + 1 + len(guesses) if self._negative else None
            seen = beam.tokens[first_seen:] + guesses[:ahead] if rule.penalty != 1 else ()
            banned = request.end_tokens if self.generated + ahead < request.min_new_tokens else ()
            choices.append(Choice(rule, row, negative_row, seen, banned, keep_scores))
        return choices

    def guessed_right(self) -> bool:
        """After `follow`: whether that token was guessed. The row then moves on to its output, in the same step."""
        if self.guesses[:1] != self.beams[0].tokens[-1:]:
            return False
        self.guesses, self.index = self.guesses[1:], self.index + 1
        for stream in self.beams + self._negative:
            stream.computed += 1
        return True

    def follow(self, moves: Sequence[Move]) -> None:
        """A beam's first continuation keeps its slots. Any other takes those of a beam that has ended."""
        unclaimed = {parent for parent, _ in moves}
        ended, beams = [beam for index, beam in enumerate(self.beams) if index not in unclaimed], []
        for parent, _ in moves:
            beams.append(self.beams[parent] if parent in unclaimed else ended.pop())
            if parent not in unclaimed:
                self._copies.append(beams[-1].become(self.beams[parent]))
            unclaimed.discard(parent)
        self.beams, self.generated = beams, self.generated + 1
        for beam, (_, token) in zip(beams, moves, strict=True):
            beam.tokens.append(token)
        self._lookup.append(moves[0][1])
        for stream in self._negative:
            stream.tokens.append(moves[0][1])
