"""Finds a PDF's running headers, footers and page numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from faithsum_fast.formats.pdf_lines import Line, Page

MARGIN = 0.2  # the share of a page's height, at its top and at its bottom, that is searched
MOST_ROWS = 4  # of one header or footer
LARGEST = 1.3  # times the body's type; anything larger is a title, even if it is repeated

_NUMBER = r"\d{1,3}|(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3})"  # four digits are more often a year
_PAGE_NUMBER = re.compile(rf"[-–—\[(| ]*(?:page |p\. ?)?(?:{_NUMBER})(?: ?(?:/|of) ?\d{{1,4}})?[-–—\])| ]*", re.I)

Band = tuple[bool, int]  # whether at the top, and the distance from that edge


def without_headers(pages: Sequence[Page], body_size: float) -> list[list[Line]]:
    """Each page's other lines.

    A running line stands at the same height on many pages, and says the same there or holds the page's number.
    The first line of the body has a fixed height too, but few of the lines at that height agree.
    """
    edges = [[_rows(page, at_top) for at_top in (True, False)] for page in pages]
    bands = defaultdict[Band, list[Line]](list)
    for page, (top, bottom) in zip(pages, edges, strict=True):
        for at_top, rows in ((True, top), (False, bottom)):
            for line in (line for row in rows[:MOST_ROWS] for line in row if line.size <= LARGEST * body_size):
                if (distance := line.y if at_top else page.height - line.y) < MARGIN * page.height:
                    bands[at_top, round(distance)].append(line)
    running = set[Line]()
    for lines in _merged(bands):
        recurring = _recurring(lines)
        if len(recurring) >= 0.6 * len(lines) and len({line.page for line in recurring}) >= min(len(pages) // 3, 5):
            running.update(recurring)
    numbers = {line for lines in bands.values() for line in lines if _PAGE_NUMBER.fullmatch(line.text)}
    dropped = {line for page in edges for rows in page for line in _outermost(rows, running, numbers)}
    return [[line for line in page.lines if line not in dropped] for page in pages]


def _rows(page: Page, from_top: bool) -> list[list[Line]]:
    """The lines that stand side by side, from one edge inwards."""
    rows: list[list[Line]] = []
    for line in sorted(page.lines, key=lambda line: line.y, reverse=not from_top):
        if not rows or abs(line.y - rows[-1][0].y) > line.size / 2:
            rows.append([])
        rows[-1].append(line)
    return rows


def _merged(bands: dict[Band, list[Line]]) -> Iterator[list[Line]]:
    """Joins the bands that are up to two points apart."""
    for at_top, distance in sorted(bands):
        if lines := [line for step in range(3) for line in bands.get((at_top, distance + step), ())]:
            yield lines


def _recurring(lines: Sequence[Line]) -> list[Line]:
    marks = [set(_marks(line)) for line in lines]
    pages = Counter(
        mark for mark, _ in {(mark, line.page) for line, own in zip(lines, marks, strict=True) for mark in own}
    )
    return [line for line, own in zip(lines, marks, strict=True) if any(pages[mark] > 1 for mark in own)]


def _marks(line: Line) -> Iterator[object]:
    """What would be the same on another page, if the line were a running one."""
    yield line.text
    if re.search(r"[^\W\d_]{4}[.!?]$|\d[.!?]$", line.text):  # a sentence, which may well count along with the pages
        return
    for number in re.finditer(r"(?<!\d)\d{1,6}(?!\d)", line.text[:300]):
        before, after, offset = line.text[: number.start()], line.text[number.end() :], int(number[0]) - line.page
        yield before, after, offset
        if not before or not after:  # beside the name of a chapter, which changes
            yield offset


def _outermost(rows: Sequence[Sequence[Line]], running: set[Line], numbers: set[Line]) -> list[Line]:
    """The running rows at one edge, up to a gap: a table's repeated heading and a refrain have none after them."""
    found, count = list[Line](), 0
    for row, following in zip(rows[:MOST_ROWS], [*rows[1:], None], strict=False):
        own = [line for line in row if line in running or (line in numbers and len(row) == 1 and not count)]
        found += own
        if following is None or abs(following[0].y - row[0].y) > 1.5 * row[0].size:
            count = len(found)
        if len(own) < len(row):
            break
    return found[:count]
