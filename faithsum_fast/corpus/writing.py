"""Writes rows as JSON Lines."""

import fcntl
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from faithsum_fast.corpus.checks import json_safe
from faithsum_fast.corpus.formats import STANDARD_INPUT
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.endings import format_by_ending


def check_output(
    path: Path, inputs: Sequence[str], overwrite: bool, folders: Sequence[str] = (), flags: str = "--overwrite"
) -> None:
    """Refuses an output path that would destroy a file or be read back as input. It changes nothing."""
    if path.is_file() and any(_is_same(path, name) for name in inputs):
        raise FaithsumError(f"{path} is also an input: name another output file")
    if format_by_ending(path) and any(Path(name).resolve() in path.resolve().parents for name in folders):
        raise FaithsumError(f"{path} is in an input folder, so the next run would read it: name a file elsewhere")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise FaithsumError(f"{path} exists: name another output file, or add {flags}")
    if not path.parent.is_dir():
        raise FaithsumError(f"cannot write {path}: the folder {path.parent} does not exist")


def _is_same(path: Path, name: str) -> bool:
    with suppress(OSError):  # there is no such file, or standard input is none
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()) if name == STANDARD_INPUT else os.stat(name))
    return False


@contextmanager
def claimed(path: Path, may_exist: bool) -> Iterator[io.FileIO]:
    """The file, opened to append and locked against other runs. It changes nothing that the file holds.

    A model loads between `check_output` and this, and in that time another run may have written the file.
    """
    with path.open("ab", buffering=0) as file:
        if path.is_file():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FaithsumError(f"another run is writing {path}: wait for it to end") from None
            if not may_exist and os.fstat(file.fileno()).st_size:
                raise FaithsumError(f"{path} was written after this run began: name another output file")
        yield file


@contextmanager
def open_output(path: Path, overwrite: bool) -> Iterator[TextIO]:
    # A lone surrogate in an input row goes back out as the JSON escape that it came in as.
    with claimed(path, overwrite), path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        yield file


def as_line(row: dict[str, Any]) -> str:
    try:
        line = json.dumps(row, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity
        line = json.dumps(json_safe(row), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers would end the line at these
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line + "\n"


def write_row(file: TextIO, row: dict[str, Any]) -> None:
    file.write(as_line(row))
    file.flush()
