"""Reads files, folders, standard input and data sets as a stream of rows."""

import codecs
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, TextIO

from faithsum_fast.corpus import tables
from faithsum_fast.corpus.checks import Item
from faithsum_fast.corpus.delimited import begins_like_a_table, delimited_rows
from faithsum_fast.corpus.formats import STANDARD_INPUT
from faithsum_fast.corpus.json_rows import json_items, json_lines
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.decoding import decoded, encoding_of
from faithsum_fast.formats.documents import cannot_read, read_document
from faithsum_fast.formats.endings import format_by_ending, is_document
from faithsum_fast.formats.recognising import recognise
from faithsum_fast.formats.streams import Stream, unpacked
from faithsum_fast.methods.rows import Unreadable
from faithsum_fast.results.columns import Columns
from faithsum_fast.results.page import is_page
from faithsum_fast.results.terminal import printable

MOST_WARNINGS = 20
_OPENINGS = {"jsonl": r'\{ *"', "json": r'(\[\s*\{|\{)\s*"'}  # no prose begins like these

_log = logging.getLogger("faithsum_fast")


@dataclass
class Input:
    """The files or data set of one command, as an iterable of rows. A file is open only while it is read."""

    paths: Sequence[str]
    input_format: str | None = None  # else each file's ending decides
    encoding: str = "utf-8"
    columns: Columns = field(default_factory=dict)
    dataset: tables.DataSet | None = None
    usual_format: str = "text"  # for standard input and unknown endings
    plain_files: bool = False  # know only text, JSON, CSV and Parquet, and those only by their endings

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise FaithsumError(f"unknown encoding {self.encoding!r}: try cp1252, utf-16 or latin-1") from None
        named = self.paths or [STANDARD_INPUT] * (self.dataset is None)
        listed = (_files_in(path, self.plain_files) if _is_plain_folder(path) else [path] for path in named)
        self.files = [file for files in listed for file in files]
        self._found: dict[str, str | None] = {}  # the format that a file's opening shows
        self._pipes: dict[str, Any] = {}  # those whose opening has been looked at
        self._warned, self._warning = set[str](), Lock()

    def __iter__(self) -> Iterator[Item]:
        return (row for _, row in self.with_files())

    def with_files(self) -> Iterator[tuple[str, Item]]:
        """Each row, after the name of its file or data set."""
        for path in self.files:
            yield from ((path, row) for row in self.rows_of(path))
        if self.dataset is not None:
            yield from ((self.dataset.name, row) for row in self.dataset.rows())

    @property
    def all_files(self) -> list[str]:
        """Those that no output may replace: `files`, and the files of a data set on disk."""
        folders = [*filter(os.path.isdir, self.files), *([self.dataset.name] if self.dataset else [])]
        return [*self.files, *(str(path) for folder in folders for path in Path(folder).rglob("*"))]

    @property
    def piped(self) -> bool:
        """Whether some of it comes from a pipe or a device, which can be read only once and may keep us waiting."""
        return not all(os.path.isfile(path) or os.path.isdir(path) for path in self.files)

    def count(self) -> int | None:
        """The number of rows, by a separate pass. None for input that can be read only once, such as a pipe."""
        if self.dataset is not None:
            return None if self.files else self.dataset.count()
        if self.piped:
            return None
        return sum(
            1 if is_document(self.format_of(each)) else sum(1 for _ in self.rows_of(each)) for each in self.files
        )

    def format_of(self, path: str) -> str:
        if os.path.isdir(path):
            return "saved data set"
        named = self.input_format or format_by_ending(path, self.plain_files)
        return named or (None if self.plain_files else self._format_by_opening(path)) or self.usual_format

    def is_text(self, path: str) -> bool:
        """Whether it is plain text by its content too. If it is refused, `rows_of` says why."""
        if self.format_of(path) == "text":
            with suppress(OSError, FaithsumError, UnicodeError), self._binary(path, keep=True) as stream:
                return self._recognised(stream, "text") == "text"
        return False

    def rows_of(self, path: str) -> Iterator[Item]:
        """A document is one row, with its path as `id`. An error that ends a file becomes its last row."""
        name, kind = "standard input" if path == STANDARD_INPUT else path, self.format_of(path)
        try:
            if kind == "saved data set":
                yield from tables.DataSet(path).rows()
                return
            with self._binary(path) as stream:
                kind = self._recognised(stream, kind)
                if is_document(kind):
                    yield self._document_row(stream, kind, name)
                else:
                    yield from self._table_rows(stream, kind, name)
        except (OSError, FaithsumError, UnicodeError) as error:
            yield Unreadable({"id": name}, cannot_read(name, error, self.encoding))

    @contextmanager
    def opened(self, path: str) -> Iterator[TextIO]:
        with self._binary(path) as stream, self._decoded(stream) as file:
            yield file

    def _recognised(self, stream: Stream, expected: str) -> str:
        return recognise(stream, expected, self.encoding, chosen=self.input_format is not None or self.plain_files)

    def _document_row(self, stream: Stream, kind: str, name: str) -> Item:
        text = read_document(stream, kind, self.encoding)
        if kind == "text" and self.input_format is None and begins_like_a_table(text, self.columns):
            self._warn(
                f"{name} begins like a table, and is read as one document: for its rows, add --input-format csv."
            )
        return {"id": name, "document": text}

    def _table_rows(self, stream: Stream, kind: str, name: str) -> Iterator[Item]:
        """The stream need not be a file, or able to seek."""
        if kind == "parquet":
            yield from tables.parquet_rows(stream)
        elif kind == "excel":
            from faithsum_fast.corpus.excel import excel_rows

            yield from excel_rows(stream, name, self.columns, self._warn)
        else:
            with self._decoded(stream) as file:
                if kind in ("csv", "tsv"):
                    yield from delimited_rows(file, name, self.columns, self._warn)
                else:
                    yield from (json_lines if kind == "jsonl" else json_items)(file, name)

    def _warn(self, message: str) -> None:
        """Once, though `count` reads the same files in another thread."""
        with self._warning:
            if message not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(message)
                last = " Further warnings about the input are not shown." * (len(self._warned) == MOST_WARNINGS)
                _log.warning("%s", printable(message + last))

    def _format_by_opening(self, path: str) -> str | None:
        """Finds JSON in a pipe, or in a file whose ending says nothing."""
        if path not in self._found:
            opening = ""
            with suppress(OSError, ValueError), self._binary(path, keep=True) as stream:  # reading reports these
                opening = stream.peek().decode(encoding_of(stream, self.encoding), "replace").lstrip("\ufeff \t\r\n")
            self._found[path] = next((kind for kind, begins in _OPENINGS.items() if re.match(begins, opening)), None)
        return self._found[path]

    @contextmanager
    def _binary(self, path: str, keep: bool = False) -> Iterator[Any]:
        """With `keep` a pipe stays open for the next call, since it cannot be opened at its start again."""
        if (stream := self._pipes.pop(path, None)) is None and path == STANDARD_INPUT:
            # Python aborts at exit if a thread is still waiting inside standard input's own buffer.
            given: Any = sys.stdin.buffer
            stream = unpacked(_Borrowed(getattr(given, "raw", given)))
        stream = stream or unpacked(open(path, "rb"))  # noqa: SIM115
        if keep and (path == STANDARD_INPUT or not os.path.isfile(path)):
            self._pipes[path] = stream
            yield stream
        else:
            with stream:
                yield stream

    def _decoded(self, stream: Stream) -> TextIO:
        return decoded(stream, encoding_of(stream, self.encoding))


class _Borrowed(io.BufferedReader):
    def close(self) -> None:
        """Leaves the stream open for its owner."""


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not tables.is_saved_data_set(path)


def _files_in(folder: str, plain: bool) -> list[str]:
    """The files of known formats at any depth, sorted by path. Hidden files and Office's locks are skipped."""
    found = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    shown = [path for path in found if not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)]
    shown = [path for path in shown if not (format_by_ending(path) == "html" and is_page(path))]  # our own output
    if others := [path for path in shown if not format_by_ending(path, plain)]:
        _log.warning("Files of other kinds in %r are left out: %d, such as %r.", folder, len(others), others[0].name)
    return [str(path) for path in shown if format_by_ending(path, plain)]
