"""Reads a PDF's text, with the page of each line."""

import re
from collections import Counter

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import FileText
from faithsum_fast.formats.pdf_headers import without_headers
from faithsum_fast.formats.pdf_lines import pages_of
from faithsum_fast.formats.pdf_paragraphs import pieces_of
from faithsum_fast.formats.streams import Stream, whole

SCANNED = 0.8  # the share of pages that are only pictures, from which a file is refused
STAMP_CHARACTERS = 40  # a scanner's name or a date, on a picture of the page
_NO_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")


def read_pdf(stream: Stream, encoding: str) -> FileText:
    pages = pages_of(whole(stream, limits.MOST_FILE_BYTES))
    sizes = Counter[float]()
    for page in pages:
        for line in page.lines:
            sizes[line.size] += len(line.text)
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    bodies = without_headers(pages, body_size)
    pictures = [index + 1 for index, page in enumerate(pages) if page.has_picture and not bodies[index]]
    stamped = pages and all(page.has_picture for page in pages) and sizes.total() < STAMP_CHARACTERS * len(pages)
    if stamped or (pictures and len(pictures) >= SCANNED * (len(pictures) + sum(map(bool, bodies)))):
        raise FaithsumError("it is a scanned PDF, with pictures of its pages in place of text: run OCR on it first")
    if not sizes:
        raise FaithsumError("it is a PDF with no text: if its letters are drawn as shapes, run OCR on it first")
    # A line that is all there is on every page is no header.
    bodies = bodies if any(bodies) else [page.lines for page in pages]
    text = FileText.of(pieces_of(bodies, body_size), [_unread(pictures)] if pictures else [])
    if len(_NO_CHARACTER.findall(text)) > 0.2 * len(text):
        raise FaithsumError("it is a PDF whose fonts do not say which letters they draw: run OCR on it first")
    return text


def _unread(pages: list[int]) -> str:
    listed = ", ".join(map(str, pages[:10])) + f" and {len(pages) - 10:,} more" * (len(pages) > 10)
    return f"these pages are pictures with no text, and were not read: {listed}"
