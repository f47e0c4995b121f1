"""One text of a completion: where it stops, and the pieces in which it is sent."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Generation
from faithsum_fast.server.grounding import Grounding
from faithsum_fast.text.chat import SEAM_TOKENS, ChatEncoder

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenOdds(NamedTuple):
    text: str
    logprob: float
    offset: int  # in the choice's text
    alternatives: list[tuple[str, float]]


class Piece(NamedTuple):
    """What is new since the last piece."""

    text: str
    logprobs: list[TokenOdds] | None
    citations: list[dict[str, Any]] | None
    finish_reason: str | None


class Choice:
    """The engine's thread calls `stops` and `watch`, and the server's takes the pieces."""

    def __init__(
        self,
        encoder: ChatEncoder,
        end_tokens: Collection[int],
        stops: Sequence[str],
        continues: bool,
        grounding: Grounding | None,
        wrote: Callable[[], None],
    ) -> None:
        """A text that `continues` its prompt keeps its leading space, which SentencePiece would drop."""
        self._encoder, self._end_tokens, self._stops, self._grounding = encoder, end_tokens, stops, grounding
        self._word, self._continues, self._wrote = encoder.encode_reply("a").ids, continues, wrote
        self._window = max((len(stop.encode()) for stop in stops), default=0) + SEAM_TOKENS
        self._characters = self._tokens = self._sentences = self._offset = 0  # that have been sent
        self.latest: Generation | None = None

    def stops(self, tokens: Sequence[int]) -> bool:
        """Most steps decode only the last few tokens."""
        recent = self._after_a_word(tokens[-self._window :])
        return any(stop in recent and stop in self._text(tokens) for stop in self._stops)

    def watch(self, written: Generation) -> None:
        self.latest = written
        self._wrote()

    def piece(self, written: Generation, ended: bool) -> Piece:
        tokens = written.tokens[:-1] if written.tokens[-1] in self._end_tokens else written.tokens
        text = self._text(tokens)
        text = text[: min((text.find(stop) for stop in self._stops if stop in text), default=len(text))]
        text = text if ended else self._settled(text)
        new, self._characters = text[self._characters :], max(self._characters, len(text))
        logprobs = citations = None
        if written.logprobs is not None:
            logprobs = [self._odds(written, index) for index in range(self._tokens, len(tokens))]
            self._tokens += len(logprobs)
        if self._grounding:
            citations = self._grounding.citations(text, written, self._sentences, ended)
            self._sentences += len(citations)
        return Piece(new, logprobs, citations, written.finish_reason if ended else None)

    def _settled(self, text: str) -> str:
        """Without half a character, or what may be the start of a stop string."""
        text = text.rstrip("\ufffd")
        held = (size for stop in self._stops for size in range(len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(held, default=0)]

    def _odds(self, written: Generation, index: int) -> TokenOdds:
        assert written.logprobs is not None
        text, others = self._token(written.tokens[index]), written.alternatives
        listed = [] if others is None else [(self._token(int(token)), _finite(odds)) for token, odds in others[index]]
        self._offset += len(text)
        return TokenOdds(text, _finite(written.logprobs[index]), self._offset - len(text), listed)

    def _token(self, token: int) -> str:
        return self._after_a_word([token], keep_controls=True)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._after_a_word(tokens) if self._continues else self._encoder.decode(tokens)

    def _after_a_word(self, tokens: Sequence[int], keep_controls: bool = False) -> str:
        decode = self._encoder.decode
        return decode([*self._word, *tokens], keep_controls)[len(decode(self._word, keep_controls)) :]


def _finite(logprob: float) -> float:
    return max(LEAST_LOGPROB, float(logprob)) if math.isfinite(logprob) else LEAST_LOGPROB
