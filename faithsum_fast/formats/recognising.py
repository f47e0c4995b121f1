"""Tells a file's format from how it begins, and refuses the kinds that we do not read by their names."""

import re

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.decoding import encoding_of
from faithsum_fast.formats.endings import is_document
from faithsum_fast.formats.streams import Stream

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")  # text has none of these, unless it is UTF-16
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapper of any Office file that has a password
_ZIPPED = {"docx": "word", "xlsx": "excel"}
_MARKUP = {
    "html": r"(?is)(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype\s+html|html|head|body)[\s>]",
    "vtt": r"WEBVTT\s",
    "srt": r"\d+\s+\d+:\d\d:\d\d[,.]\d+ *--> *\d",
}
_OTHER_MARKUP = {
    r"\{\\rtf": "an RTF file: save it as .docx, PDF or text",
    r"%!PS": "a PostScript file: convert it to PDF",
    r"<\?xml\s|<svg\s": "an XML file: save its text, or read the markup itself with --input-format text",
    r"\[Script Info\]": "a file of SubStation subtitles: save them as SRT or WebVTT",
    r"(?i)([\w-]+:.*\n([ \t].*\n)*)*MIME-Version:": "an email or an MHTML archive: save it as HTML, PDF or text",
}
# By the ending or the media type that the library `filetype` gives.
_OTHER_BINARY = {
    **dict.fromkeys(("zip", "tar", "7z", "rar"), "an archive ({}): unpack it, and name its folder"),
    **dict.fromkeys(("gz", "bz2", "xz", "zst", "lz4", "lz", "Z"), "compressed ({}) in a way that we do not undo"),
    **dict.fromkeys(("pptx", "odp"), "a presentation ({}): save it as PDF"),
    "odt": "an OpenDocument text ({}): save it as .docx, PDF or text",
    "ods": "an OpenDocument spreadsheet ({}): save it as .xlsx or CSV",
    "epub": "an e-book ({}): convert it to text, HTML or PDF",
    "image": "an image ({}): run OCR on it first",
    "audio": "a sound recording ({}): transcribe it first",
    "video": "a video ({}): give its subtitles or its transcript",
}


def recognise(stream: Stream, expected: str, encoding: str, chosen: bool = False) -> str:
    """A binary file is what it is. A text is as `expected`, if that is a table or the user has `chosen` it."""
    head = stream.peek()
    if (found := _binary_format(head, expected)) or chosen or not is_document(expected):
        return found or expected
    opening = head.decode(encoding_of(stream, encoding), "replace").lstrip("\ufeff \t\r\n")
    if found := next((name for name, pattern in _MARKUP.items() if re.match(pattern, opening)), None):
        return found
    if expected != "html" and (other := next((w for p, w in _OTHER_MARKUP.items() if re.match(p, opening)), None)):
        raise FaithsumError(f"it is {other}")
    return expected


def _binary_format(head: bytes, expected: str) -> str | None:
    if re.match(rb"\s*%PDF-\d", head):
        return "pdf"
    # Two letters are the whole mark of some formats, and a text may begin with any two.
    if not _BINARY.search(head) or head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(_OLD_OFFICE):
        if expected in _ZIPPED.values():
            raise FaithsumError("it is an encrypted Office file, or an old one: save it again, with no password")
        raise FaithsumError("it is an old Office file (.doc, .xls or .ppt): save it as .docx, .xlsx or PDF")
    import filetype

    if (kind := filetype.guess(head)) is None or kind.extension in ("rtf", "ps"):
        return None
    if kind.extension in _ZIPPED:
        return _ZIPPED[kind.extension]
    if kind.extension == "zip" and expected in _ZIPPED.values():  # its telling part may lie past the head
        return expected
    what = _OTHER_BINARY.get(kind.extension) or _OTHER_BINARY.get(kind.mime.partition("/")[0], "a binary file ({})")
    raise FaithsumError(f"it is {what.format(kind.extension.upper())}")
