"""The output folder, which holds each piece of work as soon as it is done. docs/compare.md lists its files."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from faithsum_fast.corpus.writing import write_row
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.comparison.variants import LEAD, Variant
from faithsum_fast.results.summary import Summary

FORMAT = 1  # of every file in the folder but the result rows, which have their own
MARK, LOCK, UNFINISHED = "comparison.json", ".comparison.lock", ".comparison.partial"
COMMAND = "faithsum compare"
ELSEWHERE = "name another folder"


class Stored(NamedTuple):
    """What a comparison needs of a result row."""

    id: Any
    input_digest: str
    summary: str
    warnings: list[str]
    error: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Stored":
        return cls(row["id"], digest(row["input"]), row.get("summary", ""), row["warnings"], row["error"])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Log:
    """Rows that are only ever added, each under the digest of all that decides it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = dict(_read(path, lambda row: (row["key"], row)))

    def __contains__(self, key: Any) -> bool:
        return digest(key) in self._rows

    def __getitem__(self, key: Any) -> dict[str, Any]:
        return self._rows[digest(key)]

    def add(self, key: Any, **fields: Any) -> None:
        row = self._rows[digest(key)] = {"format": FORMAT, "key": digest(key), **fields}
        _append(self._path, row)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Line n of a variant's file is its result for row n of the data.
        self._results = {file.stem: list(_read(file, Stored.of)) for file in path.glob("summaries/*.jsonl")}
        self.scores, self.times = Log(path / "scores.jsonl"), Log(path / "times.jsonl")

    @classmethod
    @contextmanager
    def claimed(cls, path: Path, settings: dict[str, Any], inputs: Sequence[Mapping[str, Any]]) -> Iterator["Folder"]:
        """Refuses a folder that is somebody else's, in use, or holds summaries of other settings or data."""
        _settings_in(path)  # before the lock, which is a file
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path / LOCK).acquire(blocking=False)
        except Timeout:
            raise FaithsumError(f"another comparison is running in {path}: wait for it, or {ELSEWHERE}") from None
        with lock:
            folder, earlier = cls(path), _settings_in(path)
            folder._check_data(inputs)
            folder._check_settings(earlier, settings)
            folder.write(MARK, json.dumps({"format": FORMAT, "command": COMMAND, "settings": settings}, indent=1))
            (path / "summaries").mkdir(exist_ok=True)
            yield folder

    def result(self, variant: Variant, index: int) -> Stored:
        return self._results[variant.name][index]

    def lacks(self, variant: Variant, index: int) -> bool:
        """A failed summary is tried again, since more memory or a repaired row may help."""
        return index >= len(self._results.get(variant.name, ())) or self.result(variant, index).error is not None

    def put(self, variant: Variant, index: int, result: Summary) -> None:
        results, row = self._results.setdefault(variant.name, []), result.to_dict()
        name = f"summaries/{variant.name}.jsonl"
        if index == len(results):
            _append(self.path / name, row)
            results.append(Stored.of(row))
        elif results[index] != Stored.of(row):
            lines = (self.path / name).read_text("utf-8").split("\n")
            lines[index] = json.dumps(row)
            self.write(name, "\n".join(lines[:-1]))
            results[index] = Stored.of(row)

    def write(self, name: str, text: str) -> None:
        """A kill leaves the old file or the new one."""
        (self.path / UNFINISHED).write_text(text + "\n", "utf-8", "backslashreplace")
        (self.path / UNFINISHED).replace(self.path / name)

    def _check_data(self, inputs: Sequence[Mapping[str, Any]]) -> None:
        for index, now in enumerate(map(digest, inputs)):
            for results in self._results.values():
                if index < len(results) and results[index].error is None and results[index].input_digest != now:
                    raise FaithsumError(f"{self.path} holds summaries of other data (row {index} differs): {ELSEWHERE}")

    def _check_settings(self, earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        written = (each for name, results in self._results.items() if name != LEAD.name for each in results)
        if all(each.error is not None for each in written):
            return  # a mistyped model, say, does not use up the folder
        earlier, settings = ({"revision": None, **each} for each in (earlier, settings))  # stored only when given
        changes = [
            f"{name} was {_shown(earlier[name])} and is now {_shown(value)}"
            for name, value in settings.items()
            if earlier.get(name, value) != value
        ]
        if changes:
            raise FaithsumError(f"{self.path} holds summaries with other settings ({'; '.join(changes)}): {ELSEWHERE}")


def _shown(value: Any) -> str:
    return "not given" if value is None else repr(value)


def _settings_in(path: Path) -> dict[str, Any]:
    """Those of the comparison in the folder. An empty or missing folder has none."""
    others = sorted(file.name for file in path.glob("*") if file.name not in (LOCK, UNFINISHED))
    if not others:
        return {}
    try:
        mark = json.loads((path / MARK).read_bytes())
    except (FileNotFoundError, ValueError):
        mark = None
    if not isinstance(mark, dict) or mark.get("command") != COMMAND:
        raise FaithsumError(f"{path} holds files that are not a comparison's, such as {others[0]}: {ELSEWHERE}")
    if mark.get("format") != FORMAT:
        raise FaithsumError(f"{path} has format {mark.get('format')!r}, and this version reads format {FORMAT}")
    return mark["settings"]


def _read(path: Path, convert: Callable[[Any], Any]) -> Iterator[Any]:
    """Drops a last line that a kill left unfinished."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
                return
            try:
                yield convert(json.loads(line))
            except (ValueError, KeyError, TypeError):
                raise FaithsumError(f"{path}, line {number} is damaged: delete it and the lines after it") from None


def _append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        write_row(file, row)
