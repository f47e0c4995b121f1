"""The pytest plug-in that keeps a run's figures, saves them after every test and reports at the end."""

import platform
import subprocess
from collections.abc import Generator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pytest

from benchmarks.harness.machine import hardware
from benchmarks.harness.options import OPTIONS
from benchmarks.harness.report import write_report
from benchmarks.harness.results import Results
from benchmarks.peers.llama_cpp import LlamaCpp, version_in
from benchmarks.peers.missing import missing_peers
from faithsum_fast.models.loading import choose_device

PACKAGES = (
    "faithsum-fast",
    "torch",
    "transformers",
    "context-cite",
    "ctranslate2",
    "openvino-genai",
    "vllm",
    "flash-attn",
)
FIGURES = pytest.StashKey[dict[str, Any]]()


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        now, options = datetime.now(UTC), {name: config.getoption(name) for name in (*OPTIONS, "keyword")}
        missing = missing_peers(options["peer"], options["llama_cpp"])
        self._path = options["output"] / f"run-{now:%Y%m%d-%H%M%S}.json"
        shown = {name: _without_folders(value) for name, value in options.items()}
        shown["peer"] = list(map(str, options["peer"]))
        self.results = Results(f"{now:%Y-%m-%d %H:%M} UTC", hardware(choose_device(None)), _versions(), shown, missing)
        if LlamaCpp.NAME not in missing:
            self.results.versions[LlamaCpp.NAME] = version_in(options["llama_cpp"])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        figures = item.stash.get(FIGURES, {})
        if report.failed:  # its figures are dropped: they are not those of the work that was meant
            self.results.failures.append(item.name)
        elif report.when == "call" and figures and (report.passed or "missing" in figures):
            self.results.measurements.append(figures)
        else:
            return report
        self.results.save(self._path)
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results.measurements or self.results.failures:
            terminalreporter.section("results")
            terminalreporter.write_line(write_report([self.results], self._path.parent))
            terminalreporter.write_line(f"Every round's figures are in {self._path}.")


def _without_folders(value: Any) -> Any:
    """Results get published, so a path keeps only its last part."""
    is_path = isinstance(value, Path) or (isinstance(value, str) and Path(value).is_absolute())
    return Path(value).name if is_path else value


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(describe, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL)
        versions["commit"] = commit.strip()
    return versions
