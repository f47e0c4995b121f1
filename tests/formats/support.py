"""Makes small PDFs. files/harbour.docx was saved by LibreOffice Writer, with tracked changes and a running header."""

import textwrap
from pathlib import Path

from faithsum_fast.text.sentences import Document

FILES = Path(__file__).parent / "files"
PICTURE = "q 500 0 0 700 50 50 cm BI /W 1 /H 1 /CS /G /BPC 8 ID a EI Q"


def line(text, y, x=72, size=10):
    """Courier is 0.6 of its size wide. `y` counts down from the top of a page that is 792 high."""
    return f"BT /F {size} Tf {x} {792 - y} Td <{text.encode('cp1252').hex()}> Tj ET "


def lines(texts, y=100, x=72, size=10):
    return "".join(line(text, y + 1.2 * size * index, x, size) for index, text in enumerate(texts) if text)


def wrapped(paragraphs, width):
    """With an empty line after each paragraph."""
    return [each for text in paragraphs for each in [*textwrap.wrap(text, width, break_on_hyphens=False), ""]]


def pdf(pages, trailer="", page_keys=""):
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<</Type /Catalog /Pages 2 0 R>>",
        f"<</Type /Pages /Count {len(pages)} /Kids [{kids}] /MediaBox [0 0 612 792] "
        "/Resources <</Font <</F 3 0 R>>>>>>",
        "<</Type /Font /Subtype /Type1 /BaseFont /Courier /Encoding /WinAnsiEncoding>>",
    ]
    for drawn in pages:
        objects.append(f"<</Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R {page_keys}>>")
        objects.append(f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    ending = f"trailer\n<</Size {len(objects) + 1} /Root 1 0 R {trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + ending).encode()


def sentences(text):
    return Document.split(text).sentences


def located(text):
    return [(text[start:end], text.location_at(start)) for start, end in Document.split(text).spans]
