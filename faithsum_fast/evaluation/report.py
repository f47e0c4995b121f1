"""The record that `faithsum evaluate` writes, and how it reads on a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Values
from faithsum_fast.evaluation.scoring import Evaluator, corpus_values

FORMAT = 1  # see docs/evaluation.md
FAILURES_SHOWN = 10
SEVERAL = "the rows come from several methods or systems, so read each group's values; the file's `corpus` pools them"


def report_of(
    evaluator: Evaluator,
    ids: Sequence[Any],
    outcomes: Sequence[Values | FaithsumError],
    notes: Sequence[str],
    groups: Mapping[str, Sequence[int]],
) -> dict[str, Any]:
    """`groups` holds the numbers of scored rows."""
    scored = {number: each for number, each in enumerate(outcomes) if not isinstance(each, FaithsumError)}
    apart = [
        {"label": label, "rows": list(numbers), "corpus": corpus_values([scored[number] for number in numbers])}
        for label, numbers in groups.items()
        if len(groups) > 1
    ]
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
        "notes": [*notes, *[SEVERAL] * bool(apart)],
        "scored": len(scored),
        "failed": len(rows) - len(scored),
        "corpus": corpus_values(list(scored.values())),
        **({"groups": apart} if apart else {}),
        "rows": rows,
    }


def as_table(report: dict[str, Any]) -> str:
    width = max(map(len, report["corpus"]))
    groups = dict(enumerate(report.get("groups", ()), 1))
    columns = [group["corpus"] for group in groups.values()] or [report["corpus"]]
    lines = [" " * width + "".join(f" {f'({number})':>8}" for number in groups)] * bool(groups)
    lines += [f"{name:<{width}}" + "".join(f" {each[name]:8.2f}" for each in columns) for name in report["corpus"]]
    lines += ["", f"Rows: {report['scored']} scored" + f", {report['failed']} failed" * bool(report["failed"])]
    lines += [f"({number}) {group['label']}: {len(group['rows'])} scored" for number, group in groups.items()]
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
