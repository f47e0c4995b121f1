"""The record that `faithsum evaluate` writes, and how it reads on a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Values
from faithsum_fast.evaluation.scoring import Evaluator, corpus_values

FORMAT = 1  # see docs/evaluation.md
FAILURES_SHOWN = 10


def report_of(evaluator: Evaluator, ids: Sequence[Any], outcomes: Sequence[Values | FaithsumError]) -> dict[str, Any]:
    scored = [outcome for outcome in outcomes if not isinstance(outcome, FaithsumError)]
    rows = [
        {"id": name, "values": None, "error": str(outcome)}
        if isinstance(outcome, FaithsumError)
        else {"id": name, "values": outcome, "error": None}
        for name, outcome in zip(ids, outcomes, strict=True)
    ]
    return {
        "format": FORMAT,
        "settings": {"metrics": evaluator.metrics, "stem": evaluator.options.stem, "dtype": evaluator.options.dtype},
        "models": evaluator.models,
        "notes": evaluator.notes,
        "scored": len(scored),
        "failed": len(rows) - len(scored),
        "corpus": corpus_values(scored),
        "rows": rows,
    }


def as_table(report: dict[str, Any]) -> str:
    width = max(map(len, report["corpus"]))
    lines = [f"{name:<{width}} {value:8.2f}" for name, value in report["corpus"].items()]
    lines += ["", f"Rows: {report['scored']} scored" + f", {report['failed']} failed" * bool(report["failed"])]
    if "rouge" in report["settings"]["metrics"]:
        lines.append(f"rouge: {'with' if report['settings']['stem'] else 'without'} stemming")
    lines += [f"{metric}: {model}" for metric, model in report["models"].items()]
    return "\n".join(lines + [f"Note: {note}" for note in report["notes"]])


def failures(report: dict[str, Any]) -> Iterator[str]:
    """A line for each distinct error, with the first row that had it."""
    struck = defaultdict(list)
    for row in report["rows"]:
        if row["error"] is not None:
            struck[row["error"]].append(row["id"])
    causes = list(struck.items())
    for error, (first, *others) in causes[:FAILURES_SHOWN]:
        yield f"row {first}{f' and {len(others)} more' * bool(others)}: {error}"
    if rest := sum(len(ids) for _, ids in causes[FAILURES_SHOWN:]):
        yield f"{rest} more rows failed"
