"""What one long-lived engine gives separate calls: a document asked about twice, and threads against one list.

python -m benchmarks.speed.calls DATA --help
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.harness.articles import read_articles
from benchmarks.harness.checkouts import in_turn, ratios, spread
from faithsum_fast import Summarizer
from faithsum_fast.models.loading import load_tokenizer


def _seconds(work: Callable[[], Any]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _show(work: str, first: list[float], second: list[float]) -> None:
    print(f"| {work} | {spread(first)} | {spread(second)} | {spread(ratios(first, second))} |", flush=True)


def second_call(summarizer: Summarizer, document: str, rounds: int) -> None:
    """A whole call that writes one token, so tokenising and citing are timed too."""
    call = partial(summarizer.summarize, document, "plain", max_new_tokens=1)
    first, second = [], []
    for _ in range(rounds):
        summarizer.clear_cache()
        first.append(_seconds(call))
        second.append(_seconds(call))
    _show("First token: first call, second call", first, second)


def threads(summarizer: Summarizer, articles: Sequence[str], rounds: int, new_tokens: int) -> None:
    call: Callable[..., Any] = partial(
        summarizer.summarize, max_new_tokens=new_tokens, min_new_tokens=new_tokens, style="brief"
    )
    with ThreadPoolExecutor(len(articles)) as pool:
        sides = {"list": lambda: list(call(articles)), "threads": lambda: list(pool.map(call, articles))}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(rounds):
            for name in in_turn(list(sides), turn):
                summarizer.clear_cache()
                seconds[name].append(_seconds(sides[name]))
    _show(f"{len(articles)} articles: one list, a thread each", *seconds.values())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=1500, help="of the document that is asked about twice")
    parser.add_argument("--threads", type=int, default=8, help="and articles")
    parser.add_argument("--new-tokens", type=int, default=64, help="in each pass")
    parser.add_argument("--rounds", type=int, default=3, help="of each comparison")
    args = parser.parse_args(arguments)
    articles, tokenizer = read_articles(args.data, args.threads), load_tokenizer(args.model)
    if len(ids := tokenizer.encode("\n".join(articles), verbose=False)) < args.tokens:
        parser.error(f"the first {args.threads} articles have fewer than {args.tokens} tokens")
    with Summarizer.from_pretrained(args.model) as summarizer:
        summarizer.summarize(articles[0][:200], max_new_tokens=2)  # calibrating and first calls are not timed
        print("| Work | Seconds | Seconds | The first over the second |\n| --- | --- | --- | --- |")
        second_call(summarizer, tokenizer.decode(ids[: args.tokens]), args.rounds)
        threads(summarizer, articles, args.rounds, args.new_tokens)


if __name__ == "__main__":
    main()
