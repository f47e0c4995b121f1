"""Streams the passages that `faithsum prom prepare` reads."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from faithsum_fast.corpus.reading import is_json_lines, read_rows
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import document_of
from faithsum_fast.text.sentences import Document

MOST_CHARACTERS = 200_000  # of a passage, since selection takes time in the square of its length
_TOO_LONG = f"the passage has over {MOST_CHARACTERS:,} characters"

Passage = list[str] | FaithsumError  # its sentences, or why it could not be read


def read_passages(paths: Sequence[str], by_line: bool) -> Iterator[Passage]:
    """In a text file, blank lines part the passages, or with `by_line` each line is one."""
    for path in paths:
        yield from _rows(path) if is_json_lines(path) else _paragraphs(path, by_line)


def _rows(path: str) -> Iterator[Passage]:
    for number, row in enumerate(read_rows([path])):
        try:
            document = document_of(row)
            if len(document.text) > MOST_CHARACTERS:
                raise FaithsumError(_TOO_LONG)
            yield document.sentences
        except FaithsumError as error:
            yield error if path in str(error) else FaithsumError(f"{path}, row {number}: {error}")


def _paragraphs(path: str, by_line: bool) -> Iterator[Passage]:
    with open(path, encoding="utf-8-sig") as file:
        try:
            groups = groupby(enumerate(file, 1), lambda pair: 0 if pair[1].isspace() else pair[0] if by_line else -1)
            yield from (_unwrapped(path, lines) for filled, lines in groups if filled)
        except UnicodeDecodeError:
            yield FaithsumError(f"{path} is not UTF-8 text: save it as UTF-8")


def _unwrapped(path: str, lines: Iterable[tuple[int, str]]) -> Passage:
    parts, size = [], 0
    for number, line in lines:
        parts.append(line.strip())
        if (size := size + len(line)) > MOST_CHARACTERS:
            return FaithsumError(f"{path}, line {number}: {_TOO_LONG}; part it with blank lines, or add --by-line")
    return Document.split(" ".join(parts)).sentences
