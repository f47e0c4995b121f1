"""Runs as Markdown tables. A cell gives the median of the rounds and their range."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.harness.ratios import headlines, measured_ratios
from benchmarks.harness.results import Results

FIGURES = {
    "seconds": "",
    "article_seconds": ", whole article",
    "first_token_seconds": ", first token",
    "peak_bytes": ", peak",
    "added_bytes": ", added",
    "weight_bytes": ", weights",
}
TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
Rows = Sequence[dict[str, Any]]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def markdown(runs: Sequence[Results]) -> str:
    lines = ["# Benchmark results", "", "Cells give the median of the rounds and their range.", ""]
    leads = [
        {"Work": each.work, "Against": each.against, "Times as fast": _spread(each.values)} for each in headlines(runs)
    ]
    lines += _table("## Headline", leads)
    lines += _table("## Ratios", [row for index, run in enumerate(runs, 1) for row in _ratio_rows(index, run)])
    for index, run in enumerate(runs, 1):
        lines += [f"## Run {index}: {run.started}", "", *(f"- {fact}" for fact in _facts(run)), ""]
        sides = run.sides()
        for test in dict.fromkeys(test for test, _ in sides):
            rows = [_side_row(run, side, rounds) for (its_test, side), rounds in sides.items() if its_test == test]
            lines += _table(f"### {test}", rows)
        lines += _table("### The probe's trials", list(map(_trial_row, run.probe)))
    return "\n".join(lines)


def _ratio_rows(index: int, run: Results) -> Iterator[dict[str, str]]:
    for ratio, values, missing in measured_ratios(run):
        yield {
            "Test": ratio.test + FIGURES[ratio.figure],
            "Ratio": f"{ratio.over} / {ratio.under}",
            "Value": _spread(values) if values else f"missing: {missing}",
            "Goal": ratio.goal,
            "Met": ("yes" if ratio.met_by(values) else "**no**") if values and ratio.goal else "",
            "Rounds": str(len(values)),
            "Run": str(index),
        }


def _facts(run: Results) -> Iterator[str]:
    machine, options = run.hardware, run.options
    yield (
        f"{machine['gpu'] or machine['processor']}, {machine['threads']} threads, "
        f"{machine['memory_bytes'] / 2**30:.0f} GiB, {machine['kernels']} kernels"
    )
    yield f"{options['model']} in {options['dtype']}, {options['data']}, {options['new_tokens']} tokens a pass"
    yield ", ".join(f"{name} {version}" for name, version in run.versions.items())
    if run.rates:
        matrix, bandwidth = (number(run.best_rate(kind) / 1e9) for kind in ("matrix", "bandwidth"))
        yield f"The floor's rates: {matrix} GFLOP/s and {bandwidth} GB/s"
    yield from (f"Missing: {peer} ({reason})" for peer, reason in run.missing_peers.items())
    yield from run.notes
    yield from (f"**Failed**: `{name}`" for name in run.failures)


def _side_row(run: Results, side: str, rounds: Rows) -> dict[str, str]:
    if missing := rounds[0].get("missing"):
        return {"Side": side, "Time": f"missing: {missing} ({run.missing_peers[missing]})"}

    def each(figure: str) -> list[Any]:
        return [row[figure] for row in rounds if figure in row]

    def rate(figure: str, scale: float = 1) -> str:
        return _spread([row[figure] / row["seconds"] / scale for row in rounds if row.get(figure)])

    floors = [100 * run.floor_seconds(row) / row["seconds"] for row in rounds if "work" in row]
    return {
        "Side": side,
        "Time": _time(each("seconds")),
        "Per": ", ".join(dict.fromkeys(each("unit"))),
        "Count": ", ".join(dict.fromkeys(f"{count:g}" for count in each("count"))),
        "Tokens/s": rate("tokens"),
        "Summary tokens": _spread(each("summary_tokens")),
        "GFLOP/s": rate("flops", 1e9),
        "GB/s": rate("bytes", 1e9),
        "First token": _time(each("first_token_seconds")),
        "Whole article": _time(each("article_seconds")),
        "KL from float32": " ".join(f"{value:.4f}" for value in each("divergence")),
        "Same best token": _share(each("same_best_token")),
        "Weights MiB": _mebibytes(each("weight_bytes")),
        "Peak MiB": _mebibytes(each("peak_bytes")),
        "Added MiB": _mebibytes(each("added_bytes")),
        "Floor, %": _spread(floors),
        "Equal summaries": _share(each("equal_summaries")),
        "Equal tokens": _share(each("equal_tokens")),
        "Error": f"{max(each('error')):.1e}" if each("error") else "",
        "Settings": "; ".join(dict.fromkeys(each("settings"))),
    }


def _trial_row(trial: dict[str, Any]) -> dict[str, str]:
    first = [trial["first_token_seconds"]] if "first_token_seconds" in trial else []
    return {
        "Work": trial["work"],
        "Peer": trial["peer"],
        "Time": _time([trial["seconds"]]),
        "First token": _time(first),
    }


def _spread(values: Sequence[float], unit: str = "") -> str:
    if not values:
        return ""
    middle = f"{number(statistics.median(values))} {unit}".strip()
    return f"{middle} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else middle


def _time(seconds: Sequence[float]) -> str:
    name, size = next((unit for unit in TIME_UNITS if min(seconds, default=0) >= unit[1]), TIME_UNITS[-1])
    return _spread([value / size for value in seconds], name)


def _mebibytes(sizes: Sequence[int]) -> str:
    return f"{max(sizes) / 2**20:,.0f}" if sizes else ""


def _share(counts: Sequence[Sequence[int]]) -> str:
    return f"{sum(equal for equal, _ in counts):,} of {sum(total for _, total in counts):,}" if counts else ""


def _table(heading: str, rows: Sequence[dict[str, str]]) -> list[str]:
    """Columns with nothing in them are left out."""
    if not rows:
        return []
    columns = [name for name in max(rows, key=len) if any(row.get(name) for row in rows)]
    cells = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return [heading, "", *(f"| {' | '.join(line)} |" for line in cells), ""]
