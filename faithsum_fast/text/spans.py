"""Ranges of a text's characters. A text may have millions of lines, so nothing here holds an object for each."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import eq
from typing import Any, overload

Range = tuple[int, int]  # start and end, the end exclusive

LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # those of str.splitlines
_LINE = re.compile(rf"\S(?:[^{LINE_ENDS}]*\S)?")


class Spans(Sequence[Range]):
    """A list of ranges in 16 bytes each, where tuples would take 128."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._bounds = array("q", chain.from_iterable(ranges))

    def append(self, span: Range) -> None:
        self._bounds.extend(span)

    def __len__(self) -> int:
        return len(self._bounds) // 2

    @overload
    def __getitem__(self, index: int) -> Range: ...

    @overload
    def __getitem__(self, index: slice) -> list[Range]: ...

    def __getitem__(self, index: int | slice) -> Range | list[Range]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._bounds[2 * index], self._bounds[2 * index + 1]

    def __iter__(self) -> Iterator[Range]:
        bounds = iter(self._bounds)
        return zip(bounds, bounds, strict=True)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other))

    def __repr__(self) -> str:
        return f"Spans({list(self)})"


def lines(text: str) -> Iterator[Range]:
    """Each line that is not blank, without the white space around it."""
    return (line.span() for line in _LINE.finditer(text))


def stripped(text: str, start: int, end: int) -> Range:
    """The range without the white space at its ends."""
    rest = text[start:end].lstrip()
    return end - len(rest), end - len(rest) + len(rest.rstrip())


def is_next_line(text: str, end: int, start: int) -> bool:
    """Whether no blank line lies between a line that ends at `end` and a later one that begins at `start`."""
    return len(f"-{text[end:start]}-".splitlines()) == 2
