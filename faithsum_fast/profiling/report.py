"""A profile as tables and as a chart."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from faithsum_fast.kvcache.budget import format_size
from faithsum_fast.results.markdown import code_span
from faithsum_fast.results.terminal import printable

FORMAT = 1  # of profile.json; see docs/memory.md
INK = "#757e89"


def as_markdown(report: dict[str, Any]) -> str:
    points, plan = report["points"], report["settings"]
    weights = "random weights" if plan["random_weights"] and report["kind"] == "measurement" else "weights"
    cap = "" if plan["cap"] is None else f", under a cap of {format_size(plan['cap'])}"
    title = "Estimated, not measured" if report["kind"] == "estimate" else f"Measured on {report['hardware']}"
    parts = [f"{title}: {code_span(plan['model'])}, {weights} in {plan['dtype']} on {plan['device']}{cap}."]
    components = list(dict.fromkeys(name for point in points for name in point.get("components", ())))
    rows = [["side", "method", "tokens", "outcome", "seconds", "peak", *components]]
    phases = [["side", "method", "tokens", "phase", "seconds", "peak"]]
    for point in points:
        named, sizes = [point["side"], point["method"], f"{point['tokens']:,}"], point.get("components", {})
        rows.append([*named, point["outcome"], *_figures(point), *(_size(sizes.get(name)) for name in components)])
        phases += [[*named, name, *_figures(phase)] for name, phase in point.get("phases", {}).items()]
    parts += [_table(table) for table in (rows, phases) if table[1:]]
    parts += [f"{p['side']}, {p['method']}, {p['tokens']:,} tokens: {p['reason']}" for p in points if "reason" in p]
    parts += [
        f"With {method}, documents of up to about {most:,} tokens fit." for method, most in report["longest"].items()
    ]
    return printable("\n\n".join(parts))


def _size(size: float | None) -> str:
    return "" if size is None else format_size(size)


def _figures(point: dict[str, Any]) -> list[str]:
    return [f"{point['seconds']:.2f}" if "seconds" in point else "", _size(point.get("peak_bytes"))]


def _table(rows: Sequence[Sequence[str]]) -> str:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [[cell.rjust(width) for cell, width in zip(row, widths, strict=True)] for row in zip(*columns, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    plan, is_estimate = report["settings"], report["kind"] == "estimate"
    figure = Figure(figsize=(6.5 if is_estimate else 10, 4), layout="constrained")
    memory, *time = figure.subplots(1, 1 if is_estimate else 2, squeeze=False)[0]
    for (side, method), group in groupby(report["points"], lambda point: (point["side"], point["method"])):
        points = list(group)
        done = [point for point in points if "peak_bytes" in point]
        lengths, label = [point["tokens"] for point in done], f"{side}, {method}"
        (line,) = memory.plot(
            lengths, [p["peak_bytes"] / 2**30 for p in done], "o--" if is_estimate else "o-", label=label
        )
        for axes in time:
            axes.plot(lengths, [point["seconds"] for point in done], "o-", color=line.get_color())
        for point in (point for point in points if point["outcome"] == "out of memory"):
            at = point["tokens"], plan["cap"] / 2**30
            memory.plot(*at, "x", color=line.get_color(), markersize=10, label=f"{label}: out of memory")
    if plan["cap"]:
        memory.axhline(plan["cap"] / 2**30, color=INK, linestyle=":", label="cap")
    for axes, name in zip((memory, *time), ("Peak memory, GiB", "Seconds"), strict=False):
        axes.set_title(f"{name} ({'estimated' if is_estimate else 'measured'})", color=INK)
        axes.set_xlabel("Tokens in the document", color=INK)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.tick_params(colors=INK)
        axes.spines[:].set_color(INK)
    memory.legend(labelcolor=INK, frameon=False)
    figure.suptitle(f"{plan['model']} in {plan['dtype']} on {plan['device']}", color=INK, parse_math=False)
    figure.savefig(path, transparent=True, metadata={"Date": None})
