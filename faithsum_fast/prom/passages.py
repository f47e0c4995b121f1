"""Streams the passages that `faithsum prom prepare` reads."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from faithsum_fast.corpus.checks import Item
from faithsum_fast.corpus.reading import Input
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.decoding import check_decoded, undecodable
from faithsum_fast.methods.rows import document_of
from faithsum_fast.results.columns import Columns
from faithsum_fast.text.sentences import PUNKT, Document

MOST_CHARACTERS = 200_000  # of a passage, since selection takes time in the square of its length
_TOO_LONG = f"the passage has over {MOST_CHARACTERS:,} characters"

Passage = list[str] | FaithsumError  # its sentences, or why it could not be read


def read_passages(source: Input, by_line: bool) -> Iterator[Passage]:
    """In a text file, blank lines part the passages, or with `by_line` each line is one."""
    for path in source.files:
        is_text = source.is_text(path)
        yield from _paragraphs(source, path, by_line) if is_text else _rows(source.rows_of(path), path, source.columns)
    if source.dataset is not None:
        yield from _rows(source.dataset.rows(), source.dataset.name, source.columns)


def _rows(rows: Iterable[Item], name: str, columns: Columns) -> Iterator[Passage]:
    for number, row in enumerate(rows):
        try:
            document = document_of(row, columns, splitter=PUNKT)
            if len(document.text) > MOST_CHARACTERS:
                raise FaithsumError(_TOO_LONG)
            yield [" ".join(sentence.splitlines()) for sentence in document.sentences]
        except FaithsumError as error:
            yield error if name in str(error) else FaithsumError(f"{name}, row {number}: {error}")


def _paragraphs(source: Input, path: str, by_line: bool) -> Iterator[Passage]:
    with source.opened(path) as file:
        try:
            groups = groupby(enumerate(file, 1), lambda pair: 0 if pair[1].isspace() else pair[0] if by_line else -1)
            yield from (_unwrapped(path, lines, source.encoding) for filled, lines in groups if filled)
        except UnicodeError:
            yield FaithsumError(f"{path} is {undecodable(source.encoding)}")


def _unwrapped(path: str, lines: Iterable[tuple[int, str]], encoding: str) -> Passage:
    parts, size = [], 0
    for number, line in lines:
        try:
            check_decoded(line, encoding)
        except FaithsumError as error:
            return FaithsumError(f"{path}, line {number}: {error}")
        parts.append(line.strip())
        if (size := size + len(line)) > MOST_CHARACTERS:
            return FaithsumError(f"{path}, line {number}: {_TOO_LONG}; part it with blank lines, or add --by-line")
    return Document.split(" ".join(parts), splitter=PUNKT).sentences
