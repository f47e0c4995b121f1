"""Reads text files, JSON Lines and standard input as a stream of rows."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from faithsum_fast.methods.rows import FileText, Unreadable

STANDARD_INPUT = "-"


def is_json_lines(path: str) -> bool:
    return Path(path).suffix.lower() in (".jsonl", ".ndjson")


def read_rows(paths: Sequence[str], input_format: str | None = None) -> Iterator[dict[str, Any] | Unreadable]:
    """A text file is one row, with its path as `id`. With no `input_format`, the file's ending decides."""
    for path in paths:
        name = "standard input" if path == STANDARD_INPUT else path
        by_ending = "jsonl" if is_json_lines(path) else "text"
        read = _json_lines if (input_format or by_ending) == "jsonl" else _text
        try:
            with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb") as file:
                yield from read(file, name)
        except OSError as error:
            yield Unreadable({"id": name}, f"cannot read {name}: {error.strerror}")


def _text(file: BinaryIO, name: str) -> Iterator[dict[str, Any] | Unreadable]:
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        yield Unreadable({"id": name}, f"{name} is not UTF-8 text (byte {error.start}): save it as UTF-8")
    else:
        yield {"id": name, "document": FileText(text)}


def _json_lines(file: BinaryIO, name: str) -> Iterator[dict[str, Any] | Unreadable]:
    for number, line in enumerate(file, 1):
        try:
            if not (text := line.decode("utf-8-sig")).strip():
                continue
            row = json.loads(text, parse_constant=_no_number)
            if not isinstance(row, dict):
                raise ValueError("not a JSON object")
        except (ValueError, RecursionError) as error:
            raw = {"line": line.decode("utf-8", "backslashreplace").rstrip("\r\n")}
            yield Unreadable(raw, f"{name}, line {number}: {_problem(error)}")
        else:
            yield row


def _no_number(_: str) -> None:
    """NaN, which some tools write for a missing value, reads as null: the output must stay valid JSON."""


def _problem(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text: save the file as UTF-8"
    return (
        f"not valid JSON ({error.msg}, column {error.colno})" if isinstance(error, json.JSONDecodeError) else str(error)
    )
