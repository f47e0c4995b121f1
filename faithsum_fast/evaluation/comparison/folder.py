"""The output folder, which holds each piece of work as soon as it is done. docs/compare.md lists its files."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from faithsum_fast.corpus.resuming import Change, changes, completed, conflicts, reads_plain_files
from faithsum_fast.corpus.writing import as_line, write_row
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.comparison.names import Names
from faithsum_fast.evaluation.comparison.variants import (
    DECODING,
    LEAD,
    RECORDED_AS_GIVEN,
    WORDING,
    Entry,
    Variant,
    located,
)
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.options import Options
from faithsum_fast.results.columns import USUAL_NAMES, Columns, could_be
from faithsum_fast.results.summary import Summary

FORMAT = 1  # of every file in the folder but the result rows, which have their own
MARK, LOCK, UNFINISHED = "comparison.json", ".comparison.lock", ".comparison.partial"
COMMAND = "faithsum compare"
ELSEWHERE = "name another folder"
LISTS = {  # the flags that add another value of a setting to a folder
    "style": "--styles",
    "prompt": "--prompts",
    "negative_prompt": "--negative-prompts",
    "system": "--systems",
    "model": "--models",
    "quantize": "--quantizations",
}


class Stored(NamedTuple):
    """What a comparison needs of a result row."""

    id: Any
    input_digest: str
    summary: str
    warnings: list[str]
    error: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Stored":
        read = _input_digest(row["input"], row["settings"].get("columns"))
        return cls(row["id"], read, row.get("summary", ""), row["warnings"], row["error"])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _input_digest(row: Mapping[str, Any], columns: Columns | None) -> str:
    """Of the columns that say which article it is. Others, such as summaries made elsewhere, may come and change."""
    roles = USUAL_NAMES.keys() - {"summary"}
    return digest({name: row[name] for name in row if any(could_be(role, name, columns or {}) for role in roles)})


class Log:
    """An append-only JSON Lines file. Each row is found by a digest of the inputs that it was computed from."""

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
    """Owns a comparison's files, and an index in memory of the summaries, scores and times that they hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Line n of a variant's file is its result for row n of the data.
        self._results = {file.stem: list(_read(file, Stored.of)) for file in path.glob("summaries/*.jsonl")}
        self.names: dict[Variant, str] = {}  # of this run's variants' files
        self.scores, self.times = Log(path / "scores.jsonl"), Log(path / "times.jsonl")

    @classmethod
    @contextmanager
    def claimed(
        cls, path: Path, settings: dict[str, Any], entries: Sequence[Entry], inputs: Sequence[Mapping[str, Any]]
    ) -> Iterator["Folder"]:
        """Refuses a folder that is somebody else's, in use, or holds summaries of other settings or data."""
        _mark_in(path)  # refuses somebody else's folder before a lock file is put in it
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path / LOCK).acquire(blocking=False)
        except Timeout:
            raise FaithsumError(f"another comparison is running in {path}: wait for it, or {ELSEWHERE}") from None
        with lock:
            folder, (earlier, listed) = cls(path), _mark_in(path)
            folder._check_settings(earlier, settings)
            folder._check_data([_input_digest(row, settings["columns"]) for row in inputs])
            names = Names(settings, listed)
            folder.names = {entry.variant: names.assign(entry, folder._results) for entry in entries}
            files = {name: variant._asdict() for name, variant in names.listed.items()}
            mark = {"format": FORMAT, "command": COMMAND, "settings": settings, "variants": files}
            folder.write(MARK, json.dumps(mark, indent=1))
            (path / "summaries").mkdir(exist_ok=True)
            yield folder

    def results(self, name: str) -> Sequence[Stored]:
        return self._results.get(name, ())

    def lacks(self, name: str, index: int) -> bool:
        """A failed summary counts as lacking, since more memory or a repaired row may help."""
        return index >= len(self.results(name)) or self.results(name)[index].error is not None

    def put(self, name: str, index: int, result: Summary) -> None:
        results, row = self._results.setdefault(name, []), result.to_dict()
        file = f"summaries/{name}.jsonl"
        if index == len(results):
            _append(self.path / file, row)
            results.append(Stored.of(row))
        elif results[index] != Stored.of(row):
            lines = (self.path / file).read_text("utf-8").split("\n")
            lines[index] = as_line(row).removesuffix("\n")
            self.write(file, "\n".join(lines[:-1]))
            results[index] = Stored.of(row)

    def write(self, name: str, text: str) -> None:
        """Atomically: a kill leaves the old file or the new one."""
        (self.path / UNFINISHED).write_text(text + "\n", "utf-8", "backslashreplace")
        (self.path / UNFINISHED).replace(self.path / name)

    def _check_data(self, digests: Sequence[str]) -> None:
        for index, now in enumerate(digests):
            for results in self._results.values():
                if index < len(results) and results[index].error is None and results[index].input_digest != now:
                    raise FaithsumError(f"{self.path} holds summaries of other data (row {index} differs): {ELSEWHERE}")

    def _check_settings(self, earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        written = (each for name, results in self._results.items() if name != LEAD for each in results)
        if any(each.error is None for each in written):
            _refuse(self.path, changes(earlier, settings))
        elif changes(earlier, settings) and self._results.pop(LEAD, None) is not None:
            # No model's summary is stored yet, so the settings can still change, and the splitter is one of them.
            (self.path / f"summaries/{LEAD}.jsonl").unlink()


class Earlier(NamedTuple):
    """The settings that a folder was begun with. They are empty until it holds a summary."""

    shared: dict[str, Any]  # from comparison.json
    results: dict[str, dict[str, Any]]  # those in each variant's rows, by its name
    names: Names

    @classmethod
    def read(cls, path: Path, given: Mapping[str, Any]) -> "Earlier":
        """Changes nothing, and refuses flags that contradict the folder."""
        settings, listed = _mark_in(path)
        shared = completed(settings)
        files = (file for file in sorted(path.glob("summaries/*.jsonl")) if file.stem != LEAD)
        stored = {file.stem: found for file in files if (found := _result_settings(file))}
        results = {name: completed(found) for name, found in stored.items()}
        if not results:
            return cls({}, {}, Names({}, {}))
        _refuse(path, conflicts(shared, {**given, "model": located(given.get("model", shared["model"]))}))
        shared |= {"plain_files": True} if any(map(reads_plain_files, stored.values())) else {}
        return cls(shared, results, Names(shared, listed))

    def options_for(self, variant: Variant, keywords: Mapping[str, Any]) -> Options:
        """A new variant takes those of its model's others, since only result rows hold the heads and the lengths."""
        if not self.results:
            return Options.parse(SUMMARIZE, keywords)
        checking = {name: self.shared[name] for name in ("checker", "checking")}
        if own := self.results.get(self.names.find(variant) or ""):
            return Options.parse(SUMMARIZE, keywords, checking | own)
        if other := self._borrowed(variant):
            return Options.parse(SUMMARIZE, keywords, checking | other)
        # A new model has its own heads and lengths, and may refuse a setting that the user chose for the folder.
        every = {name: self.shared.get(name) for name in SUMMARIZE.settings} | variant.only(WORDING)
        defaults = {name: getattr(Settings, name, None) for name in every if name not in RECORDED_AS_GIVEN}
        chosen = {name: value for name, value in every.items() if value not in (None, defaults.get(name))}
        chosen |= {"style": variant.style} if self.shared["instruction"] else {}  # which has a default style of its own
        return Options.parse(SUMMARIZE, {**keywords, **chosen})

    def _borrowed(self, variant: Variant) -> dict[str, Any]:
        """The settings of the nearest variant of the same model, if there is one, made fit for this one."""
        dropped = [*DECODING, *["repetition_penalty"] * bool(self.shared["preset"])]
        for alike in (("model", *WORDING), ("model",)):
            for name, settings in self.results.items():
                if self.names.alike(name, variant, alike):
                    kept = {
                        each: value for each, value in settings.items() if each not in dropped or self.shared.get(each)
                    }
                    return kept if "style" in alike else kept | variant.only(WORDING)
            dropped.append("max_new_tokens")  # its default depends on the wording
        return {}


def _result_settings(path: Path) -> dict[str, Any] | None:
    """Of the first summary that did not fail."""
    with path.open("rb") as lines, suppress(ValueError, KeyError, TypeError):  # `_read` reports a damaged line
        return next((row["settings"] for row in map(json.loads, lines) if row["error"] is None), None)
    return None


def _refuse(path: Path, found: Sequence[Change]) -> None:
    if found:
        listed = "; ".join(f"{name} was {_shown(was)} and is now {_shown(now)}" for name, was, now in found)
        flags = [LISTS[each.name] for each in found if each.name in LISTS]
        adding = f", or compare with them by {' and '.join(flags)}" * (len(flags) == len(found))
        raise FaithsumError(f"{path} holds summaries with other settings ({listed}): {ELSEWHERE}{adding}")


def _shown(value: Any) -> str:
    return "not given" if value is None else repr(value)


def _mark_in(path: Path) -> tuple[dict[str, Any], dict[str, Variant]]:
    """The folder's own settings, and the variants that it lists by name. An empty or missing folder has none."""
    others = sorted(file.name for file in path.glob("*") if file.name not in (LOCK, UNFINISHED))
    if not others:
        return {}, {}
    try:
        mark = json.loads((path / MARK).read_bytes())
    except (FileNotFoundError, ValueError):
        mark = None
    if not isinstance(mark, dict) or mark.get("command") != COMMAND:
        raise FaithsumError(f"{path} holds files that are not a comparison's, such as {others[0]}: {ELSEWHERE}")
    if mark.get("format") != FORMAT:
        raise FaithsumError(f"{path} has format {mark.get('format')!r}, and this version reads format {FORMAT}")
    try:
        return dict(mark["settings"]), {name: Variant(**each) for name, each in mark.get("variants", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise FaithsumError(f"{path / MARK} is damaged: {ELSEWHERE}") from None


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
            except (ValueError, KeyError, TypeError, AttributeError):
                raise FaithsumError(f"{path}, line {number} is damaged: delete it and the lines after it") from None


def _append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        write_row(file, row)
