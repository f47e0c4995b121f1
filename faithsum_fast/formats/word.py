"""Reads a Word file, with Mammoth: its body and then its notes, as they are with all tracked changes accepted."""

import io
import zipfile

import mammoth
from resiliparse.parse.html import HTMLTree

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import FileText
from faithsum_fast.formats.html import plain_text
from faithsum_fast.formats.streams import Stream, whole


def read_word(stream: Stream, encoding: str) -> FileText:
    file = io.BytesIO(whole(stream, limits.MOST_FILE_BYTES))
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()  # zipfile gives no more of a part than its stated size
    if sum(part.file_size for part in parts) > limits.MOST_FILE_BYTES:
        raise FaithsumError(f"unpacked, it {limits.over_bytes(limits.MOST_FILE_BYTES)}")
    if sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels"))) > limits.MOST_WORD_BYTES:
        raise FaithsumError(f"unpacked, its XML {limits.over_bytes(limits.MOST_WORD_BYTES)}")
    # Mammoth's own plain text lacks the notes, and joins the words on both sides of a line break.
    html = mammoth.convert_to_html(file, convert_image=lambda _: [], include_embedded_style_map=False).value
    html = html.replace(">↑</a>", "></a>")  # each note's link back to its mark
    html = html.replace("<td><p>", "<td>").replace("</p></td>", "</td>")  # so that a table's row stays one line
    if not (text := plain_text(HTMLTree.parse(html))):
        raise FaithsumError("it is a Word file with no text: if it holds pictures of pages, run OCR on them first")
    return text
