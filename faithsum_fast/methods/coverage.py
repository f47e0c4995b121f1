"""Spreads a summary's sentences over a long document or several, and notices when they are not."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from faithsum_fast.results.summary import Summary
from faithsum_fast.text.limits import ARTICLE_WORDS, count_words
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.spans import Range

SECTION_WORDS = 1000  # in much shorter sections, a model loses track of who and what is meant
LEAST_SECTIONS = 3
SMALL_SHARE = 0.5  # of a long document, within which all of a summary's best sources should not lie


class Section(NamedTuple):
    """Source sentences [first, end), and how many of the summary's sentences they get."""

    first: int
    end: int
    sentences: int


def members_of(result: Summary) -> list[Range]:
    """The sentences of each document of a row that has several."""
    names = [location.get("document") for location in result.locations or ()]
    runs = [list(run) for _, run in groupby(range(len(names)), names.__getitem__)]
    return [(run[0], run[-1] + 1) for run in runs] if len(runs) > 1 else []


def is_long(text: str) -> bool:
    return count_words(text, ARTICLE_WORDS + 1) > ARTICLE_WORDS


def sections_of(document: Document, members: Sequence[Range], sentences: int) -> list[Section]:
    """They cover the document in order, and share out the sentences. None ends inside a later member."""
    if not members:
        return _evenly(document, 0, len(document.spans), sentences)
    if len(members) >= sentences:
        starts = [first for first, _ in members]
        return [Section(*bounds, 1) for bounds in pairwise(_cuts(document, starts, len(document.spans), sentences))]
    sizes, shares = [_size(document, *member) for member in members], [1] * len(members)
    for _ in range(min(sentences, len(document.spans)) - len(members)):
        shares[max(range(len(members)), key=lambda index: sizes[index] / shares[index])] += 1
    return [
        section
        for (first, end), share in zip(members, shares, strict=True)
        for section in (
            _evenly(document, first, end, share)
            if is_long(document.part(first, end).text)
            else [Section(first, end, share)]
        )
    ]


def _evenly(document: Document, first: int, end: int, sentences: int) -> list[Section]:
    words = count_words(document.text[document.spans[first][0] : document.spans[end - 1][1]], sentences * SECTION_WORDS)
    count = min(sentences, end - first, max(LEAST_SECTIONS, words // SECTION_WORDS))
    bounds = pairwise(_cuts(document, range(first, end), end, count))
    # An opening says what the rest is about, so earlier sections get the sentences that are left over.
    return [Section(*each, (sentences + count - 1 - index) // count) for index, each in enumerate(bounds)]


def _cuts(document: Document, starts: Sequence[int], end: int, count: int) -> list[int]:
    """The bounds of `count` runs of about equal length, each of which begins at one of `starts`."""
    origin, size, chosen = document.spans[starts[0]][0], _size(document, starts[0], end), [0]
    for number in range(1, count):
        place = bisect_left(starts, origin + size * number / count, key=lambda index: document.spans[index][0])
        chosen.append(min(max(place, chosen[-1] + 1), len(starts) - count + number))
    return [*(starts[place] for place in chosen), end]


def _size(document: Document, first: int, end: int) -> int:
    return document.spans[end - 1][1] - document.spans[first][0]


def narrowness(document: Document, result: Summary) -> str | None:
    """A warning, if the summary's citations leave out a document, or most of a long one."""
    cited = [citation["sources"] for citation in result.citations or () if citation["sources"]]
    if not cited:
        return None
    if members := members_of(result):
        used = sum(any(first <= index < end for own in cited for index in own) for first, end in members)
        return f"the summary draws on only {used} of the {len(members)} documents" if used < len(members) else None
    first, last = min(own[0] for own in cited), max(own[0] for own in cited)
    if _size(document, first, last + 1) >= SMALL_SHARE * len(document.text) or not is_long(document.text):
        return None
    where = f"sentence {first}" if first == last else f"sentences {first} to {last}"
    return f"the summary draws on a small part of the document: {where} of {len(document.spans):,}"
