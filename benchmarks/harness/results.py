"""One run's raw figures, as its JSON file holds them. docs/benchmarks.md describes the fields."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.floor import Work

FORMAT = 2  # format 1 has no `probe`, and names llama.cpp as a side of its own


def save_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")  # an interruption must not cut the last good file
    unfinished.write_text(json.dumps(value, indent=1) + "\n", "utf-8")
    unfinished.replace(path)


@dataclass
class Results:
    started: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    options: dict[str, Any]
    missing_peers: dict[str, str]
    rates: list[dict[str, dict[str, float]]] = field(default_factory=list)
    probe: list[dict[str, Any]] = field(default_factory=list)  # the trials that chose the peers and their settings
    llama_cpp_probe: list[dict[str, Any]] = field(default_factory=list)  # only format 1 fills it
    measurements: list[dict[str, Any]] = field(default_factory=list)  # one for each test, side and round
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        save_json(path, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text("utf-8"))
        if not isinstance(saved, dict) or saved.pop("format", None) not in range(1, FORMAT + 1):
            raise ValueError(f"{path} is not a benchmark file of format 1 to {FORMAT}")
        return cls(**saved)

    def best_rate(self, kind: str) -> float:
        """The best seen in the run, so that a slow spell cannot raise the floor."""
        return max(rate for probe in self.rates for rate in probe[kind].values())

    def floor_seconds(self, measurement: dict[str, Any]) -> float:
        return Work(**measurement["work"]).seconds(self.best_rate("matrix"), self.best_rate("bandwidth"))

    def sides(self) -> dict[tuple[str, str], list[dict[str, Any]]]:
        """The rounds of each test's sides, in the order in which they first ran."""
        sides: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for measurement in self.measurements:
            sides.setdefault((measurement["test"], measurement["side"]), []).append(measurement)
        return sides
