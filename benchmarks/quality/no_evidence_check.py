"""How often a statement gets no sources: python -m benchmarks.quality.no_evidence_check --help"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness.shares import share
from faithsum_fast import Summarizer
from faithsum_fast.ops.products import QUANTIZATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fields = "`sentences` and `statement`. One with no `kind` is also cited against another document"
    parser.add_argument("data", type=Path, nargs="+", help=f"JSON Lines with {fields}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--memory")
    parser.add_argument("--every", type=int, default=2, help="take every n-th document")
    parser.add_argument("--first", type=int, default=1, help="the thresholds were chosen on the even-numbered ones")
    args = parser.parse_args()

    rows = [json.loads(line) for path in args.data for line in path.read_bytes().splitlines()]
    documents = list(dict.fromkeys(tuple(row["sentences"]) for row in rows))[args.first :: args.every]
    asked = []
    for own, other in zip(documents, documents[1:] + documents[:1], strict=True):
        statements = [(row.get("kind", "its own document"), row) for row in rows if tuple(row["sentences"]) == own]
        statements += [("another document", r) for r in rows if tuple(r["sentences"]) == other and "kind" not in r]
        asked += [{"sentences": list(own), "summary": row["statement"], "kind": kind} for kind, row in statements]
    table = dict[str, list[bool]]()
    for result in Summarizer.from_pretrained(args.model, quantize=args.quantize).cite(asked, memory=args.memory):
        if result.error is not None:
            sys.exit(f"{result.id}: {result.error}")
        table.setdefault(result.input["kind"], []).extend(not each["sources"] for each in result.citations or ())
    print("| Sentences | With no sources | % (95% interval) |")
    for kind, hits in sorted(table.items()):
        print(f"| {kind} | {share(hits)} |")


if __name__ == "__main__":
    main()
