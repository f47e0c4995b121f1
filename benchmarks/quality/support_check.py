"""How well a summary's lowest support tells faithful from unfaithful.

python -m benchmarks.quality.support_check --help
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from benchmarks.harness.intervals import RESAMPLES
from benchmarks.quality.support_data import PAIRS, Row, parser_for, rows_of, verdicts_on
from faithsum_fast.results.claims import UNSURE
from faithsum_fast.results.summary import SUPPORTED


def balanced_accuracy(labels: np.ndarray, lowest: np.ndarray) -> float:
    return 50 * float((lowest[labels == 1] >= SUPPORTED).mean() + (lowest[labels == 0] < SUPPORTED).mean())


def resampled_accuracy(
    rows: list[Row], labels: np.ndarray, lowest: np.ndarray, own: np.ndarray, seed: int
) -> np.ndarray:
    """Documents are resampled, each with all its summaries."""
    documents: dict[str, list[int]] = {}
    for index in own:
        documents.setdefault(rows[index]["document"], []).append(index)
    groups = list(documents.values())
    draws = np.random.default_rng(seed).integers(len(groups), size=(RESAMPLES, len(groups)))
    chosen = (np.concatenate([groups[index] for index in draw]) for draw in draws)
    return np.array([balanced_accuracy(labels[each], lowest[each]) for each in chosen])


def share(hits: np.ndarray) -> str:
    if not len(hits):
        return "none"
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return f"{hits.sum()} of {len(hits)}, {100 * hits.mean():.0f}% ({100 * low:.0f} to {100 * high:.0f})"


def is_unsure(supports: ArrayLike) -> np.ndarray:
    return np.digitize(np.asarray(supports, float), UNSURE) == 1


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tuning", action="store_true", help="take the rows for tuning, and not the others")
    args = parser.parse_args()

    results = verdicts_on(rows := rows_of(args, args.tuning), args)
    lowest = np.array([min(result["support"]) for result in results])
    labels, sources = (np.array([row[name] for row in rows]) for name in ("label", "source"))
    figures = {}
    for seed, name in enumerate(sorted(set(sources))):
        own = np.flatnonzero(sources == name)
        accuracy, area = balanced_accuracy(labels[own], lowest[own]), 100 * roc_auc_score(labels[own], lowest[own])
        figures[name] = np.array([len(own), accuracy, area, *resampled_accuracy(rows, labels, lowest, own, seed)])
    if main_sets := [name for name in figures if name not in ("faithbench", PAIRS)]:
        figures["mean of CLIFF and QAGS"] = np.mean([figures[name] for name in main_sets], 0)
        figures["mean of CLIFF and QAGS"][0] *= len(main_sets)
    print("| Rows | Count | Balanced accuracy | AUC |")
    for name, (count, accuracy, area, *resampled) in figures.items():
        low, high = np.nanpercentile(resampled, [2.5, 97.5])
        print(f"| {name} | {count:.0f} | {accuracy:.1f} ({low:.1f} to {high:.1f}) | {area:.1f} |")

    print("\n| Kind of pair | True ones that pass | False ones caught |")
    kinds, right = np.array([row.get("kind", "") for row in rows]), (lowest >= SUPPORTED) == labels
    for kind in ("", *sorted(set(kinds) - {""})):
        chosen = (sources == PAIRS) & ((kinds == kind) | (not kind))
        print(f"| {kind or 'all'} | {share(right[chosen & (labels == 1)])} | {share(right[chosen & (labels == 0)])} |")

    print("\n| Worst sentence, in CLIFF and QAGS | Faithful summaries |")
    for band, name in enumerate(("unsupported", "unsure", "supported")):
        print(f"| {name} | {share(labels[np.isin(sources, main_sets) & (np.digitize(lowest, UNSURE) == band)])} |")

    print("\n| Rows | Sentences called unsure | Summaries whose worst sentence is |")
    for name, chosen in [("CLIFF and QAGS", main_sets), ("faithbench", ["faithbench"]), (PAIRS, [PAIRS])]:
        own = np.flatnonzero(np.isin(sources, chosen))
        sentences = [support for index in own for support in results[index]["support"]]
        print(f"| {name} | {share(is_unsure(sentences))} | {share(is_unsure(lowest[own]))} |")
    seconds = sum(result["seconds"] for result in results) / sum(len(result["support"]) for result in results)
    print(f"\nThe checker took {seconds:.2f} CPU seconds a sentence.")


if __name__ == "__main__":
    main()
