"""Finds a peer's fastest settings, and keeps the figure of each one that it tried."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.results import save_json

FORMAT = 1

Settings = Mapping[str, str]
Choices = Mapping[str, Sequence[str]]
Trial = dict[str, Any]


def described(name: str, settings: Settings) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in settings.items())])


def first_of(choices: Choices) -> Settings:
    return {key: values[0] for key, values in choices.items()}


class Probe:
    """Owns the file of earlier trials, if there is one. A trial that it holds is not run again."""

    def __init__(self, path: Path | None, context: Mapping[str, Any], used: list[Trial]) -> None:
        """Only trials with the same `context` count. Those that decide something are appended to `used`."""
        self._path, self._context, self._used = path, dict(context), used
        saved: dict[str, Any] = {"format": FORMAT, "trials": []}
        if path and path.exists():
            saved = json.loads(path.read_bytes())
        if saved.get("format") != FORMAT or "trials" not in saved:
            raise ValueError(f"{path} is not a probe's file of format {FORMAT}")
        self._trials: list[Trial] = saved["trials"]

    def fastest(
        self, work: str, name: str, choices: Choices, run: Callable[[Settings], Mapping[str, float]]
    ) -> tuple[float, Settings]:
        """Changes one setting at a time, and keeps a change that helps. `run` gives figures, with `seconds`."""

        def seconds(settings: Settings) -> float:
            key = self._context | {"work": work, "peer": described(name, settings)}
            if (trial := next((each for each in self._trials if key.items() <= each.items()), None)) is None:
                self._trials.append(trial := key | dict(run(settings)))
                if self._path:
                    save_json(self._path, {"format": FORMAT, "trials": self._trials})
            if trial not in self._used:
                self._used.append(trial)
            return trial["seconds"]

        best = first_of(choices)
        for key, values in choices.items():
            best = min(({**best, key: value} for value in values), key=seconds)
        return seconds(best), best
