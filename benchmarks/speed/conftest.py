"""Models, articles and the timer for the benchmarks; see docs/benchmarks.md.

Each test times one side of one round, and rounds are interleaved, so a slow spell hits both sides of a ratio.
"""

import gc
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import pytest

from benchmarks.harness.articles import read_articles
from benchmarks.harness.floor import Work
from benchmarks.harness.machine import empty_caches, measure_rates, peak_memory, wait_for_device
from benchmarks.harness.options import OPTIONS
from benchmarks.harness.probe import Probe
from benchmarks.harness.recorder import FIGURES, Recorder
from benchmarks.harness.results import Results
from benchmarks.peers.base import Peer, Prompt
from benchmarks.peers.catalogue import Peers
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import choose_device, choose_dtype, load
from faithsum_fast.models.pretrained import LoadedModel, load_model
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.reference.methods import SAME_PROMPTS, Reference

Timer = Callable[..., Any]
Figures = dict[str, Any]
LoadOurs = Callable[[str], LoadedModel]


def in_every_mode(side: str) -> list[str]:
    return [side, *(f"{side}, {mode}" for mode in QUANTIZATIONS)]


def mode_of(side: str) -> str | None:
    """The `quantize` that a side's name ends with."""
    return next((mode for mode in QUANTIZATIONS if side.endswith(f", {mode}")), None)


def name_of(side: str) -> str:
    """One that -k can take."""
    return re.sub(r"[^\w.-]+", "_", side)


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
        names = [f"{turn}-{name_of(side)}" for turn, side in turns]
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
    summarizer.summarize("A first call. It warms the kernels.", "attribution-cd", max_new_tokens=2, **SAME_PROMPTS)
    return summarizer


@pytest.fixture(scope="module")
def ours(pytestconfig: pytest.Config) -> Iterator[LoadOurs]:
    """The model in a side's mode, loaded by name as the command loads it."""
    option = pytestconfig.getoption
    once = cache(lambda mode: load_model(option("model"), option("dtype"), quantize=mode))
    yield lambda side: once(mode_of(side))
    once.cache_clear()


@pytest.fixture(scope="session")
def prompt_of(loaded: tuple[Any, Any]) -> Callable[[str], Prompt]:
    """An article's plain prompt."""
    reference = Reference(*loaded)
    return cache(
        lambda text: Prompt(reference.render(base := reference.base(text)), reference.encode(base)[0].tolist())
    )


@pytest.fixture(scope="session")
def probe(pytestconfig: pytest.Config, results: Results) -> Probe:
    context = {name: results.hardware[name] for name in ("processor", "threads")}
    context |= {name: results.options[name] for name in ("data", "articles", "probe_articles", "new_tokens")}
    return Probe(pytestconfig.getoption("probe"), context, results.probe)


@pytest.fixture(scope="session")
def peers(pytestconfig: pytest.Config, probe: Probe, articles: list[str], prompt_of: Callable[[str], Prompt]) -> Peers:
    options = {name: pytestconfig.getoption(name) for name in OPTIONS} | {"articles": len(articles)}
    return Peers(pytestconfig.getoption("peer"), options, probe, list(map(prompt_of, articles)))


@pytest.fixture(scope="module")
def kept_peers() -> Iterator[dict[str, Peer]]:
    """By side. They stay loaded from one round to the next."""
    kept: dict[str, Peer] = {}
    yield kept
    kept.clear()


@pytest.fixture
def fastest_peer(
    request: pytest.FixtureRequest, figures: Figures, kept_peers: dict[str, Peer]
) -> Callable[[str], Peer]:
    """fastest_peer(work) gives this side's peer, and books its name and settings."""

    def find(work: str) -> Peer:
        if (side := figures["side"]) not in kept_peers:
            kept_peers[side] = request.getfixturevalue("peers").fastest(side, work)
        figures.update(peer=kept_peers[side].NAME, settings=kept_peers[side].label)
        return kept_peers[side]

    return find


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
