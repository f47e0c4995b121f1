"""The lead over each peer as a bar chart, in colours that read on a light page and on a dark one."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.ratios import headlines
from benchmarks.harness.results import Results
from benchmarks.harness.table import number

INK, BAR, SLOWER_BAR = "#757e89", "#2f81f7", "#d9822b"


def draw(runs: Sequence[Results], path: Path) -> bool:
    """False if the runs hold no ratio to draw."""
    if found := headlines(runs):
        caption = dict.fromkeys(line for each in found for line in _setting(each.run).splitlines())
        draw_bars({f"{each.work}\nagainst {each.against}": each.values for each in found}, "\n".join(caption), path)
    return bool(found)


def draw_bars(bars: Mapping[str, Sequence[float]], caption: str, path: Path) -> None:
    """Each bar is a label, and its ratio in every round."""
    figure = Figure(figsize=(8.6, 1.2 + 0.5 * len(bars)), layout="constrained")
    axes = figure.subplots()
    every = [1.0, *(value for values in bars.values() for value in values)]
    left, right = min(every), max(2, *every)
    for row, values in enumerate(bars.values()):
        middle = statistics.median(values)
        axes.barh(row, middle - 1, left=1, height=0.6, color=BAR if middle >= 1 else SLOWER_BAR)
        axes.plot([min(values), max(values)], [row, row], color=INK, marker="|", linewidth=1.5)
        label_at = max(1, *values) * (right / left) ** 0.02
        axes.text(label_at, row, f"{number(middle)}×", color=INK, fontsize=11, fontweight="bold", va="center")
    axes.axvline(1, color=INK, linewidth=1, linestyle=":")
    axes.set_xscale("log")  # so that a lead of 1.5 is still seen beside one of 15
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000) if left <= tick <= right]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(0.97 * left, right * (right / left) ** 0.17), ylim=(len(bars) - 0.5, -0.5))
    axes.set_yticks(range(len(bars)), list(bars))
    axes.tick_params(colors=INK, length=0, labelsize=10, pad=6)
    axes.spines[:].set_visible(False)
    figure.suptitle("Times as fast as the peer: median and range, on a log scale", color=INK, fontweight="bold")
    figure.supxlabel(caption, color=INK, fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": "chart"}):  # the same figures give the same file
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _setting(run: Results) -> str:
    machine = run.hardware["gpu"] or f"{run.hardware['processor']}, {run.hardware['threads']} threads"
    peers = {"reference_dtype": "transformers", "tuned_dtype": "batched transformers"}
    others = ", ".join(f"{peer} in {run.options[option]}" for option, peer in peers.items() if run.options.get(option))
    return f"{machine}; ours in {run.options['dtype']} unless a mode is named\n{others}".strip()
