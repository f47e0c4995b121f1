"""Reads CSV and TSV."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TextIO

from faithsum_fast.corpus.checks import Item, Warn
from faithsum_fast.corpus.headers import HEADER_WITHIN, Line, NoHeader, find_header, lines_above, named, repeats
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.decoding import check_decoded
from faithsum_fast.methods.rows import MOST_CHARACTERS, OVER_THE_LIMIT, Unreadable
from faithsum_fast.results.columns import Columns, could_be

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # for a single column, whose commas are text
LONGEST_HEADER = 100_000
LONGEST_ROW = 2 * MOST_CHARACTERS
_QUOTING = "a cell that starts with a quote must end with one, and double those inside it"


class _TooLong(Exception):
    pass


class _Lines:
    """Feeds the CSV reader, and keeps the lines of the row that it is reading."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._ahead = file, deque[str]()
        self.row, self._size = list[str](), 0
        self.number = 0  # of the last line that was given out

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._read()):
            raise StopIteration
        self.row.append(line)
        self._size += len(line)
        if self._size > LONGEST_ROW:
            raise _TooLong
        return line

    def opening(self) -> list[str]:
        """The first lines, which stay unread. A pipe is not kept waiting for more than these."""
        while len(self._ahead) < HEADER_WITHIN and (line := self._file.readline(LONGEST_ROW + 1)):
            self._ahead.append(line)
            if len(line) > LONGEST_HEADER:
                break
        return list(self._ahead)

    def begin_row(self) -> None:
        self.row, self._size = [], 0

    def put_back(self, lines: Sequence[str]) -> None:
        self._ahead.extendleft(reversed(lines))
        self.number -= len(lines)

    def skip_row(self) -> None:
        """Goes on to the first line end that is outside quotes."""
        quotes, line = sum(each.count('"') for each in self.row), self.row[-1]
        while (quotes % 2 or not line.endswith("\n")) and (line := self._read()):
            quotes += line.count('"')

    def _read(self) -> str:
        """A line past the limit comes in pieces."""
        line = self._ahead.popleft() if self._ahead else self._file.readline(LONGEST_ROW + 1)
        self.number += line.endswith("\n") or 0 < len(line) <= LONGEST_ROW
        return line


def delimited_rows(file: TextIO, name: str, columns: Columns, warn: Warn) -> Iterator[Item]:
    """The header and the delimiter are found by looking for the document's column."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = _Lines(file)
    while (opening := lines.opening()) and not any(map(str.strip, opening)):
        deque(islice(lines, len(opening)), 0)
        lines.begin_row()
    if not opening:
        return
    try:
        header = find_header(cuts := _cuts(opening), columns)
    except NoHeader:
        check_decoded(next(filter(str.strip, opening)), file.encoding)
        raise
    check_decoded("".join(header.cells), file.encoding)
    if warning := lines_above(header, cuts):
        warn(f"{name}: {warning}.")
    deque(islice(lines, header.end), 0)
    yield from _rows(lines, header, name, file.encoding, warn)


def begins_like_a_table(text: str, columns: Columns) -> bool:
    cuts = _cuts(text[:LONGEST_HEADER].splitlines()[:1])
    return any(line.like_names and any(could_be("document", cell, columns) for cell in line.cells) for line in cuts)


def _cuts(opening: Sequence[str]) -> list[Line]:
    """Each line that is not blank, as each delimiter that it holds would cut it."""
    short, cuts = [line for line in opening if len(line) <= LONGEST_HEADER], []
    for index in range(len(short)):
        found = []
        for delimiter in DELIMITERS:
            reader = csv.reader(short[index:], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                cells = [cell.strip() for cell in next(reader)]
                spaced = delimiter + " " in re.sub('"[^"]*"', "", short[index])
                found.append(Line(index, index + reader.line_num, cells, delimiter, spaced))
        several = [line for line in found if len(line.cells) > 1]
        whole = [line._replace(delimiter=NO_DELIMITER) for line in found[:1]]
        cuts += [line for line in several or whole if line.filled]
    return cuts


def _rows(lines: _Lines, header: Line, name: str, encoding: str, warn: Warn) -> Iterator[Item]:
    names, reader = header.cells, csv.reader(lines, delimiter=header.delimiter, strict=True)
    in_step = True  # False after a broken row, while the lines that follow may be the rest of its text
    read_twice = 0  # the last line that was put back; none is put back again, which keeps the time linear
    while True:
        lines.begin_row()
        first = lines.number + 1
        try:
            if (cells := next(reader, None)) is None:
                return
        except _TooLong:
            lines.skip_row()
            problem = f"the row {OVER_THE_LIMIT}" + ", or close its quote" * (lines.number > first)
            yield Unreadable({"cells": []}, f"{name}, {_span(first, lines.number)}: {problem}")
            continue
        except csv.Error:
            in_step = first > read_twice and _are_rows(lines.row, header)
            if in_step:  # a stray quote took in whole rows
                read_twice = lines.number
                lines.put_back(lines.row[1:])
            lost = " could not be read" * (lines.number > first)
            yield Unreadable({"cells": []}, f"{name}, {_span(first, lines.number)}{lost}: {_QUOTING}")
            continue
        place = f"{name}, {_span(first, lines.number)}"
        if not any(map(str.strip, cells)):
            continue
        if again := repeats(names, cells):
            names = again
            continue
        fits = not any(map(str.strip, cells[len(names) :]))
        in_step = fits and (in_step or _starts_afresh(lines.row, cells, header))
        try:
            check_decoded("".join(cells), encoding)
            if not in_step:
                shape = f"the header has {len(names)} cells and this row {len(cells)}"
                raise FaithsumError(
                    f"{shape if len(cells) != len(names) else 'this seems to be the rest of a broken row'}: "
                    f"put text that holds {header.delimiter!r} or a line break in double quotes"
                )
        except FaithsumError as error:
            yield Unreadable({"cells": cells}, f"{place}: {error}")
            continue
        if _are_rows(lines.row, header):
            warn(
                f"{place} are read as one row, though each looks like a row: is the quote on line {first} a stray one?"
            )
        yield named(names, cells)


def _are_rows(lines: Sequence[str], header: Line) -> bool:
    """Whether there are several lines, and each has the delimiters of a whole row."""
    if len(lines) < 2 or len(header.cells) < 2:
        return False
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 and all(_delimiters(line, header) >= len(header.cells) - 1 for line in filled)


def _starts_afresh(lines: Sequence[str], cells: Sequence[str], header: Line) -> bool:
    """Whether what follows a broken row is a row of its own, and not more of that row's text."""
    text, width = "".join(lines), len(header.cells)
    return len(cells) >= width and _delimiters(text, header) >= width - 1 and not text.count('"') % 2


def _delimiters(text: str, header: Line) -> int:
    """One before a space is taken for a sentence's comma, unless the header has spaces too."""
    return text.count(header.delimiter) - (0 if header.like_prose else text.count(header.delimiter + " "))


def _span(first: int, last: int) -> str:
    return f"lines {first} to {last}" if last > first else f"line {first}"
