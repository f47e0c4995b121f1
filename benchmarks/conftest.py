"""Options, models and the table of ratios for the benchmarks.

Each test times one side of one round, and rounds are interleaved, so a slow spell hits both sides of a ratio.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import load

Timer = Callable[..., Any]
SPECULATION_BATCHES = (1, 2, 8, 32)

# (slower side, faster side, goal)
RATIOS = [
    ("attribution-cd, reference", "attribution-cd", "at least 8"),
    ("attribution-cd, tuned reference", "attribution-cd", ""),
    *((f"no speculation, batch {n}", f"speculation, batch {n}", "at least 0.98") for n in SPECULATION_BATCHES),
    ("pooled draft", "plain", "at most 1.05"),
    ("cad", "plain", "at most 1.25"),
    ("model.generate, batch 1", "generate, batch 1", "at least 2"),
    ("model.generate, batch 8", "generate, batch 8", "at least 2"),
    ("model.generate tuned, batch 1", "generate, batch 1", ""),
    ("model.generate tuned, batch 8", "generate, batch 8", ""),
    ("context-cite", "contextcite", "at least 1.5"),
    ("context-cite", "contextcite-cached", "at least 10"),
    ("context-cite tuned", "contextcite", ""),
    ("context-cite tuned", "contextcite-cached", ""),
    ("copy, one-hot", "copy", "at least 50"),
    ("copy, scatter_add", "copy", "at least 1"),
    ("CTranslate2, float32", "BART, float32", "at least 1.5"),
    ("CTranslate2, int8", "BART, bfloat16", "at least 1.5"),
    ("PROM, bfloat16", "BART, bfloat16", "at most 1.1"),
]
_seconds: dict[str, dict[int, float]] = defaultdict(dict)  # per article, by side and round
_notes: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.addoption("--dtype", default="bfloat16")
    parser.addoption("--tuned-dtype", help="for tuned peers; float32 is faster on a CPU with no bf16 instructions")
    parser.addoption("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document` in each row")
    parser.addoption("--articles", type=int, default=32)
    parser.addoption("--new-tokens", type=int, default=64)
    parser.addoption("--rounds", type=int, default=3)
    parser.addoption("--reference-articles", type=int, help="how many of the articles the reference takes, in all")
    parser.addoption("--tuned-articles", type=int, help="the same for the tuned reference")
    parser.addoption("--bart", default="facebook/bart-large-cnn")
    parser.addoption("--ctranslate2-batch-size", type=int, default=2)
    parser.addoption("--ctranslate2-workers", type=int, default=2, help="batches at once; they share the threads")
    parser.addoption("--library-batch-size", type=int, default=1, help="for context-cite; raise it on a GPU")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "turn" in metafunc.fixturenames:
        sides = metafunc.definition.get_closest_marker("sides")
        assert sides is not None
        turns = [(turn, side) for turn in range(metafunc.config.getoption("rounds")) for side in sides.args]
        metafunc.parametrize(("turn", "side"), turns)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sides(*names): the sides that each round times, in order")


@pytest.fixture(scope="session")
def articles(pytestconfig: pytest.Config) -> list[str]:
    return read_articles(pytestconfig.getoption("data"), pytestconfig.getoption("articles"))


@pytest.fixture(scope="session")
def lengths(pytestconfig: pytest.Config) -> dict[str, Any]:
    """Every pass writes the same number of tokens, so both sides do the same work."""
    return dict.fromkeys(("max_new_tokens", "min_new_tokens"), pytestconfig.getoption("new_tokens"))


@pytest.fixture(scope="session")
def loaded(pytestconfig: pytest.Config) -> tuple[Any, Any]:
    return load(pytestconfig.getoption("model"), pytestconfig.getoption("dtype"), None)


@pytest.fixture(scope="session")
def tuned(pytestconfig: pytest.Config, loaded: tuple[Any, Any]) -> tuple[Any, Any]:
    dtype = pytestconfig.getoption("tuned_dtype")
    return load(pytestconfig.getoption("model"), dtype, None) if dtype else loaded


@pytest.fixture(scope="session")
def summarizer(loaded: tuple[Any, Any]) -> Summarizer:
    summarizer = Summarizer(*loaded)
    summarizer.summarize("A first call. It warms the kernels.", max_new_tokens=2)
    return summarizer


@pytest.fixture
def timed(benchmark: Any, turn: int, side: str) -> Timer:
    """timed(work, articles) runs the work once and books its time per article."""

    def run(work: Callable[[], Any], articles: float) -> Any:
        def finished() -> Any:
            result = work()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return result

        result = benchmark.pedantic(finished, rounds=1)
        _seconds[side][turn] = benchmark.extra_info["seconds_per_article"] = benchmark.stats["median"] / articles
        return result

    return run


@pytest.fixture(scope="session")
def notes() -> list[str]:
    """Lines to print under the ratios."""
    return _notes


def pytest_terminal_summary(terminalreporter: Any) -> None:
    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g}, {len(values)} rounds)"

    terminalreporter.section("seconds per article or call, and ratios: median (range)")
    for side, rounds in _seconds.items():
        terminalreporter.write_line(f"{side}: {spread(list(rounds.values()))}")
    for slower, faster, goal in RATIOS:
        if turns := _seconds.get(slower, {}).keys() & _seconds.get(faster, {}).keys():
            ratios = [_seconds[slower][turn] / _seconds[faster][turn] for turn in turns]
            terminalreporter.write_line(f"{slower} / {faster}: {spread(ratios)}" + (f"; goal: {goal}" if goal else ""))
    for note in _notes:
        terminalreporter.write_line(note)
