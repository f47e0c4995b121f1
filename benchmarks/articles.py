"""The documents that checks and benchmarks run on."""

import json
from importlib.resources import files
from itertools import islice
from pathlib import Path

SAMPLES = Path(str(files("faithsum_fast") / "data" / "samples.jsonl"))


def read_articles(path: Path, count: int | None = None, field: str = "document") -> list[str]:
    """A field of the first rows of a JSON Lines file."""
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line)[field] for line in islice(filter(str.strip, lines), count)]
