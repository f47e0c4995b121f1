"""The documents that checks and benchmarks run on."""

import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path

SAMPLES = Path(str(files("faithsum_fast") / "data" / "samples.jsonl"))


def read_articles(path: Path, count: int | None = None, field: str = "document") -> list[str]:
    """A field of the first rows of a JSON Lines file."""
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line)[field] for line in islice(filter(str.strip, lines), count)]


def spread_of(articles: Sequence[str], count: int) -> list[str]:
    """At most `count` of the articles, with the same spread of lengths, shortest first."""
    by_length, count = sorted(articles, key=len), min(count, len(articles))
    return [by_length[(2 * i + 1) * len(articles) // (2 * count)] for i in range(count)]


def share_of(articles: Sequence[str], count: int | None, turn: int, rounds: int) -> list[str]:
    """One round's part of such a subset. It is dealt back and forth, so that no round always gets the longer one."""
    subset = spread_of(articles, count or len(articles))
    return [text for i, text in enumerate(subset) if i % (2 * rounds) in (turn, 2 * rounds - 1 - turn)]


def numbered_copies(articles: Sequence[str], count: int) -> list[str]:
    """Goes round the articles. Each text starts with its own number, so that a repeat finds nothing cached."""
    return [f"({i + 1}) {articles[i % len(articles)]}" for i in range(count)]
