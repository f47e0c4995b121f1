"""Times a whole `faithsum summarize` of two sentences and two tokens against Python's import of torch.

python -m benchmarks.speed.start_up --help
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.checkouts import THIS_CHECKOUT, built_checkout, environment_for, in_turn, ratios, spread

TEXT = "A storm closed the harbour on Friday. Two ferries were cancelled.\n"
BASELINE = "import torch"


def run(checkout: Path, arguments: Sequence[str]) -> tuple[float, float]:
    """The wall seconds of one Python process, and its peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        command, environment = [sys.executable, *arguments], environment_for(checkout)
        with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            output.seek(0)
            raise SystemExit(f"python {' '.join(arguments)} failed on {checkout}:\n{output.read()}")
    return seconds, usage.ru_maxrss / 1024


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, the command's own")
    parser.add_argument("--against", type=built_checkout, metavar="CHECKOUT", help="another built checkout to time too")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms the disk caches (default: 5)")
    args = parser.parse_args(arguments)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        (article := Path(folder) / "article.txt").write_text(TEXT)
        summarize = ["-m", "faithsum_fast", "summarize", str(article), "--max-new-tokens", "2"]
        summarize += ["--model", args.model] if args.model else []
        sides = {BASELINE: (THIS_CHECKOUT, ["-c", BASELINE]), "ours": (THIS_CHECKOUT, summarize)}
        sides |= {"theirs": (args.against, summarize)} if args.against else {}
        for side in sides.values():
            run(*side)
        rounds = [{name: run(*sides[name]) for name in in_turn(list(sides), turn)} for turn in range(args.rounds)]

    print(f"| Command | Seconds | Over `{BASELINE}` | Peak MiB |\n| --- | --- | --- | --- |")
    for name in sides:
        seconds, peaks = zip(*(each[name] for each in rounds), strict=True)
        over = ratios(seconds, [each[BASELINE][0] for each in rounds])
        print(f"| {name} | {spread(seconds, 2)} | {spread(over, 2)} | {spread(peaks, 0)} |")


if __name__ == "__main__":
    main()
