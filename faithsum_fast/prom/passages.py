"""Streams the passages that `faithsum prom prepare` reads."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from faithsum_fast.corpus.reading import is_json_lines, read_rows
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import document_of
from faithsum_fast.text.sentences import Document


def read_passages(paths: Sequence[str]) -> Iterator[list[str] | FaithsumError]:
    """Each passage's sentences, or why it could not be read. In a text file, blank lines part the passages."""
    for path in paths:
        if is_json_lines(path):
            for number, row in enumerate(read_rows([path])):
                try:
                    yield document_of(row).sentences
                except FaithsumError as error:
                    yield error if path in str(error) else FaithsumError(f"{path}, row {number}: {error}")
            continue
        with open(path, encoding="utf-8-sig") as lines:
            try:
                for blank, passage in groupby(lines, str.isspace):
                    if not blank:
                        yield Document.split("".join(passage)).sentences
            except UnicodeDecodeError:
                yield FaithsumError(f"{path} is not UTF-8 text: save it as UTF-8")
