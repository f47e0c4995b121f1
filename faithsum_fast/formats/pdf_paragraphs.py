"""Joins a PDF's lines into paragraphs, which may run on across columns and pages."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from statistics import median_low

from faithsum_fast.formats.content import PARAGRAPH, Piece
from faithsum_fast.formats.pdf_lines import Line
from faithsum_fast.text.hyphens import SOFT_HYPHEN, joins
from faithsum_fast.text.wrapping import UNSPACED

NEAR = 8  # lines on either side, which show how wide a column is

_STOP = re.compile(r"[.!?:;…。！？][\"'”’»)\]]*[\d⁰¹²³⁴-⁹]{0,3}$")
_BULLET = re.compile("[•◦▪■●○‣⁃∙·*\ue000-\uf8ff]")  # symbol fonts have theirs in the private range
_ITEM = re.compile(r"[-–—]\s|\(?(\d{1,2}|[a-z]|[ivx]{2,4})[.)]\s")
_ADDRESS = re.compile(r"https?://|www\.|/[\w-]{20}")


def pieces_of(pages: Sequence[Sequence[Line]], body_size: float) -> Iterator[Piece]:
    """One for each line, less the hyphens that only break a word."""
    paragraphs = _paragraphs(pages, body_size)
    lines, last_lines = list(chain(*paragraphs)), {paragraph[-1] for paragraph in paragraphs}
    ends = [end - 1 for end in accumulate(len(line.text) + 1 for line in lines)]
    wraps = [(end, end + 1) for line, end in zip(lines, ends, strict=True) if line not in last_lines]
    replaced = {start: new for start, _, new in joins("\n".join(line.text for line in lines), wraps)}
    separator, before = PARAGRAPH, None
    for line, end in zip(lines, ends, strict=True):
        text = line.text[:-1] if end - 1 in replaced else line.text
        closed = separator == " " and before and _no_space(before, line)
        yield Piece("" if closed else separator, text.replace(SOFT_HYPHEN, ""), {"page": line.page})
        separator, before = replaced.get(end, PARAGRAPH), line


def _paragraphs(pages: Sequence[Sequence[Line]], body_size: float) -> list[list[Line]]:
    """Notes at the foot of a page wait until the paragraph that they interrupt has ended."""
    layout = _Layout(pages)
    ordered, waiting = list[list[Line]](), list[list[Line]]()
    last: Line | None = None
    for body, notes in (_body_and_notes(lines, body_size) for lines in pages):
        for line in body:
            if last is None or not layout.goes_on(last, line):
                ordered += [*waiting, []]
                waiting = []
            ordered[-1].append(last := line)
        for index, line in enumerate(notes):
            if not index or not layout.goes_on(notes[index - 1], line):
                waiting.append([])
            waiting[-1].append(line)
    return ordered + waiting


def _body_and_notes(lines: Sequence[Line], body_size: float) -> tuple[Sequence[Line], Sequence[Line]]:
    foot = max((line.y for line in lines if line.size > 0.93 * body_size), default=float("inf"))
    return [line for line in lines if line.y <= foot + 1], [line for line in lines if line.y > foot + 1]


def _no_space(line: Line, following: Line) -> bool:
    """Whether the line could have been wrapped where no space is: at a dash, at a slash or inside a web address."""
    last, first = line.text.rpartition(" ")[2], following.text.partition(" ")[0]
    if line.ends_in_space:
        return False
    if _ADDRESS.search(last):
        return not first.startswith("http") and bool(re.search(r"\w[-/=&_]|\.\w\w|^[a-z]*\d{3}", first))
    return bool(re.search(r".[-–—/\xad]$", last) or re.match(r"[–—].", first))


def _same_size(line: Line, other: Line, within: float = 0.07) -> bool:
    return abs(line.size - other.size) <= within * line.size


def _surely_wrapped(line: Line, following: Line) -> bool:
    first = following.text[0]
    return (first.islower() and not _ITEM.match(following.text)) and not _STOP.search(line.text)


class _Layout:
    """The document's line spacing and column widths, which tell a wrapped line from a paragraph's last."""

    def __init__(self, pages: Sequence[Sequence[Line]]) -> None:
        self._room = {line: room for lines in pages for line, room in zip(lines, _room_left(lines), strict=True)}
        pairs = [(a, b) for lines in pages for a, b in pairwise(lines) if _same_size(a, b) and b.y - a.y > a.size / 2]
        wrapped = [(a, b) for a, b in pairs if _surely_wrapped(a, b)]
        spacings = defaultdict[float, list[float]](list)
        for line, following in wrapped or pairs:  # a script with no capitals shows none as surely wrapped
            spacings[line.size].append(following.y - line.y)
        self._spacing = {size: median_low(values) for size, values in spacings.items()}
        widths = sorted((line.right - line.left) / line.size for line, _ in wrapped)
        self._narrowest = 0.7 * widths[len(widths) // 10] if widths else 15  # in units of the type's size
        # Many programs show which lines wrap: each ends in a space, or each is stretched to the column's edge.
        plain = [line for line, _ in wrapped if line.text[-1].isalpha()]
        self._spaced = _nearly_all([line.ends_in_space for line in plain])
        self._justified = _nearly_all([self._room[line] < line.size / 4 for line in plain])
        self._indented = {line for lines in pages for line in _indented(lines)}

    def goes_on(self, line: Line, following: Line) -> bool:
        if not _same_size(line, following, 0.2) or _BULLET.match(following.text):
            return False
        drop = following.y - line.y if following.page == line.page else 0
        if drop > 1.2 * self._spacing.get(line.size, 1.3 * line.size):
            return False
        width, room, stops = line.right - line.left, self._room[line], bool(_STOP.search(line.text))
        whole_word = not (_no_space(line, following) or UNSPACED.match(line.text[-1]) or line.text[-1] == "-")
        finished = (stops and line.text[-1] not in ":;") or _ADDRESS.search(line.text.rpartition(" ")[2])
        if self._spaced and finished and whole_word and not line.ends_in_space and not following.text[0].islower():
            return False
        if _surely_wrapped(line, following) and (room < width or room < following.first_word + line.size):
            return True
        if not _same_size(line, following) or following in self._indented:
            return False
        if self._justified and whole_word and room > line.size / 2:
            return False
        if width < self._narrowest * line.size or (stops and _ITEM.match(following.text)):
            return False
        word = line.size if UNSPACED.match(following.text) else following.first_word
        # Some programs wrap a little early, to even out a ragged edge.
        return room < word + line.size / 2 + (0 if stops else 0.05 * width)


def _nearly_all(votes: Sequence[bool]) -> bool:
    return len(votes) >= 10 and sum(votes) >= 0.9 * len(votes)


def _indented(lines: Sequence[Line]) -> Iterator[Line]:
    """The lines that stand a little to the right of both neighbours, and that the next line goes on from."""
    for before, line, after in zip(lines, lines[1:], lines[2:], strict=False):
        if all(0.7 < (line.left - other.left) / line.size < 5 for other in (before, after)) and _surely_wrapped(
            line, after
        ):
            yield line


def _room_left(lines: Sequence[Line]) -> Iterator[float]:
    """How much wider each line could be in its column."""
    for index, line in enumerate(lines):
        near = lines[max(0, index - NEAR) : index + NEAR + 1]
        column = [each for each in near if each.left <= line.right and each.right >= line.left]
        column = [each for each in column if _same_size(line, each)]
        if re.search("[\u0590-\u08ff]", line.text):  # Hebrew and Arabic end on the left
            yield line.left - min(each.left for each in column)
        else:
            yield max(each.right for each in column) - line.right
