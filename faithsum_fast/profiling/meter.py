"""Time and peak memory, phase by phase: of the CUDA allocator, or else of the process's resident set on Linux."""

import re
import time
from contextlib import suppress
from pathlib import Path

import torch

from faithsum_fast.kvcache.budget import resident_bytes


def resident_peak(process: int | str = "self") -> int:
    """In bytes; 0 where the system does not say."""
    with suppress(OSError):
        if found := re.search(r"^VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text(), re.M):
            return 1024 * int(found[1])
    return 0


def reset_resident_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class Meter:
    """Owns the seconds and the peak bytes of each named phase."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.phases: dict[str, dict[str, float]] = {}
        self._phase: str | None = None
        self._since = 0.0

    def held(self) -> int:
        return torch.cuda.memory_allocated() if self._on_gpu else resident_bytes()

    def enter(self, phase: str | None) -> None:
        """Ends the current phase and starts this one. A phase that is entered again adds to its earlier time."""
        if phase == self._phase:
            return
        if self._on_gpu:
            wait_for_device()
        if self._phase is not None:
            own = self.phases.setdefault(self._phase, {"seconds": 0.0, "peak_bytes": 0})
            peak = torch.cuda.max_memory_allocated() if self._on_gpu else resident_peak()
            own["seconds"] += time.perf_counter() - self._since
            own["peak_bytes"] = max(own["peak_bytes"], peak)
        (torch.cuda.reset_peak_memory_stats if self._on_gpu else reset_resident_peak)()
        self._phase, self._since = phase, time.perf_counter()
