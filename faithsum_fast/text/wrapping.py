"""Tells the line ends that only wrap prose from those that end a heading, a list item or a paragraph."""

import re
import unicodedata
from collections.abc import Container, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from faithsum_fast.text.spans import Range, Spans, is_next_line, lines

NARROWEST, WIDEST = 20, 200  # characters at which text may be wrapped

_ITEM = r"[-*+•>]\s|\d{1,3}[.)]\s"
_ON_ITS_OWN = r"#{1,6}\s|\||```|~~~|[-=*_]{3,}\s*$"  # a heading, a table's row, a fence or a rule
_STARTS_ANEW = re.compile(rf"{_ITEM}|{_ON_ITS_OWN}")
_LABEL = re.compile(r"\w+:\s")  # such as a field's name
_STANDS_ALONE = re.compile(_ON_ITS_OWN)
_ENDS_SENTENCE = re.compile(r"[.!?…:][\"'”’»)\]*_]*$")
_WORD = re.compile(r"\S*")
_STOP, _ANY_STOP = re.compile("[.!?]"), re.compile("[.!?。！？।؟۔።]")
_BROKEN_WORD = re.compile(r"[^\W\d_][\xad\u2010-]$")
UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Chinese and Japanese, which wrap at any character


class _Break(NamedTuple):
    """A line end that might only wrap."""

    span: Range  # with the white space around it
    width: int  # of the line before it
    next_word: int  # its length
    sure: bool
    before_label: bool


def soft_breaks(text: str, turns: Container[int] = (), any_script: bool = False) -> Spans:
    """The range of each line end that stands for a space, with the white space around it.

    A line is wrapped if it stops in mid-sentence and the next goes on in lower case. Such lines give the text's width,
    and any other line is then wrapped too if the next word would have taken it to about that width.
    A line that begins at one of `turns` never continues the one before. With `any_script`, a line is also wrapped if it
    ends within a word, or if its script has no capitals and it is as long as the next.
    """
    every = partial(_possible, text, turns, any_script)
    if not (_ANY_STOP if any_script else _STOP).search(text) or not any(each.sure for each in every()):
        return Spans()
    labelled = [bool(_LABEL.match(text, *line)) for line in lines(text)]
    labels_count = 5 * sum(labelled) >= len(labelled)

    def possible() -> Iterator[_Break]:
        return (each for each in every() if not (labels_count and each.before_label))

    if not (widths := [each.width for each in possible() if each.sure]):
        return Spans()
    width = median(widths)
    return Spans(
        each.span
        for each in possible()
        if each.sure or (each.width <= 1.25 * width and each.width + each.next_word >= 0.9 * width)
    )


def _possible(text: str, turns: Container[int], any_script: bool) -> Iterator[_Break]:
    for (start, end), (begins, ends) in pairwise(lines(text)):
        width, is_broken = end - start, any_script and _BROKEN_WORD.match(text, max(start, end - 2), end)
        if width > WIDEST or (width + ends - begins < NARROWEST and not is_broken) or begins in turns:
            continue
        word = _WORD.match(text, begins, ends)
        assert word is not None
        next_word = 1 if any_script and UNSPACED.match(text, begins) else len(word[0])
        if (width + next_word < NARROWEST and not is_broken) or not is_next_line(text, end, begins):
            continue
        if _STANDS_ALONE.match(text, start, end) or _STARTS_ANEW.match(text, begins, ends):
            continue
        goes_on = text[begins].islower() or (any_script and _goes_on_without_case(text, start, end, begins, ends))
        sure = goes_on and not _ENDS_SENTENCE.search(text, start, end)
        yield _Break((end, begins), width, next_word, sure, bool(_LABEL.match(text, begins, ends)))


def _goes_on_without_case(text: str, start: int, end: int, begins: int, ends: int) -> bool:
    """Two lines of one length with a sentence's end inside them are prose, and no list or verse."""
    if unicodedata.category(text[begins]) != "Lo" or abs((ends - begins) - (end - start)) > 0.15 * (end - start):
        return False
    return not _ANY_STOP.search(text, end - 2, end) and _ANY_STOP.search(text, start, ends - 2) is not None
