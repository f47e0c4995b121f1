"""How often questions are answered rightly, or rightly refused: python -m benchmarks.quality.questions_check --help"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.shares import share
from faithsum_fast import Summarizer, Summary
from faithsum_fast.methods.answers import is_unanswered
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.ops.products import QUANTIZATIONS

TARGET = 0.8


def holds(text: str, answers: Sequence[str]) -> bool:
    """Whether the text has one of the answers, not as a part of a longer word or number."""
    for answer in answers:
        before, after = (r"\d" if end.isdigit() else r"[^\W\d]" for end in (answer[0], answer[-1]))
        if re.search(rf"(?<!{before}){re.escape(answer)}(?!{after})", text, re.IGNORECASE):
            return True
    return False


def marks(row: dict[str, Any], result: Summary) -> dict[str, bool]:
    """A citation is right if a sentence that holds the answer cites one of the evidence sentences."""
    if not row["answers"]:
        return {"Unanswerable: refused": is_unanswered(result)}
    citations = [] if is_unanswered(result) else result.citations or []
    right = [each["sources"] for each in citations if holds(str(result)[slice(*each["span"])], row["answers"])]
    cited = [[result.sentence(index) in row["evidence"] for index in sources] for sources in right]
    return {
        "Answerable: answered": not is_unanswered(result),
        "Answerable: right": bool(right),
        "Answerable: right, with a right citation": any(map(any, cited)),
        "Answerable: right, with a right first citation": any(any(each[:1]) for each in cited),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fields = "`document`, `question`, the accepted `answers` (none if it is unanswerable) and the `evidence` sentences"
    parser.add_argument("data", type=Path, help=f"JSON Lines with {fields}")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", choices=QUANTIZATIONS, default="int8")
    parser.add_argument("--method")
    parser.add_argument("--memory")
    parser.add_argument("--keep", type=Path, help="write the results here")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_bytes().splitlines()]
    summarizer = Summarizer.from_pretrained(args.model, quantize=args.quantize)
    results, table = [], dict[str, list[bool]]()
    for row, result in zip(rows, summarizer.summarize(rows, args.method, memory=args.memory), strict=True):
        if result.error is not None:
            sys.exit(f"{result.id}: {result.error}")
        results.append(result)
        for name, hit in (own := marks(row, result)).items():
            table.setdefault(name, []).append(hit)
        print("ok  " if all(own.values()) else "MISS", row["question"], result.summary, row["answers"], flush=True)
    if args.keep:
        args.keep.write_text("".join(json.dumps(each.to_dict()) + "\n" for each in results))
    print("| Questions | Count | % (95% interval) |")
    for name, hits in table.items():
        print(f"| {name} | {share(hits)} |")
    targets = ("Unanswerable: refused", "Answerable: right, with a right citation")
    if low := [name for name in targets if name in table and sum(table[name]) < TARGET * len(table[name])]:
        sys.exit(f"under {TARGET:.0%}: {'; '.join(low)}")


if __name__ == "__main__":
    main()
