"""How large an input may be. docs/formats.md states each of these."""

MOST_CHARACTERS = 10_000_000  # of a document; War and Peace has about 3.2 million
MOST_PAGES = 2_000
MOST_FILE_BYTES = 256_000_000  # of a PDF or Word file with its pictures
MOST_MARKUP_BYTES = 32_000_000  # of a web page or of subtitles
MOST_WORD_BYTES = 16_000_000  # of the XML in a Word file, unpacked
# A compressed table may have any length, but text does not pack this well: past the first bytes, it is refused.
FREE_BYTES, MOST_PACKING = 100_000_000, 100

OVER_THE_LIMIT = f"has over {MOST_CHARACTERS:,} characters, which is the limit: split it"


def over_bytes(limit: int) -> str:
    return f"has over {limit // 10**6} MB, which is the limit: split it"
