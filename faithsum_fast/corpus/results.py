"""The file of results, which holds whole rows in input order whenever a run stops, and can be resumed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from faithsum_fast.corpus.checks import json_safe
from faithsum_fast.corpus.resuming import Change, changes, completed, conflicts, reads_plain_files
from faithsum_fast.corpus.writing import as_line, claimed
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import input_of
from faithsum_fast.results.summary import FORMAT, Summary

_OPENING = b'{"format": '
_ELSEWHERE = "name another output file, or use --overwrite in place of --resume"


def settings_to_resume(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the file's first result, if it has one. Refuses flags that contradict them, before a model is loaded."""
    stored: dict[str, Any] = {}
    if path.is_file():
        with path.open("rb") as lines, suppress(FaithsumError):  # `ResultFile.earlier` reports a bad line
            first = _parsed(path, lines.readline(), 1).settings
            stored = completed(first) | ({"plain_files": True} if reads_plain_files(first) else {})
    _refuse(path, conflicts(stored, given))
    return stored


class ResultFile:
    """Owns the output file, and the lock that keeps other runs out of it."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file

    @classmethod
    @contextmanager
    def opened(cls, path: Path, resume: bool, overwrite: bool) -> Iterator["ResultFile"]:
        with claimed(path, resume or overwrite) as file:
            if overwrite and path.is_file():
                file.truncate(0)
            yield cls(path, file)

    def earlier(self, rows: Iterator[Any], settings: Mapping[str, Any]) -> Iterator[Summary]:
        """Yields the stored results, each checked against the next of `rows`. Then drops an unfinished last line."""
        whole = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                # After a power cut the end may be zeros.
                if not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                    break
                result = _parsed(self._path, line, number)
                _refuse(self._path, changes(result.settings, settings))
                row = next(rows, None)
                if row is None or json_safe(input_of(row)) != json_safe(result.input):
                    problem = "has no row" if row is None else "differs at row"
                    raise FaithsumError(
                        f"{self._path} was made from other input, which {problem} {number}: {_ELSEWHERE}"
                    )
                whole += len(line)
                yield result
        self._file.truncate(whole)

    def stored(self) -> Iterator[Summary]:
        with self._path.open("rb") as lines:
            yield from (_parsed(self._path, line, number) for number, line in enumerate(lines, 1))

    def add(self, result: Summary) -> None:
        # A lone surrogate in an input row goes back out as the JSON escape that it came in as.
        left = memoryview(as_line(result.to_dict()).encode(errors="backslashreplace"))
        while left:
            left = left[self._file.write(left) :]


def _parsed(path: Path, line: bytes, number: int) -> Summary:
    problem = "is not a result"
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        row = json.loads(line)
        if (version := row.pop("format")) != FORMAT or not line.endswith(b"\n"):
            problem = f"has format {version!r}, and this version reads {FORMAT}"
        elif isinstance(row["settings"].get("columns", {}), dict):
            return Summary(**row)
    raise FaithsumError(f"{path}, line {number} {problem}: {_ELSEWHERE}")


def _refuse(path: Path, found: Sequence[Change]) -> None:
    if found:
        name, was, now = found[0]
        raise FaithsumError(
            f"{path} was made with other settings ({name} was {was!r} and is now {now!r}): {_ELSEWHERE}"
        )
