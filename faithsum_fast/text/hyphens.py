"""Joins wrapped lines, and tells a hyphen that breaks a word at a line's end from one that belongs to the word."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from faithsum_fast.text.spans import Range
from faithsum_fast.text.wrapping import UNSPACED

SOFT_HYPHEN = "\xad"
LONGEST_WORD = 64

_HYPHENS = "-\u2010"
_WORD = re.compile(rf"\w+(?:[{_HYPHENS}]\w+)*")
_CONJUNCTIONS = ("and", "or", "und", "oder")  # as in "pre- and post-war"
_COMPOUND_OPENINGS = frozenset(
    "self well half non two three five twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
)


def joins(text: str, breaks: Sequence[Range]) -> Iterator[tuple[int, int, str]]:
    """The replacements that undo these line ends, in order: "recom-⏎mended" closes up, and "well-⏎known" keeps its
    hyphen. A hyphen is a replacement of its own, since a sentence may end between it and its line end.
    """
    spelling = _Spelling(text, breaks)
    for start, end in breaks:
        halves = _halves(text, start, end)
        if halves and spelling.is_one_word(*halves):
            yield start - 1, start, ""
        is_unspaced = UNSPACED.match(text, start - 1) and UNSPACED.match(text, end)
        yield start, end, "" if halves or is_unspaced or text[start - 1] == SOFT_HYPHEN else " "


def _halves(text: str, start: int, end: int) -> tuple[str, str] | None:
    """The words on both sides of a line end, if a hyphen ties them."""
    if text[start - 1] not in _HYPHENS:
        return None
    backwards = _WORD.match(text[max(0, start - LONGEST_WORD) : start - 1][::-1])
    after = _WORD.match(text, end, end + LONGEST_WORD)
    return (backwards[0][::-1], after[0]) if backwards and after and after[0] not in _CONJUNCTIONS else None


class _Spelling:
    """How a text writes its words where they are not broken. It needs no dictionary, so it serves any language."""

    def __init__(self, text: str, breaks: Sequence[Range]) -> None:
        self._text, self._breaks = text, breaks

    def is_one_word(self, before: str, after: str) -> bool:
        if (seen := self._as_seen(before, after)) is not None:
            return seen
        if not (before.isalpha() and after.isalpha() and min(len(before), len(after)) > 1):
            return False  # as in "COVID-19", "e-mail" and "state-of-the-art"
        if before[-1].isupper() != after[0].isupper() or before.lower() in _COMPOUND_OPENINGS:
            return False  # as in "Anglo-Saxon" and "UN-backed"
        return self._breaks_words

    def _as_seen(self, before: str, after: str) -> bool | None:
        """Whether the text has them as one word elsewhere. None if it has them in both ways, or in neither."""
        whole, tied = (f"{before}{tie}{after}".lower() in self._words for tie in ("", "-"))
        return None if whole == tied else whole

    @cached_property
    def _breaks_words(self) -> bool:
        """Many programs wrap only at hyphens that are there already. Their texts show it by the words that recur."""
        every = filter(None, (_halves(self._text, *span) for span in self._breaks))
        seen = [self._as_seen(*halves) for halves in every]
        return True in seen or False not in seen

    @cached_property
    def _words(self) -> set[str]:
        return {word[0].lower().replace("\u2010", "-") for word in _WORD.finditer(self._text)}
