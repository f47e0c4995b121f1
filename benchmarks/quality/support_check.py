"""How well a summary's lowest support tells faithful from unfaithful.

python -m benchmarks.quality.support_check --help
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness.intervals import RESAMPLES
from faithsum_fast import Summarizer
from faithsum_fast.methods.settings import DEFAULT_CHECKER
from faithsum_fast.results.summary import SUPPORTED


def is_for_tuning(row: dict[str, str]) -> bool:
    """A quarter of the CLIFF and QAGS documents, each with all its summaries."""
    return row["source"] != "faithbench" and zlib.crc32(row["document"].encode()) % 4 == 0


def balanced_accuracy(labels: np.ndarray, lowest: np.ndarray) -> float:
    return 50 * float((lowest[labels == 1] >= SUPPORTED).mean() + (lowest[labels == 0] < SUPPORTED).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="JSON Lines with `document`, `summary`, `source` and `label`, 1 if true"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it finds the citations")
    parser.add_argument("--checker", default=DEFAULT_CHECKER)
    parser.add_argument("--tuning", action="store_true", help="take the rows for tuning, and not the others")
    parser.add_argument("--keep", type=Path, help="write the results here, after those of a stopped run")
    args = parser.parse_args()

    rows = [row for row in map(json.loads, args.data.read_bytes().splitlines()) if is_for_tuning(row) == args.tuning]
    with (args.keep or Path(os.devnull)).open("a+") as kept:
        kept.seek(0)
        results = [json.loads(line) for line in kept]
        for result in Summarizer.from_pretrained(args.model).cite(
            rows[len(results) :], check=True, checker=args.checker
        ):
            results.append(result.to_dict())
            print(json.dumps(results[-1]), file=kept, flush=True)
    lowest = np.array([min(citation["support"] for citation in result["citations"]) for result in results])
    labels, sources = (np.array([row[name] for row in rows]) for name in ("label", "source"))
    groups = {"CLIFF and QAGS": sources != "faithbench"} | {name: sources == name for name in sorted(set(sources))}
    print("| Rows | Count | Balanced accuracy | AUC |")
    for name, chosen in groups.items():
        own = np.flatnonzero(chosen)
        resampled = np.random.default_rng(0).choice(own, (RESAMPLES, len(own)))
        low, high = np.nanpercentile([balanced_accuracy(labels[each], lowest[each]) for each in resampled], [2.5, 97.5])
        accuracy, area = balanced_accuracy(labels[own], lowest[own]), 100 * roc_auc_score(labels[own], lowest[own])
        print(f"| {name} | {len(own)} | {accuracy:.1f} ({low:.1f} to {high:.1f}) | {area:.1f} |")


if __name__ == "__main__":
    main()
