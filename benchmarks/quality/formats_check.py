"""Whether a report gives the same sentences in each format: python -m benchmarks.quality.formats_check --help

LibreOffice Writer saves the text as Word, HTML and PDF, with a running header and page numbers.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import unicodedata
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from pathlib import Path
from xml.sax.saxutils import escape

import pypdfium2

from faithsum_fast.formats.content import FileText
from faithsum_fast.formats.documents import read_path
from faithsum_fast.text.sentences import Document

LEAST_SHARE = 0.97  # two columns are only reported: a hyphen added to a web address looks like its own
HEADER = "Prepared for Members and Committees"
# Each layout's paragraph properties and page properties, and the formats that it is saved in.
LAYOUTS = {
    "spaced": ('fo:margin-bottom="8pt"', "", ("docx", "html", "pdf")),
    "tight": ("", "", ("pdf",)),
    "two-columns": (
        'fo:text-indent="14pt" fo:text-align="justify"',
        '<style:columns fo:column-count="2" fo:column-gap="18pt"/>',
        ("pdf",),
    ),
}
_NAMESPACES = {"office": "office", "style": "style", "text": "text", "fo": "xsl-fo-compatible"}
_FLAT_ODT = """<?xml version="1.0" encoding="UTF-8"?>
<office:document {namespaces} office:version="1.2" office:mimetype="application/vnd.oasis.opendocument.text">
<office:styles><style:style style:name="Body" style:family="paragraph"><style:paragraph-properties {paragraph}/>
<style:text-properties fo:font-size="12pt" fo:language="en" fo:country="US" fo:hyphenate="{hyphenate}"/>
</style:style></office:styles>
<office:automatic-styles><style:page-layout style:name="Page">
<style:page-layout-properties fo:page-width="8.5in" fo:page-height="11in" fo:margin="1in">{page}
</style:page-layout-properties>
<style:header-style><style:header-footer-properties fo:margin-bottom="14pt"/></style:header-style>
<style:footer-style><style:header-footer-properties fo:margin-top="14pt"/></style:footer-style>
</style:page-layout></office:automatic-styles>
<office:master-styles><style:master-page style:name="Standard" style:page-layout-name="Page">
<style:header><text:p>{header}</text:p></style:header>
<style:footer><text:p>Page <text:page-number text:select-page="current"/></text:p></style:footer>
</style:master-page></office:master-styles>
<office:body><office:text>{body}</office:text></office:body></office:document>
"""


def saved(text: str, layout: str, folder: Path) -> list[Path]:
    """Files that are in the folder already are kept, so LibreOffice is needed only once."""
    paragraph, page, endings = LAYOUTS[layout]
    lines = (line for line in text.splitlines() if line.strip())
    source = _FLAT_ODT.format(
        namespaces=" ".join(
            f'xmlns:{a}="urn:oasis:names:tc:opendocument:xmlns:{b}:1.0"' for a, b in _NAMESPACES.items()
        ),
        paragraph=paragraph,
        hyphenate="true" if page else "false",
        page=page,
        header=HEADER,
        body="".join(f'<text:p text:style-name="Body">{escape(line)}</text:p>' for line in lines),
    )
    paths = [folder / f"{layout}.{ending}" for ending in endings]
    with tempfile.TemporaryDirectory() as scratch:
        (flat := Path(scratch, f"{layout}.fodt")).write_text(source, "utf-8")
        for path in (path for path in paths if not path.exists()):
            profile = f"-env:UserInstallation={Path(scratch).as_uri()}/profile"
            command = ["soffice", profile, "--headless", "--convert-to", path.suffix[1:], "--outdir", folder, flat]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return paths


def sentences_of(text: str) -> list[str]:
    return [" ".join(sentence.split()) for sentence in Document.split(text).sentences]


def letters(text: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", text))


def right_pages(path: Path, text: FileText) -> str:
    """How many sentences begin on the page that they name, by counting letters in each page's raw text."""
    raw = [letters(page.get_textpage().get_text_range()) for page in pypdfium2.PdfDocument(path)]
    pages = [own.replace(letters(HEADER), "", 1).replace(f"Page{n}", "", 1) for n, own in enumerate(raw, 1)]
    if "".join(pages) != letters(text):
        sys.exit(f"{path}: the text that was read is not that of the pages less their headers and numbers")
    ends, document = list(accumulate(map(len, pages))), Document.split(text)
    offsets = accumulate((len(letters(sentence)) for sentence in document.sentences), initial=0)
    right = [
        text.location_at(start)["page"] == 1 + bisect_right(ends, offset)
        for (start, end), offset in zip(document.spans, offsets, strict=False)
        if letters(text[start:end])
    ]
    if not all(right):
        sys.exit(f"{path}: {right.count(False)} sentences name a wrong page")
    return f"{sum(right)} of {len(right)}, on {len(pages)} pages"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a report as UTF-8 text, with each paragraph on a line")
    parser.add_argument("folder", type=Path, help="where its other formats are saved, or were")
    parser.add_argument("--show", action="store_true", help="list the sentences that a format lacks")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    expected, shares = Counter(sentences_of(text := read_path(args.text))), {}
    print(f"{expected.total()} sentences\n| File | The same sentences, % | Other sentences | Right pages |")
    for path in (path for layout in LAYOUTS for path in saved(text, layout, args.folder)):
        found = Counter(sentences_of(read := read_path(path)))
        shares[path.name] = (expected & found).total() / expected.total()
        pages = right_pages(path, read) if path.suffix == ".pdf" else ""
        print(f"| {path.name} | {100 * shares[path.name]:.1f} | {(found - expected).total()} | {pages} |")
        for sign, sentences in (("-", expected - found), ("+", found - expected)) if args.show else ():
            print("".join(f"  {sign} {sentence}\n" for sentence in sentences), end="")
    if low := [name for name, share in shares.items() if share < LEAST_SHARE and not name.startswith("two-columns")]:
        sys.exit(f"under {LEAST_SHARE:.0%} of the sentences: {', '.join(low)}")


if __name__ == "__main__":
    main()
