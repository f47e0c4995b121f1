"""Prints where the two splitters differ, for reading: python -m benchmarks.quality.splitter_differences --help"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

from faithsum_fast.text.sentences import PUNKT, Splitter

CONTEXT = 60  # characters shown on each side


def differences(text: str, language: str) -> Iterator[tuple[str, str]]:
    """For each place where only one splitter ends a sentence, that splitter's name and the text around it."""
    ends = {each.name: {end for _, end in each.spans(text)} for each in (PUNKT, Splitter(language=language))}
    for end in sorted(set.symmetric_difference(*ends.values())):
        shown = f"{text[max(0, end - CONTEXT) : end]}‖{text[end : end + CONTEXT]}".replace("\n", "⏎")
        yield next(name for name, own in ends.items() if end in own), shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with `id` and `document`")
    parser.add_argument("--ids", default="", help="take the rows whose id begins so")
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--skip", type=int, default=0, help="rows to pass over first")
    parser.add_argument("--sample", type=int, default=40, help="the most differences to print")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--language", default="en")
    args = parser.parse_args()

    rows = (json.loads(line) for line in args.data.read_bytes().splitlines())
    texts = [row["document"] for row in rows if str(row["id"]).startswith(args.ids)][args.skip :][: args.rows]
    found = [difference for text in texts for difference in differences(text, args.language)]
    chosen = sorted(random.Random(args.seed).sample(range(len(found)), min(args.sample, len(found))))
    sentences = sum(len(PUNKT.spans(text)) for text in texts)
    print(f"{len(texts)} rows, {sentences} sentences by Punkt, {len(found)} differences, {len(chosen)} shown")
    for number, index in enumerate(chosen, 1):
        print(f"{number:3} only {found[index][0]:9} {found[index][1]}")


if __name__ == "__main__":
    main()
