"""Finds the numbers and names in a sentence that a document lacks."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from faithsum_fast.checking.numbers import numbers_in, values_in
from faithsum_fast.checking.words import plain
from faithsum_fast.text.sentences import Range, after_marker

_WORD = re.compile(r"(?:[^\W\d_]\.){2,}|[^\W\d_]+")  # U.S. is one word
_TITLES = frozenset({"mr", "mrs", "ms", "dr"})
_ENDINGS = ("s", "i", "is", "n", "ns", "ian", "ians")  # of plurals and peoples, on names too short for a stem
STEM = 5  # letters that two forms of a name share, as Australia and Australian do


class Mentions:
    """What a document mentions."""

    def __init__(self, text: str) -> None:
        words = _WORD.findall(unicodedata.normalize("NFC", text))
        self._words = set(map(plain, words))
        self._stems = {word[:STEM] for word in self._words}
        self._initials = "".join(word[0].casefold() for word in words if len(word) > 3 or word[0].isupper())
        self._values = values_in(text)

    def missing(self, sentence: str, is_common: Callable[[str], bool]) -> tuple[list[Range], list[Range]]:
        """The numbers and the names. A capital marks a name, except on a first word that `is_common` in lower case."""
        numbers = numbers_in(sentence, after_marker(sentence))
        names = [span for span in _capitalised(sentence, is_common) if not self._has(sentence[slice(*span)])]
        return [number.span for number in numbers if not number.is_among(self._values)], _runs(sentence, names)

    def _has(self, written: str) -> bool:
        word = plain(written)
        forms = {word, *(word + end for end in _ENDINGS), *(word.removesuffix(end) for end in _ENDINGS)}
        if forms & self._words or (len(word) >= STEM and word[:STEM] in self._stems):
            return True
        return written.isupper() and word in self._initials


def _capitalised(sentence: str, is_common: Callable[[str], bool]) -> Iterator[Range]:
    for found in _WORD.finditer(sentence, start := after_marker(sentence)):
        word, before = plain(found[0]), sentence[start : found.start()].rstrip()
        if not found[0][0].isupper() or len(word) < 2 or word in _TITLES:
            continue
        first = not any(map(str.isalpha, before)) or before[-1] in ':"“'
        if not first or found[0].isupper() or not (is_common(word) or word.endswith(("ly", "ing", "ed"))):
            yield found.span()


def _runs(sentence: str, words: Iterable[Range]) -> list[Range]:
    """Neighbouring words as one name."""
    names: list[Range] = []
    for start, end in words:
        if names and not sentence[names[-1][1] : start].strip():
            start = names.pop()[0]
        names.append((start, end))
    return names
