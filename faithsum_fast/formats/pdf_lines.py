"""The lines of a PDF's pages, and where each stands, from PDFium."""

import ctypes
import math
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from statistics import median_low
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import RAISED

_lock = threading.Lock()  # PDFium may be called by one thread at a time, whatever the document
_LINE = re.compile(r"[^\s][^\r\n\x02]*\x02?")  # PDFium writes \x02 for a hyphen and the line end after it
_LIGATURES = {0xFB00 + index: text for index, text in enumerate(["ff", "fi", "fl", "ffi", "ffl", "st", "st"])}


class Line(NamedTuple):
    """Lengths are in points, on the page as it is shown."""

    text: str
    page: int  # from 1
    left: float
    right: float
    y: float  # of the baseline, down from the page's top
    size: float  # of the type
    first_word: float  # its width
    ends_in_space: bool


class Page(NamedTuple):
    lines: list[Line]  # in the order in which the file draws them
    height: float
    has_picture: bool


def pages_of(data: bytes) -> list[Page]:
    with _lock, closing(_opened(data)) as pdf:
        if len(pdf) > limits.MOST_PAGES:
            raise FaithsumError(f"it has {len(pdf):,} pages, and the limit is {limits.MOST_PAGES:,}: split it")
        pages, characters = [], 0
        for index in range(len(pdf)):
            with closing(pdf[index]) as page, closing(page.get_textpage()) as text:
                if (characters := characters + text.count_chars()) > limits.MOST_CHARACTERS:
                    raise FaithsumError(f"it {limits.OVER_THE_LIMIT}")
                has_picture = any(True for _ in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
                pages.append(Page(_mended(_Reader(page, text, index + 1).lines()), page.get_height(), has_picture))
        return pages


def _opened(data: bytes) -> Any:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise FaithsumError("it is an encrypted PDF: save a copy that opens with no password") from None
        raise FaithsumError("it is a damaged PDF, or no PDF at all") from None


def _mended(parts: Iterable[Line]) -> list[Line]:
    """PDFium may end a line at a raised or lowered character, such as a note mark."""
    lines: list[Line] = []
    for part in parts:
        last = lines[-1] if lines else part
        size, gap = max(last.size, part.size), part.left - last.right
        if last is part or abs(part.y - last.y) > 0.6 * size or not -size / 2 < gap < size:
            lines.append(part)
            continue
        main = max(last, part, key=lambda line: line.right - line.left)
        raised = part.y < main.y - 0.2 * size and part.size < 0.85 * size
        text = (
            last.text + " " * (last.ends_in_space or gap > 0.15 * size) + part.text.translate(RAISED if raised else {})
        )
        lines[-1] = last._replace(
            text=text, right=part.right, y=main.y, size=main.size, ends_in_space=part.ends_in_space
        )
    return lines


class _Reader:
    def __init__(self, page: Any, text: Any, number: int) -> None:
        self._text, self._number = text, number
        self._box, self._turn = page.get_bbox(), page.get_rotation()

    def lines(self) -> Iterator[Line]:
        # By character, since the indices of PDFium's own string of a page are not those of its boxes.
        handle = self._text.raw
        codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(self._text.count_chars()))
        characters = "".join(chr(code) if 0 < code < 0x110000 else "\ufffd" for code in codes)
        for found in _LINE.finditer(characters):
            first, last = found.start(), found.start() + len(found[0].rstrip()) - 1
            # A note mark is small and raised, so a few characters vote on the size and the baseline.
            shown = [index for index in range(first, last + 1) if not characters[index].isspace()]
            voters = shown[:: max(1, len(shown) // 5)]
            y, size = median_low(map(self._baseline, voters)), sorted(map(self._size, voters))[len(voters) // 2]
            words = self._with_raised_digits(found, y, size).replace("\x02", "-").split()
            left = min(self._sides(first)[0], self._sides(last)[0])
            yield Line(
                _whole_characters(" ".join(words)).translate(_LIGATURES),
                self._number,
                left,
                max(self._sides(first)[1], self._sides(last)[1]),
                y,
                size,
                abs(self._sides(first + len(words[0]) - 1)[1] - self._sides(first)[0]),
                found[0][-1].isspace(),
            )

    def _with_raised_digits(self, line: re.Match[str], y: float, size: float) -> str:
        def written(digit: re.Match[str]) -> str:
            index = line.start() + digit.start()
            raised = self._baseline(index) < y - 0.2 * size and self._size(index) < 0.85 * size
            return digit[0].translate(RAISED) if raised else digit[0]

        return re.sub("[0-9]", written, line[0])

    def _shown(self, x: float, y: float) -> tuple[float, float]:
        """From the file's coordinates, which run up from the bottom and ignore the page's rotation."""
        left, bottom, right, top = self._box
        turned = {90: (y - bottom, x - left), 180: (right - x, y - bottom), 270: (top - y, right - x)}
        return turned.get(self._turn, (x - left, top - y))

    def _sides(self, index: int) -> list[float]:
        left, bottom, right, top = self._text.get_charbox(index, loose=True)
        return sorted([self._shown(left, bottom)[0], self._shown(right, top)[0]])

    def _baseline(self, index: int) -> float:
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._text.raw, index, x, y)
        return self._shown(x.value, y.value)[1]

    def _size(self, index: int) -> float:
        """Many programs set all type at size 1, and scale it."""
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._text.raw, index, matrix)
        size: float = raw.FPDFText_GetFontSize(self._text.raw, index)
        return round(abs(size) * math.hypot(matrix.c, matrix.d), 1) or 1.0


def _whole_characters(text: str) -> str:
    """PDFium gives a character such as an emoji as two surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
