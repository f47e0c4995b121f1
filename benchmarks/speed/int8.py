"""int8 against bfloat16, both ours, in alternating rounds: python -m benchmarks.speed.int8 DATA --help"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness.articles import read_articles
from benchmarks.harness.checkouts import in_turn, ratios, spread
from benchmarks.harness.machine import seconds_of
from faithsum_fast import Summarizer
from faithsum_fast.methods.table import METHODS


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--method", choices=METHODS, default="attribution-cd", help="to time")
    parser.add_argument("--articles", type=int, default=32, help="in one call")
    parser.add_argument("--new-tokens", type=int, default=64, help="in each pass")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    args = parser.parse_args(arguments)
    articles, lengths = (
        read_articles(args.data, args.articles),
        dict.fromkeys(("min_new_tokens", "max_new_tokens"), args.new_tokens),
    )

    def summarize(summarizer: Summarizer, texts: Sequence[str]) -> None:
        for result in summarizer.summarize(texts, args.method, **lengths):
            if result.error is not None:
                raise SystemExit(result.error)

    sides = {
        name: Summarizer.from_pretrained(args.model, quantize=kind)
        for name, kind in (("bfloat16", None), ("int8", "int8"))
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():  # calibrating and first calls are not timed
        summarize(side, [articles[0][:200]])
    for turn in range(args.rounds):
        for name in in_turn(list(sides), turn):
            seconds[name].append(seconds_of(partial(summarize, sides[name], articles)) / len(articles))
    exact, rounded = seconds.values()
    print("| bfloat16, seconds an article | int8 | Times as fast |\n| --- | --- | --- |")
    print(f"| {spread(exact)} | {spread(rounded)} | {spread(ratios(exact, rounded))} |")


if __name__ == "__main__":
    main()
