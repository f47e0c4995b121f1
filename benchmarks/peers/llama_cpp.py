"""Runs llama.cpp's own benchmark programs and reads their clocks, which leave out loading the model."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness.machine import resident_peak

BATCHED, LOOKUP = "llama-batched-bench", "llama-lookup"
PROBE_TOKENS = 8


class Timing(NamedTuple):
    prefill: float  # seconds a prompt
    decoding: float  # seconds a token, over all streams
    batch_size: int
    flash: str  # `on` or `off`
    peak_bytes: int

    def seconds(self, new_tokens: int) -> float:
        return self.prefill + new_tokens * self.decoding

    def book(self, figures: dict[str, Any], seconds: float, settings: str) -> None:
        """Puts the program's own clock and memory in place of this process's."""
        figures.update(seconds=seconds, settings=f"{settings}, flash attention {self.flash}")
        figures.pop("added_bytes", None)
        figures.pop("peak_bytes", None)
        if self.peak_bytes and not torch.cuda.is_available():  # on a GPU the column means the device's memory
            figures["peak_bytes"] = self.peak_bytes


def program(given: Path, name: str) -> Path:
    """`given` is the folder of llama.cpp's programs, or any one of them."""
    return ((given if given.is_dir() else given.parent) / name).absolute()


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    gguf: Path
    threads: int
    on_gpu: bool
    flash: Sequence[str] = ("on", "off")  # the settings of flash attention to try
    more_arguments: Sequence[str] = ()

    def version(self) -> str:
        output, _ = _run([str(program(self.programs, BATCHED)), "--version"])
        return found[1] if (found := re.search(r"version: (.+)", output)) else "unknown"

    def probe(self, prompt_tokens: int, batch_sizes: Sequence[int]) -> list[Timing]:
        """A few steps at every setting. The streams copy one prompt's cache, which saves most of the prefill."""
        timings = []
        for flash in self.flash:
            rows = self._batched(prompt_tokens, PROBE_TOKENS, batch_sizes, flash, shared=True)
            prefill = min(row.prefill for row in rows)  # the same work each time, so noise must not pick the batch
            timings += [row._replace(prefill=prefill) for row in rows]
        return timings

    def batch(self, prompt_tokens: int, new_tokens: int, batch_size: int, flash: str) -> Timing:
        """One batch of prompts of that length. The program draws its own tokens and does not sample."""
        (timing,) = self._batched(prompt_tokens, new_tokens, [batch_size], flash, shared=False)
        return timing

    def lookup(self, prompt: str, prompt_tokens: int, new_tokens: int, draft: int, flash: str) -> Timing:
        """Greedy decoding of a real prompt, guessing up to `draft` tokens a step from it."""
        context = prompt_tokens + new_tokens + draft + 16
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "prompt")).write_bytes(prompt.encode())  # --file would drop the last newline
            reading = "--binary-file", path, "--no-escape", "-c", context, "-b", max(context, 2048)
            writing = "-n", new_tokens, "--temp", 0, "--top-k", 1, "--ignore-eos", "--spec-draft-n-max", draft
            output, peak = self._call(LOOKUP, flash, *reading, *writing)
        clocks = re.findall(r"(?:en|de)coded +(\d+) tokens in +([\d.]+) seconds", output)[-2:]
        if len(clocks) != 2 or abs(int(clocks[0][0]) - prompt_tokens) > max(1, prompt_tokens // 100):
            raise RuntimeError(f"{LOOKUP} did not time a prompt of {prompt_tokens} tokens:\n{output[-2000:]}")
        (_, prefill), (written, decoding) = clocks
        return Timing(float(prefill), float(decoding) / (int(written) - 1), 1, flash, peak)  # prefill gave the first

    def _batched(self, prompt: int, new: int, sizes: Sequence[int], flash: str, shared: bool) -> list[Timing]:
        counts = "-npp", prompt, "-ntg", new, "-npl", ",".join(map(str, sizes)), "-c", max(sizes) * (prompt + new)
        output, peak = self._call(BATCHED, flash, *counts, "--output-format", "jsonl", *["-pps"] * shared)
        rows = [json.loads(row) for row in re.findall(r'\{"n_kv_max".*\}', output)]
        if [row["pl"] for row in rows] != list(sizes):
            raise RuntimeError(f"{BATCHED} did not time the batch sizes {sizes}:\n{output[-2000:]}")
        return [
            Timing(row["t_pp"] / (1 if shared else size), row["t_tg"] / (size * new), size, flash, peak)
            for size, row in zip(sizes, rows, strict=True)
        ]

    def _call(self, name: str, flash: str, *arguments: Any) -> tuple[str, int]:
        common = "-m", self.gguf, "-t", self.threads, "-tb", self.threads, "-ngl", 999 * self.on_gpu, "-fa", flash
        return _run([str(part) for part in (program(self.programs, name), *common, *arguments, *self.more_arguments)])


def _run(command: list[str]) -> tuple[str, int]:
    """Its output and its peak resident set. That is polled, since a child's rusage starts from its parent's peak."""
    peak = 0
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as child:
        while child.returncode is None:
            peak = max(peak, resident_peak(child.pid))
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if child.returncode:
        raise RuntimeError(f"{Path(command[0]).name} ended with status {child.returncode}:\n{output[-2000:]}")
    return output, peak
