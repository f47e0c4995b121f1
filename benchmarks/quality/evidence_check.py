"""How often each score finds human-labelled evidence: python -m benchmarks.quality.evidence_check --help"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.harness.intervals import with_intervals
from faithsum_fast import Summarizer
from faithsum_fast.attribution.sources import CITE_SOURCES
from faithsum_fast.methods.tasks import CITE
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.options import Options
from faithsum_fast.summarizer import summarize_variants
from faithsum_fast.text.overlap import Overlap, ranked, words_of


def quality(scores: list[float], evidence: list[int]) -> tuple[float, float]:
    """Whether the top sentence is evidence, and the average precision, both out of 100."""
    hits = np.isin(ranked(scores), evidence)
    return 100.0 * hits[0], 100 * float((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="JSON Lines with `sentences`, `statement` and `evidence`, their indices"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--sources", nargs="+", choices=CITE_SOURCES, default=["heads", "attention"])
    parser.add_argument("--every", type=int, default=1, help="take every n-th row")
    parser.add_argument("--rows", type=int, help="stop after so many of those")
    parser.add_argument("--keep", type=Path, help="write the results here")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_bytes().splitlines()][:: args.every][: args.rows]
    rows = [row | {"summary": row["statement"]} for row in rows]
    variants = [Options.parse(CITE, {"attribution": source}) for source in args.sources]
    results = list(summarize_variants(Summarizer.from_pretrained(args.model, quantize=args.quantize), rows, variants))
    if args.keep:
        args.keep.write_text("".join(json.dumps(each.to_dict()) + "\n" for own in results for each in own))
    scores = {"word overlap": [Overlap(row["sentences"]).scores(words_of(row["statement"])) for row in rows]}
    for source, own in zip(args.sources, zip(*results, strict=True), strict=True):
        scores[source] = [result.scores for result in own]
    found = {name: np.array(list(map(quality, own, (row["evidence"] for row in rows)))) for name, own in scores.items()}
    print(f"{len(rows)} statements\n| Score | Top sentence is evidence, % | Mean average precision |")
    for name, values in found.items():
        print(f"| {name} | {with_intervals(values)} |")
    for name in args.sources:
        print(f"| {name} minus word overlap | {with_intervals(found[name] - found['word overlap'])} |")


if __name__ == "__main__":
    main()
