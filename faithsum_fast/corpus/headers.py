"""Finds a table's header among its first lines, and names each row's cells by it.

The header is a line that names the document's column. A title may stand above it, and a data row may hold such a name
as a value, so each of those lines is judged by its cells and by the lines around it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.columns import Columns, could_be

HEADER_WITHIN = 30  # lines at the top of a table that are searched for the header
SENTENCE_WORDS = 5
TELLING_ROLES = ("document", "sentences", "reference", "summary", "id")  # "question" is as often a cell's value


class Line(NamedTuple):
    """One way to cut a line into cells. A text file's line has one for each delimiter."""

    start: int  # counted from 0
    end: int  # a quoted cell may go on for more lines
    cells: list[str]  # stripped
    delimiter: str = ""
    like_prose: bool = False  # a space follows a delimiter, as it follows the commas of a sentence

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def like_a_row(self) -> bool:
        return len(self.filled) > 1 and not self.like_prose

    @property
    def like_names(self) -> bool:
        return self.like_a_row and not any(_is_sentence(cell) or _is_number(cell) for cell in self.cells)


class NoHeader(FaithsumError):
    pass


def find_header(lines: Sequence[Line], columns: Columns) -> Line:
    """`lines` are in order, and none is blank."""
    naming = [line for line in lines if any(could_be("document", cell, columns) for cell in line.cells)]
    wide = [line for line in naming if len(line.filled) > 1 and _heads_columns(line, lines, columns)]
    narrow = [line for line in naming if len(line.filled) == 1 and _heads_one_column(line, lines)]
    if not (found := sorted(wide, key=lambda line: line.like_prose) + narrow):
        wanted = f"`{columns['document']}`" if "document" in columns else "`document`, `article` or `text`"
        likeliest = min(lines, key=lambda line: (not line.like_names, line.start, -len(line.filled)), default=None)
        names = ", ".join(f"`{cell[:40]}`" for cell in likeliest.filled[:20]) if likeliest else "too long"
        raise NoHeader(
            f"no header names {wanted}. Its columns seem to be {names}: name the document's with --document-column"
        )
    seen = set[str]()
    for cell in found[0].filled:
        if cell in seen:
            raise FaithsumError(f"two columns are named `{cell}`: rename one")
        seen.add(cell)
    return found[0]


def lines_above(header: Line, lines: Sequence[Line]) -> str | None:
    """A warning, if the header is not the table's first line."""
    if lines[0].start == header.start:
        return None
    return f"line {header.start + 1} is taken as the header, and what stands above it is not read"


def repeats(header: Sequence[str], cells: Sequence[str]) -> list[str] | None:
    """The cells as a header, if they are its names again in any order, as in tables that were joined."""
    names = [cell.strip('\ufeff"').strip() for cell in cells[: len(header) + 1] if len(cell) < 1000]
    return names if len(cells) == len(header) and sorted(names) == sorted(header) else None


def named(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Missing cells are empty. A column with no name is kept by its number, where it holds something."""
    pairs = enumerate(zip(header, [*cells, *[""] * (len(header) - len(cells))], strict=False), 1)
    return {column or f"column {number}": cell for number, (column, cell) in pairs if column or cell}


def _heads_columns(line: Line, lines: Sequence[Line], columns: Columns) -> bool:
    if sum(any(could_be(role, cell, columns) for cell in line.cells) for role in TELLING_ROLES) > 1:
        return True
    above = [other for other in lines if other.start < line.start]
    as_wide = [other for other in above if other.like_a_row and len(other.filled) >= len(line.filled)]
    if not any(other.like_names for other in as_wide) and _stands_over_a_document(line, lines, columns):
        return True
    if as_wide:
        return False  # the table began earlier, so this is one of its rows
    if "document" in columns:
        return True
    return line.like_names if above else not any(map(_is_sentence, line.cells))


def _stands_over_a_document(line: Line, lines: Sequence[Line], columns: Columns) -> bool:
    """Whether the next row holds a sentence under the document's name. Under a mere value it would hold another."""
    below = next((other for other in lines if other.start >= line.end and other.delimiter == line.delimiter), None)
    pairs = zip(line.cells, below.cells, strict=False) if below and not line.like_prose else ()
    return any(could_be("document", name, columns) and _is_sentence(cell) for name, cell in pairs)


def _heads_one_column(line: Line, lines: Sequence[Line]) -> bool:
    """Not if it is a line of a cell in a wider table, or the title above one."""
    if any(other.like_a_row for other in lines if other.start < line.start):
        return False
    below = [other for other in lines if other.start >= line.end]
    headers = [other for other in below if other.start == below[0].start and other.like_names]
    return not line.cells[0] or not any(_has_rows(header, below) for header in headers)


def _has_rows(header: Line, lines: Sequence[Line]) -> bool:
    """Whether the next line is cut by the same delimiter into at least as many cells."""
    below = [line for line in lines if line.start >= header.end]
    first = (line for line in below if line.start == below[0].start and line.delimiter == header.delimiter)
    return any(len(line.cells) >= len(header.cells) for line in first)


def _is_sentence(cell: str) -> bool:
    """A survey's columns may be named by whole questions."""
    return len(cell.split(maxsplit=SENTENCE_WORDS)) >= SENTENCE_WORDS and not cell.endswith(("?", ":", ")"))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[-\d.,:/ ]*", cell))
