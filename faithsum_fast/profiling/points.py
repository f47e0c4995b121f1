"""Every point of a profile, each measured in its own process under the cap, or estimated."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

from faithsum_fast.methods.table import METHODS
from faithsum_fast.profiling.estimate import Estimator
from faithsum_fast.profiling.plan import OURS, REFERENCE, Plan

WATCH_SECONDS = 0.02

Point = dict[str, Any]


def estimated(plan: Plan, estimator: Estimator, methods: Sequence[str], lengths: Sequence[int]) -> Iterator[Point]:
    for method, length in product(methods, lengths):
        sizes = estimator.components(method, length)
        outcome = "estimated" if plan.cap is None else "fits" if sum(sizes.values()) <= plan.cap else "does not fit"
        found = {"outcome": outcome, "peak_bytes": sum(sizes.values()), "components": sizes}
        yield _named("estimate", OURS, method, length) | (
            found if length <= estimator.most_tokens else {"outcome": "past the context"}
        )


def measured(
    plan: Plan,
    most_tokens: int,
    methods: Sequence[str],
    lengths: Sequence[int],
    reference: bool,
    snapshots: Path | None,
) -> Iterator[Point]:
    """`lengths` must be ascending: after a side has run out of memory, its longer documents are not tried."""
    for side, method in product((OURS, REFERENCE)[: 1 + reference], methods):
        ran_out = False
        for length in lengths:
            snapshot = snapshots and str(snapshots / f"{side}_{method}_{length}.pickle")
            if length > most_tokens:
                found: Point = {"outcome": "past the context"}
            elif side == REFERENCE and METHODS[method].repairs:
                found = {"outcome": "no such method"}
            elif ran_out:
                found = {"outcome": "not tried"}
            else:
                found = _in_own_process(plan, side=side, method=method, length=length, snapshot=snapshot)
            ran_out |= found["outcome"] == "out of memory"
            yield _named("measurement", side, method, length) | found


def _named(kind: str, side: str, method: str, length: int) -> Point:
    return {"kind": kind, "side": side, "method": method, "tokens": length}


def _in_own_process(plan: Plan, **task: Any) -> Point:
    """On the CPU the cap is on resident memory, which no rlimit enforces, so we poll the process and kill it."""
    with TemporaryFile() as given, TemporaryFile() as out, TemporaryFile() as errors:
        given.write(json.dumps({"plan": asdict(plan), **task}).encode())
        given.seek(0)
        command = [sys.executable, "-m", f"{__package__}.point"]
        with subprocess.Popen(command, stdin=given, stdout=out, stderr=errors) as child:
            watched, cap = psutil.Process(child.pid), None if plan.on_gpu else plan.cap
            try:
                while child.poll() is None and not (cap and watched.memory_info().rss > cap):
                    time.sleep(WATCH_SECONDS)
            finally:
                child.kill()
        if child.returncode == -signal.SIGKILL:  # by us, or by the system for the same reason
            return {"outcome": "out of memory"}
        stream = errors if child.returncode else out
        stream.seek(0)
        last = stream.read().decode(errors="replace").strip().rpartition("\n")[2]
    return {"outcome": "failed", "reason": last} if child.returncode else json.loads(last)
