"""How the stages of gpu_check.py print their figures."""

import statistics
from collections.abc import Sequence

from benchmarks.harness.table import number

ROUNDS = 3


def report(name: str, values: Sequence[float], least: float | None = None, most: float | None = None) -> None:
    """The median and range, beside the goal if there is one. Goals are set for an H100."""
    middle = statistics.median(values)
    line = f"{name}: {number(middle)} ({number(min(values))} to {number(max(values))})"
    if least is not None:
        line += f"; goal at least {least:g}: {'met' if middle >= least else 'MISSED'}"
    if most is not None:
        line += f"; goal at most {most:g}: {'met' if middle <= most else 'MISSED'}"
    print(line, flush=True)


def ratios(over: Sequence[float], under: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(over, under, strict=True)]
