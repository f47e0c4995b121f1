"""Models, articles and the timer for the benchmarks; see docs/benchmarks.md.

Each test times one side of one round, and rounds are interleaved, so a slow spell hits both sides of a ratio.
"""

import gc
import re
import shlex
from collections.abc import Callable
from functools import cache
from typing import Any

import pytest
import torch

from benchmarks.harness.articles import read_articles
from benchmarks.harness.floor import Work
from benchmarks.harness.machine import empty_caches, measure_rates, peak_memory, wait_for_device
from benchmarks.harness.options import OPTIONS
from benchmarks.harness.recorder import FIGURES, Recorder
from benchmarks.harness.results import Results
from benchmarks.peers.llama_cpp import LlamaCpp
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import choose_device, choose_dtype, load
from faithsum_fast.reference.methods import SAME_WORK, Reference

Timer = Callable[..., Any]
Figures = dict[str, Any]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("faithsum_fast benchmarks")
    for name, settings in OPTIONS.items():
        group.addoption(f"--{name.replace('_', '-')}", **settings)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sides(*names): the sides that each round times, in order")
    config.pluginmanager.register(Recorder(config), "recorder")


def pytest_collection_finish() -> None:
    """The collection before each timing then skips the imported modules, which are very many objects."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "turn" in metafunc.fixturenames:
        sides = metafunc.definition.get_closest_marker("sides")
        assert sides is not None
        turns = [(turn, side) for turn in range(metafunc.config.getoption("rounds")) for side in sides.args]
        if sides.kwargs.get("alternate"):  # where a few per cent matter, no side may always go first
            turns.sort(key=lambda each: (each[0], (-1) ** each[0] * sides.args.index(each[1])))
        names = [re.sub(r"[^\w.-]+", "_", f"{turn}-{side}") for turn, side in turns]  # so that -k can name them
        metafunc.parametrize(("turn", "side"), turns, ids=names)


@pytest.fixture(scope="session")
def results(pytestconfig: pytest.Config) -> Results:
    recorder = pytestconfig.pluginmanager.get_plugin("recorder")
    assert isinstance(recorder, Recorder)
    return recorder.results


@pytest.fixture(scope="session")
def notes(results: Results) -> list[str]:
    """Lines to print above the run's tables."""
    return results.notes


@pytest.fixture(scope="session")
def articles(pytestconfig: pytest.Config) -> list[str]:
    return read_articles(pytestconfig.getoption("data"), pytestconfig.getoption("articles"))


@pytest.fixture(scope="session")
def lengths(pytestconfig: pytest.Config) -> dict[str, Any]:
    """Every pass writes the same number of tokens, so both sides do the same work."""
    return dict.fromkeys(("max_new_tokens", "min_new_tokens"), pytestconfig.getoption("new_tokens"))


@pytest.fixture(scope="session")
def load_in(pytestconfig: pytest.Config) -> Callable[[str | None], tuple[Any, Any]]:
    """The model and its tokenizer, loaded once for each dtype. None stands for --dtype."""
    once = cache(lambda dtype: load(pytestconfig.getoption("model"), dtype, None))
    return lambda dtype: once(dtype or pytestconfig.getoption("dtype"))


@pytest.fixture(scope="session")
def loaded(load_in: Callable[[str | None], tuple[Any, Any]]) -> tuple[Any, Any]:
    return load_in(None)


@pytest.fixture(scope="session")
def tuned(pytestconfig: pytest.Config, load_in: Callable[[str | None], tuple[Any, Any]]) -> tuple[Any, Any]:
    return load_in(pytestconfig.getoption("tuned_dtype"))


@pytest.fixture(scope="session")
def summarizer(loaded: tuple[Any, Any]) -> Summarizer:
    summarizer = Summarizer(*loaded)
    summarizer.summarize("A first call. It warms the kernels.", "attribution-cd", max_new_tokens=2, **SAME_WORK)
    return summarizer


@pytest.fixture(scope="session")
def prompt_of(loaded: tuple[Any, Any]) -> Callable[[str], list[int]]:
    """The tokens of an article's plain prompt."""
    reference = Reference(*loaded)
    return cache(lambda text: reference.encode(reference.base(text))[0].tolist())


@pytest.fixture(scope="session")
def llama_cpp(pytestconfig: pytest.Config, results: Results) -> LlamaCpp:
    option, on_gpu = pytestconfig.getoption, torch.cuda.is_available()
    flash, more = [option("llama_flash")] if option("llama_flash") else ["on", "off"], option("llama_arguments")
    peer = LlamaCpp(option("llama_cpp"), option("gguf"), torch.get_num_threads(), on_gpu, flash, shlex.split(more))
    results.versions["llama.cpp"] = peer.version()
    return peer


@pytest.fixture
def figures(request: pytest.FixtureRequest) -> Figures:
    """What this side measured in this round. It is recorded if the test passes."""
    given = request.node.callspec.params
    figures = {"test": request.node.originalname.removeprefix("test_"), "side": given["side"]}
    request.node.stash[FIGURES] = figures = figures | {"round": given.get("turn", 0)}
    return figures


@pytest.fixture
def need(results: Results, figures: Figures) -> Callable[[str], None]:
    """need(peer) ends the test if the peer is missing, and leaves a row that says so."""

    def check(peer: str) -> None:
        if peer in results.missing_peers:
            figures["missing"] = peer
            pytest.skip(f"{peer} is missing: {results.missing_peers[peer]}")

    return check


@pytest.fixture
def timed(benchmark: Any, figures: Figures) -> Timer:
    """timed(work, count, unit) runs the work once, and books its time for each of `count` units and its memory."""

    def run(work: Callable[[], Any], count: float, unit: str = "article", **more: Any) -> Any:
        def finished() -> Any:
            result = work()
            wait_for_device()
            return result

        if unit != "call":  # kernels leave no cycles, and a collection takes longer than they do
            empty_caches()
            gc.collect()
        with peak_memory(figures):
            result = benchmark.pedantic(finished, rounds=1)
        figures.update(seconds=benchmark.stats["median"] / count, count=count, unit=unit, **more)
        benchmark.extra_info = figures
        return result

    return run


@pytest.fixture(scope="session")
def measure_machine(pytestconfig: pytest.Config, results: Results) -> Callable[[str, int], None]:
    """Once in each round of a test, so that the rates come from the same spells as the times."""
    device = choose_device(None)
    dtype, size = choose_dtype(pytestconfig.getoption("dtype"), device), pytestconfig.getoption("rate_size")
    return cache(lambda test, turn: results.rates.append(measure_rates(dtype, device, size)))


@pytest.fixture
def book_floor(figures: Figures, measure_machine: Callable[[str, int], None]) -> Callable[[Work], None]:
    """book_floor(work) records the least work for one of this side's units."""

    def book(work: Work) -> None:
        measure_machine(figures["test"], figures["round"])
        figures["work"] = work._asdict()

    return book
