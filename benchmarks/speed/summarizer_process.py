"""One side of against_release.py. It answers each JSON line of its input with the summaries' tokens and their time.

It runs on any version of the package, so it uses only the public interface and imports nothing from benchmarks/.
"""

import gc
import json
import sys
import time
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any

from faithsum_fast import Summarizer


@lru_cache(maxsize=1)
def loaded(model: str, dtype: str) -> Any:
    return Summarizer.from_pretrained(model, dtype)


@lru_cache(maxsize=1)
def same_sentences(model: str, dtype: str) -> dict[str, str]:
    """Other sentences would give other key sentences. Version 0.1.0 always splits with Punkt, and has no option."""
    (result,) = loaded(model, dtype).summarize(["One sentence."], "plain", max_new_tokens=1, citations=False)
    return {"splitter": "punkt"} if "splitter" in result.settings else {}


def answer(model: str, dtype: str, calls: list[list[str]], options: dict[str, Any]) -> dict[str, Any]:
    summarizer, options = loaded(model, dtype), options | same_sentences(model, dtype)
    if hasattr(summarizer, "clear_cache"):  # or a round would find the last round's documents already encoded
        summarizer.clear_cache()
    gc.collect()
    start = time.perf_counter()
    results = [result for documents in calls for result in summarizer.summarize(documents, **options)]
    seconds = time.perf_counter() - start
    for result in results:
        if result.error is not None:
            raise SystemExit(f"article {result.id}: {result.error}")
    return {"tokens": [result.token_ids for result in results], "seconds": seconds}


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            reply = answer(**json.loads(line))
        print(json.dumps(reply), flush=True)
