"""One plain summary as a whole command, from the start of its process to its end, with the model's files in memory."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from benchmarks.harness.articles import spread_of
from benchmarks.harness.processes import run_process
from benchmarks.peers.base import COMMAND, Peer, Timing
from benchmarks.peers.catalogue import PEER_SIDES, warm_files, whole_command
from benchmarks.speed.conftest import Figures, Timer, in_every_mode, mode_of
from faithsum_fast.models.pretrained import load_model


@pytest.mark.sides(*in_every_mode("ours"), *PEER_SIDES.values(), alternate=True)
def test_command(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    figures: Figures,
    need: Callable[[str], None],
    articles: list[str],
    fastest_peer: Callable[[str], Peer],
    tmp_path: Path,
) -> None:
    """Each round takes the article that `test_one_article` does."""
    need(side)
    option = request.config.getoption
    texts, count = spread_of(articles, option("rounds")), option("new_tokens")
    text = texts[turn % len(texts)]
    if side in PEER_SIDES.values():
        warm_files((peer := fastest_peer(COMMAND)).model)
        run = partial(whole_command, peer, request.getfixturevalue("prompt_of")(text), count)
    else:
        load_model(option("model"), option("dtype"), quantize=(mode := mode_of(side)))  # fills and reads the disk cache
        (article := tmp_path / "article.txt").write_text(text, "utf-8")
        flags = {"model": option("model"), "dtype": option("dtype"), "quantize": mode, "method": "plain"}
        flags |= {"style": "brief", "min-new-tokens": count, "max-new-tokens": count}
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        run = partial(run_process, [sys.executable, "-m", "faithsum_fast", "summarize", article, *given])
    _, seconds, peak = timed(run, 1)
    Timing(seconds, peak_bytes=peak).book(figures)
