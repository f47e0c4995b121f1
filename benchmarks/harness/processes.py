"""Runs another program to its end, and measures it."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from faithsum_fast.profiling.meter import resident_peak


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def run_process(command: Sequence[object]) -> Finished:
    """The peak resident set is polled, since a child's rusage starts from its parent's peak."""
    peak, words = 0, [str(word) for word in command]
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as waiter:
        start = time.perf_counter()
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child:
            ended = waiter.submit(child.wait)
            while not ended.done():
                peak = max(peak, resident_peak(child.pid))
                wait([ended], 0.2)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read().decode(errors="replace")
    if child.returncode:
        raise RuntimeError(f"{Path(words[0]).name} ended with status {child.returncode}:\n{output[-2000:]}")
    return Finished(output, seconds, peak)
