"""Reads files, folders, standard input and data sets as a stream of rows."""

import codecs
import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from faithsum_fast.corpus import tables
from faithsum_fast.corpus.checks import Item, check_decoded, json_safe, undecodable
from faithsum_fast.corpus.formats import ENDINGS, STANDARD_INPUT
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import MOST_CHARACTERS, OVER_THE_LIMIT, FileText, Unreadable
from faithsum_fast.results.columns import Columns

LONGEST_LINE = 8 * MOST_CHARACTERS  # JSON may spend six characters on one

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

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise FaithsumError(f"unknown encoding {self.encoding!r}: try cp1252, utf-16 or latin-1") from None
        named = self.paths or [STANDARD_INPUT] * (self.dataset is None)
        self.files = [file for path in named for file in (_files_in(path) if _is_plain_folder(path) else [path])]

    def __iter__(self) -> Iterator[Item]:
        for path in self.files:
            yield from self.rows_of(path)
        if self.dataset is not None:
            yield from self.dataset.rows()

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
        return sum(1 if self.format_of(path) == "text" else sum(1 for _ in self.rows_of(path)) for path in self.files)

    def format_of(self, path: str) -> str:
        if os.path.isdir(path):
            return "saved data set"
        return self.input_format or ENDINGS.get(Path(path).suffix.lower(), self.usual_format)

    def rows_of(self, path: str) -> Iterator[Item]:
        """A text file is one row, with its path as `id`. An error that ends a file becomes its last row."""
        name, kind = "standard input" if path == STANDARD_INPUT else path, self.format_of(path)
        try:
            if kind == "saved data set":
                yield from tables.DataSet(path).rows()
            elif kind == "parquet":
                yield from tables.parquet_rows(path)
            else:
                readers: dict[str, Any] = {"text": _text, "jsonl": _json_lines, "json": _json}
                read = readers.get(kind) or partial(tables.delimited_rows, columns=self.columns)
                with self.opened(path, "" if kind == "text" else None) as file:
                    yield from read(file, name)
        except UnicodeError:
            yield Unreadable({"id": name}, f"{name} is {undecodable(self.encoding)}")
        except (OSError, FaithsumError) as error:
            yield Unreadable({"id": name}, f"cannot read {name}: {getattr(error, 'strerror', None) or error}")

    @contextmanager
    def opened(self, path: str, newline: str | None = None) -> Iterator[TextIO]:
        """A byte that does not decode becomes a lone surrogate, so that it costs only its own row."""
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        if path != STANDARD_INPUT:
            with open(path, encoding=encoding, errors="surrogateescape", newline=newline) as file:
                yield file
            return
        # Python aborts at exit if a thread is still waiting inside standard input's own buffer.
        piped = io.TextIOWrapper(
            getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), encoding, "surrogateescape", newline
        )
        try:
            yield piped
        finally:
            piped.detach()


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not tables.is_saved_data_set(path)


def _files_in(folder: str) -> list[str]:
    """The files of known formats at any depth, sorted by path. Hidden files and folders are skipped."""
    found = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    shown = [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    if others := [path for path in shown if path.suffix.lower() not in ENDINGS]:
        _log.warning("Files of other kinds in %r are left out: %d, such as %r.", folder, len(others), others[0].name)
    return [str(path) for path in shown if path.suffix.lower() in ENDINGS]


def _text(file: TextIO, name: str) -> Iterator[Item]:
    text = file.read(MOST_CHARACTERS + 1)
    check_decoded(text, file.encoding)
    if len(text) > MOST_CHARACTERS:
        raise FaithsumError(f"it {OVER_THE_LIMIT}")
    yield {"id": name, "document": FileText(text.removeprefix("\ufeff"))}


def _json_lines(file: TextIO, name: str) -> Iterator[Item]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), 1):
        if number == 1 and "\0" in line:  # the whole file is in another encoding
            check_decoded(line, file.encoding)
        if number == 1 and line.strip() == "[":
            raise FaithsumError("it is one JSON list, not JSON Lines: add --input-format json")
        try:
            if len(line) == LONGEST_LINE:
                while (rest := file.readline(LONGEST_LINE)) and not rest.endswith("\n"):
                    pass
                line = line[:200]
                raise FaithsumError(f"the row {OVER_THE_LIMIT}")
            check_decoded(line, file.encoding)
            if not (text := line.removeprefix("\ufeff")).strip():  # concatenated files keep their byte order marks
                continue
            row = json.loads(text, parse_constant=lambda _: None)  # NaN would make the output invalid JSON
            if not isinstance(row, dict):
                raise FaithsumError("not a JSON object")
        except (ValueError, RecursionError) as error:
            invalid = isinstance(error, json.JSONDecodeError) and f"not valid JSON ({error.msg}, column {error.colno})"
            yield Unreadable({"line": line.rstrip("\n")}, f"{name}, line {number}: {invalid or error}")
        else:
            yield row


def _json(file: TextIO, name: str) -> Iterator[Item]:
    """A list of rows, or rows one after another."""
    import ijson

    def read(size: int) -> bytes:
        check_decoded(text := file.read(size), file.encoding)
        return text.encode()

    events = ijson.parse(SimpleNamespace(read=read), multiple_values=True)
    try:
        for number, row in enumerate(ijson.items(_without_outer_lists(events), ""), 1):
            if isinstance(row, dict | str):
                yield json_safe(row) if isinstance(row, dict) else {"document": row}
            else:
                yield Unreadable({"value": json_safe(row)}, f"{name}, item {number}: not a JSON object")
    except ijson.JSONError as error:
        problem = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise FaithsumError(f"not valid JSON ({' '.join(problem.split())[:160]})") from error


def _without_outer_lists(events: Iterable[tuple[str, str, Any]]) -> Iterator[tuple[str, str, Any]]:
    inside = False
    for prefix, event, value in events:
        if not prefix and event in ("start_array", "end_array"):
            inside = event == "start_array"
        else:
            yield prefix.partition(".")[2] if inside else prefix, event, value
