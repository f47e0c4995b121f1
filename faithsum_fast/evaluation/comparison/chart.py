"""The differences from the baseline, a panel for each measure, in colours that read on light and dark pages."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from faithsum_fast.evaluation.comparison.bootstrap import excludes_zero
from faithsum_fast.evaluation.comparison.table import COLUMNS_AT_ONCE, measures_of, models_of
from faithsum_fast.evaluation.comparison.variants import LEAD
from faithsum_fast.results.terminal import printable

INK, CLEAR = "#757e89", "#2f81f7"
LEAD_STRETCH = 2  # lead-3 often lies far from the rest, so it may widen a panel by at most this factor
STYLE: Any = {"svg.hashsalt": "chart", "text.parse_math": False, "text.color": INK}


def as_svg(report: dict[str, Any]) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(STYLE):  # with a fixed salt and no date, the same figures give the same file
        _figure(report).savefig(text, format="svg", transparent=True, metadata={"Date": None})
    return text.getvalue().rstrip()


def _figure(report: dict[str, Any]) -> Figure:
    names, variants = measures_of(report), [each for each in report["variants"] if each["differences"]]
    across, down = min(len(names), COLUMNS_AT_ONCE), -(-len(names) // COLUMNS_AT_ONCE)
    labels = [_one_line(each["label"]) for each in variants]
    title = f"Difference from {report['baseline']}, with {report['bootstrap']['confidence']}% intervals"
    size = (
        max(8, 0.11 * len(title), max(2.8, 0.085 * max(map(len, labels))) + 1.9 * across),
        0.9 + down * (0.8 + 0.25 * len(variants)),
    )
    figure = Figure(figsize=size, layout="constrained")
    figure.get_layout_engine().set(wspace=0.06, hspace=0.06)  # type: ignore[union-attr, call-arg]
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for axes, name in zip(panels, names, strict=False):
        _panel(axes, name, variants)
    for axes in panels[len(names) :]:
        axes.remove()
    panels[0].set_yticks(range(len(variants)), labels)
    panels[0].set_ylim(len(variants) - 0.5, -0.5)
    figure.suptitle(_one_line(title), fontweight="bold")
    models = models_of(report)
    writers = f"{models[0] if len(models) == 1 else f'{len(models)} models'} in {report['settings']['dtype']}; "
    figure.supxlabel(
        "Filled and blue where the interval excludes 0; an arrow stands for a value off the scale.\n"
        + _one_line(f"{writers if models else ''}{report['articles']} articles of {report['data']}"),
        fontsize=9,
        parse_math=False,  # a file's name may hold dollar signs
    )
    return figure


def _one_line(text: str) -> str:
    """XML allows neither control characters nor lone surrogates."""
    return printable(" ".join(text.split())).encode(errors="backslashreplace").decode()


def _panel(axes: Axes, name: str, variants: Sequence[dict[str, Any]]) -> None:
    left, right = _extent(name, variants)
    near = _extent(name, [each for each in variants if each["name"] != LEAD])
    if 0 < LEAD_STRETCH * (near[1] - near[0]) < right - left:
        left, right = near
    margin = 0.1 * (right - left) or 1
    for row, variant in enumerate(variants):
        estimate = variant["differences"][name]
        value, clear = estimate["value"], excludes_zero(estimate)
        colour = CLEAR if clear else INK
        if left <= value <= right:
            axes.plot([estimate["low"], estimate["high"]], [row, row], color=colour, linewidth=1.5)
            axes.plot(value, row, "o", color=colour, markerfacecolor=colour if clear else "none")
        else:
            text = f"{value:+.2f} →" if value > 0 else f"← {value:+.2f}"
            edge, side = (right + margin, "right") if value > 0 else (left - margin, "left")
            axes.text(edge, row, text, color=colour, fontsize=9, ha=side, va="center")
    axes.axvline(0, color=INK, linewidth=1, linestyle=":")
    axes.grid(axis="y", color=INK, alpha=0.15)
    axes.set_xlim(left - margin, right + margin)
    axes.set_title(name, fontsize=10, fontweight="bold")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.tick_params(colors=INK, length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def _extent(name: str, variants: Sequence[dict[str, Any]]) -> tuple[float, float]:
    ends = [0.0, *(end for each in variants for end in each["differences"][name].values())]
    return min(ends), max(ends)
