"""How the stages of gpu_check.py give their figures."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from benchmarks.harness.machine import seconds_of
from benchmarks.harness.table import number

ROUNDS = 3

json_stage: ContextVar[str | None] = ContextVar("stage", default=None)  # if set, figures are also lines of JSON


def record(name: str, values: Sequence[float], **more: Any) -> None:
    """For gpu_check.py's file."""
    if stage := json_stage.get():
        finite = [value if math.isfinite(value) else None for value in values]
        print(json.dumps({"stage": stage, "name": name, "values": finite} | more), flush=True)


def report(name: str, values: Sequence[float], least: float | None = None, most: float | None = None) -> None:
    """The median and range, beside the goal if there is one. Goals are set for an H100."""
    middle, goal = statistics.median(values), dict[str, float]()
    line = f"{name}: {number(middle)}"
    line += f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else " (one run)"
    if least is not None:
        goal = {"least": least, "met": middle >= least}
        line += f"; goal at least {least:g}"
    if most is not None:
        goal = {"most": most, "met": middle <= most}
        line += f"; goal at most {most:g}"
    print(line + ("" if not goal else ": met" if goal["met"] else ": MISSED"), flush=True)
    record(name, values, **goal)


def require_error(name: str, error: float, most: float) -> None:
    """Unlike a missed goal, too large an error fails the stage."""
    print(f"{name}: {error:.1e}, and {most:.1e} is allowed", flush=True)
    record(name, [error], most=most if math.isfinite(most) else None, met=error <= most)
    if not error <= most:
        raise SystemExit(f"{name} is too large")


def in_rounds(*works: Callable[[], Any]) -> list[list[float]]:
    """The seconds of each, in interleaved rounds."""
    rounds = [[seconds_of(work) for work in works] for _ in range(ROUNDS)]
    return [list(times) for times in zip(*rounds, strict=True)]


def ratios(over: Sequence[float], under: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(over, under, strict=True)]
