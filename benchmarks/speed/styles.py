"""The default style against `brief`, one article at a time: python -m benchmarks.speed.styles DATA --help

Each style writes its own summary with citations, and ends where it would for a user. Loading is left out.
"""

import argparse
from pathlib import Path
from time import perf_counter

from benchmarks.harness.articles import read_articles
from benchmarks.harness.checkouts import in_turn, ratios, spread
from faithsum_fast import Summarizer
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.ops.products import QUANTIZATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--rounds", type=int, default=7, help="each on another article")
    args = parser.parse_args()
    articles = read_articles(args.data, args.rounds)
    seconds: dict[str, list[float]] = {"brief": [], "prose": []}
    with Summarizer.from_pretrained(args.model, quantize=args.quantize) as summarizer:
        summarizer.summarize(articles[0][:200], max_new_tokens=4)  # calibrating and first calls are not timed
        for turn, article in enumerate(articles):
            for style in in_turn(list(seconds), turn):
                summarizer.clear_cache()
                start = perf_counter()
                summarizer.summarize(article, style=style)
                seconds[style].append(perf_counter() - start)
    print("| `brief`, seconds | `prose`, seconds | Times as fast |")
    print(f"| {' | '.join(map(spread, (*seconds.values(), ratios(*seconds.values()))))} |")


if __name__ == "__main__":
    main()
