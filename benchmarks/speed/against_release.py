"""Compares this checkout with another, such as a release: their tokens in fp32, and their warm throughput.

python -m benchmarks.speed.against_release CHECKOUT DATA --help
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.articles import numbered_copies, read_articles, spread_of
from benchmarks.harness.checkouts import THIS_CHECKOUT, built_checkout, environment_for, in_turn, ratios, spread

METHODS = ("plain", "cad", "attribution", "attribution-cd")
BATCH = 32


class Side:
    """One checkout's process, which keeps its model loaded between requests. summarizer_process.py answers them."""

    def __init__(self, checkout: Path, process: subprocess.Popen[str]) -> None:
        self._checkout, self._process = checkout, process

    @classmethod
    @contextmanager
    def started(cls, checkout: Path) -> Iterator["Side"]:
        command = [sys.executable, str(Path(__file__).with_name("summarizer_process.py"))]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=environment_for(checkout), stdin=pipe, stdout=pipe, text=True) as process:
            yield cls(checkout, process)

    def summarize(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"the process for {self._checkout} failed; its error is above")
        return json.loads(reply)


def compare_tokens(sides: Mapping[str, Side], articles: Sequence[str], args: argparse.Namespace) -> bool:
    """Prints a table. Returns whether every article has the same tokens on both sides."""
    print(f"Tokens of {args.check_model} in float32\n\n| Method | Equal summaries | Articles that differ |")
    print("| --- | --- | --- |")
    request = {"model": args.check_model, "dtype": "float32", "calls": [articles]}
    equal = True
    for method in METHODS:
        options = {"method": method, "style": "brief", "max_new_tokens": args.new_tokens}
        ours, theirs = (side.summarize(**request, options=options)["tokens"] for side in sides.values())
        differing = [str(index) for index, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b]
        print(f"| {method} | {len(ours) - len(differing)} of {len(ours)} | {', '.join(differing)} |", flush=True)
        equal &= not differing
    return equal


def compare_times(sides: Mapping[str, Side], articles: Sequence[str], args: argparse.Namespace) -> None:
    print(f"\n`{args.method}` with {args.model} in {args.dtype}, {args.rounds} rounds\n")
    print("| Batch | Ours, seconds an article | Theirs | Our throughput over theirs |\n| --- | --- | --- | --- |")
    options = {
        "method": args.method,
        "style": "brief",
        "max_new_tokens": args.new_tokens,
        "min_new_tokens": args.new_tokens,
    }
    texts = numbered_copies(articles, BATCH)
    for batch in args.batches:
        calls = [texts] if batch == BATCH else [[text] for text in spread_of(texts, args.single_articles)]
        request = {"model": args.model, "dtype": args.dtype, "options": options | {"batch_size": batch}}
        for side in sides.values():  # loading, calibrating and first calls are not timed
            side.summarize(**request, calls=[[text[:200] for text in calls[0]]])
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(args.rounds):
            for name in in_turn(list(sides), turn):
                seconds[name].append(sides[name].summarize(**request, calls=calls)["seconds"] / sum(map(len, calls)))
        ours, theirs = seconds.values()
        print(f"| {batch} | {spread(ours)} | {spread(theirs)} | {spread(ratios(theirs, ours))} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("checkout", type=built_checkout, help="the other checkout, with its extension built in place")
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--check-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for comparing tokens")
    parser.add_argument("--articles", type=int, default=10, help="whose tokens are compared; 0 skips that")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for timing")
    parser.add_argument("--dtype", default="bfloat16", help="for timing")
    parser.add_argument("--method", default="attribution-cd", help="for timing")
    parser.add_argument("--batches", type=int, nargs="+", choices=(BATCH, 1), default=(BATCH, 1), help="to time")
    parser.add_argument("--single-articles", type=int, default=4, help="in a round at batch 1, one call each")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 skips it")
    parser.add_argument("--new-tokens", type=int, default=64, help="in each pass")
    args = parser.parse_args(arguments)
    if min(args.articles, args.rounds, args.single_articles - 1) < 0:
        parser.error("--articles and --rounds must be at least 0, and --single-articles at least 1")
    try:
        articles = read_articles(args.data, max(args.articles, BATCH))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read a `document` from each row of {args.data}: {error!r}")
    if not articles:
        parser.error(f"{args.data} has no rows")

    with ExitStack() as stack:
        checkouts = {"ours": THIS_CHECKOUT, "theirs": args.checkout}
        sides = {name: stack.enter_context(Side.started(path)) for name, path in checkouts.items()}
        equal = not args.articles or compare_tokens(sides, articles[: args.articles], args)
        if args.rounds:
            compare_times(sides, articles, args)
    return int(not equal)


if __name__ == "__main__":
    sys.exit(main())
