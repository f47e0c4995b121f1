"""Writes rows as JSON Lines."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from faithsum_fast.corpus.formats import ENDINGS
from faithsum_fast.errors import FaithsumError


def check_output(
    path: Path, inputs: Sequence[str], overwrite: bool, folders: Sequence[str] = (), flags: str = "--overwrite"
) -> None:
    """Refuses an output path that would destroy a file or be read back as input. It changes nothing."""
    if path.is_file() and any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise FaithsumError(f"{path} is also an input: name another output file")
    if path.suffix.lower() in ENDINGS and any(Path(name).resolve() in path.resolve().parents for name in folders):
        raise FaithsumError(f"{path} is in an input folder, so the next run would read it: name a file elsewhere")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise FaithsumError(f"{path} exists: name another output file, or add {flags}")
    if not path.parent.is_dir():
        raise FaithsumError(f"cannot write {path}: the folder {path.parent} does not exist")


def open_output(path: Path) -> TextIO:
    # A lone surrogate in an input row goes back out as the JSON escape that it came in as.
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")


def as_line(row: dict[str, Any]) -> str:
    line = json.dumps(row, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers would end the line at these
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line + "\n"


def write_row(file: TextIO, row: dict[str, Any]) -> None:
    file.write(as_line(row))
    file.flush()
