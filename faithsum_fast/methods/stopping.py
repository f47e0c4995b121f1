"""Watches a summary being written: ends it when its length is met, and tells a listener of its text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.limits import Length
from faithsum_fast.text.sentences import Splitter

SETTLING_TOKENS = 4  # after a stop, within which it shows whether a new sentence has begun
_INSIDE_SENTENCE = re.compile(r"[\w ,;'’-]*")


@dataclass(frozen=True)
class Stop:
    """For `Generate.stop`. Two that are equal end a text at the same token, so `compare` can share their request."""

    length: Length
    splitter: Splitter
    encoder: ChatEncoder = field(compare=False)
    written: tuple[int, ...] = ()  # tokens of the same text that an earlier request wrote
    tell: Callable[[Sequence[str]], None] | None = field(default=None, compare=False)  # gets the sentences so far

    def __call__(self, tokens: Sequence[int]) -> bool:
        tokens = [*self.written, *tokens]
        if not (self.tell or self._may_be_full(tokens)):
            return False
        text = self.encoder.decode(tokens).lstrip().rstrip("\ufffd")
        if not self.length:
            return self._told([text], full=False)
        kept = self.length.keep(text, self.splitter, finished=False)
        return self._told([text[start:end] for start, end in kept.sentences], kept.full and self._may_be_full(tokens))

    def _told(self, sentences: Sequence[str], full: bool) -> bool:
        if self.tell:
            self.tell(sentences)
        return full

    def _may_be_full(self, tokens: Sequence[int]) -> bool:
        """Spares most steps the splitting of sentences. A word has at least one token."""
        if self.length.words and 2 * len(tokens) >= self.length.words:
            return True
        return not _INSIDE_SENTENCE.fullmatch(self.encoder.decode(tokens[-SETTLING_TOKENS:]))
