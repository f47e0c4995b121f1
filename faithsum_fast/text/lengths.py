"""Bounds the length of a source, and the number of a document's sources."""

import re
import unicodedata
from collections.abc import Container, Iterator

from faithsum_fast.text.spans import LINE_ENDS, Range, Spans, stripped

LONGEST = 1000  # characters of a source, which is about 160 English words
LONGEST_UNPUNCTUATED = 250  # of a run of words with no mark, such as captions, which surely holds several statements
LONGEST_PROSE = 3 * LONGEST  # up to here, what ends in a stop is taken for one true sentence
MOST_SOURCES = 250_000  # a result takes about 200 bytes for each

_LINE_END = re.compile(rf"[^\s\xad\u2010-](?=[^\S{LINE_ENDS}]*[{LINE_ENDS}])")  # but not within a word
_CLAUSE_ENDS = re.compile(r"[;:.!?](?=\s)|[；：]"), re.compile(r",(?=\s)|[，、،]")
_WORD_END = re.compile(r"[^\s\xad\u2010-](?=\s)")
_STOP = re.compile(r"[.!?]\W{0,3}$")
_PUNCTUATION = re.compile(r"[,;:.!?](?!\w)|[，、；：。！？،؟।]")


def bounded(text: str, start: int, end: int) -> Iterator[Range]:
    """The range itself, or its pieces if it is too long."""
    if end - start > LONGEST_UNPUNCTUATED:
        longest = LONGEST if _PUNCTUATION.search(text, start, end) else LONGEST_UNPUNCTUATED
        # A true sentence is cut between clauses, so that its pieces do not depend on how it was wrapped.
        is_prose = end - start <= LONGEST_PROSE and _STOP.search(text, end - 4, end)
        places = (*_CLAUSE_ENDS, _WORD_END) if is_prose else (_LINE_END, *_CLAUSE_ENDS, _WORD_END)
        while end - start > longest:
            cut = _cut(text, start, end, longest, places)
            yield stripped(text, start, cut)
            start = cut
            while text[start].isspace():
                start += 1
    yield start, end


def _cut(text: str, start: int, end: int, longest: int, places: tuple[re.Pattern[str], ...]) -> int:
    """The place of the best kind that is nearest to an even share of the rest."""
    usual, shortest = 2 * longest // 3, longest // 5
    even = start + (end - start) // -((start - end) // usual)
    for place in places:
        found = place.finditer(text, start + shortest, min(start + longest, end - shortest))
        if cuts := [each.end() for each in found]:
            return min(cuts, key=lambda cut: abs(cut - even))
    unaccented = (cut for cut in range(even, even + shortest) if not unicodedata.category(text[cut]).startswith("M"))
    return next(unaccented, even)


def grouped(spans: Spans, turns: Container[int]) -> Spans:
    """Past MOST_SOURCES, short neighbours become one source, unless the second begins at one of `turns`."""
    if len(spans) <= MOST_SOURCES:
        return spans
    groups, least, (first, last) = Spans(), spans[-1][1] // MOST_SOURCES + 1, spans[0]
    for start, end in spans:
        if start > first and (start - first >= least or end - first > LONGEST or start in turns):
            groups.append((first, last))
            first = start
        last = end
    groups.append((first, last))
    return groups
