"""The bookkeeping of one document's beam search, with transformers' rules. It holds no tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faithsum_fast.engine.requests import Move

OUT = -1e9  # the score of a beam or a place that holds nothing yet


class Candidate(NamedTuple):
    score: float  # the sum of log-probabilities
    beam: int
    token: int


class Hypothesis(NamedTuple):
    score: float  # once it is finished, divided by its length to the penalty's power
    tokens: tuple[int, ...] = ()
    path: tuple[int, ...] = ()  # the beam that each token continued


class Beams:
    def __init__(
        self, width: int, length_penalty: float, early_stopping: bool | str, max_new_tokens: int, end_tokens: int
    ) -> None:
        self._width, self._penalty, self._early_stopping = width, length_penalty, early_stopping
        self._max_new_tokens = max_new_tokens
        self.candidates = max(2, 1 + end_tokens) * width  # so many that `width` of them do not end
        self._running = [Hypothesis(0.0)] + [Hypothesis(OUT)] * (width - 1)
        self.finished = [Hypothesis(OUT)] * width  # best first
        self.done = False

    def rank(self, best: Sequence[Sequence[tuple[float, int]]]) -> list[Candidate]:
        """The best continuations, from each beam's best (log-probability, token) pairs."""
        pairs = [(beam, *pair) for beam, own in enumerate(best) for pair in own]
        # Rounded to fp32 like transformers' sums, so that near ties fall the same way.
        sums = np.array([self._running[beam].score + score for beam, score, _ in pairs], np.float32).tolist()
        order = sorted(range(len(pairs)), key=lambda index: -sums[index])[: self.candidates]
        return [Candidate(sums[index], pairs[index][0], pairs[index][2]) for index in order]

    def advance(self, candidates: Sequence[Candidate], ends: Sequence[bool]) -> list[Move]:
        """Takes candidates, best first, and whether each ends its text. Once `done`, `finished` stays as it is."""

        def continued(candidate: Candidate, score: float) -> Hypothesis:
            before = self._running[candidate.beam]
            return Hypothesis(score, (*before.tokens, candidate.token), (*before.path, candidate.beam))

        length = len(self._running[0].tokens) + 1
        ranked = list(zip(candidates, ends, strict=True))
        if not self.done:
            ended = [continued(each, each.score / length**self._penalty) for each, end in ranked[: self._width] if end]
            self.finished = sorted(self.finished + ended, key=lambda each: -each.score)[: self._width]
        going = sorted(ranked, key=lambda pair: -(pair[0].score + pair[1] * OUT))[: self._width]
        self._running = [continued(each, each.score + end * OUT) for each, end in going]

        hoped_length = self._max_new_tokens if self._early_stopping == "never" and self._penalty > 0 else length
        hopeless = self._running[0].score / hoped_length**self._penalty <= self.finished[-1].score
        full = self._early_stopping is True and bool(self.finished[-1].tokens)
        self.done = self.done or hopeless or full or all(ends)
        return [(each.beam, each.token) for each, _ in going]
