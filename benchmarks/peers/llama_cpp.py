"""Runs llama.cpp's own programs and reads their clocks, which leave out loading the model."""

import json
import re
import shlex
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from benchmarks.harness.probe import Choices
from benchmarks.harness.processes import run_process
from benchmarks.peers.base import ALONE, BATCH, Peer, Prompt, Timing

BATCHED, LOOKUP = "llama-batched-bench", "llama-lookup"
PROBE_TOKENS = 8
CONTEXT = 4096  # for logits


def program(given: Path, name: str) -> Path:
    """`given` is the folder of llama.cpp's programs, or any one of them."""
    return ((given if given.is_dir() else given.parent) / name).absolute()


def version_in(programs: Path) -> str:
    output = run_process([program(programs, BATCHED), "--version"]).output
    return found[1] if (found := re.search(r"version: (.+)", output)) else "unknown"


class LlamaCpp(Peer):
    NAME = "llama.cpp"
    CHOICES: ClassVar[Mapping[str, Choices]] = {
        BATCH: {"flash": ("on", "off"), "batch": ("16", "1", "8", "32")},
        ALONE: {"flash": ("on", "off"), "guesses": ("3", "0", "8")},
    }

    def many(self, prompts: Sequence[Prompt], new_tokens: int) -> Timing:
        """One batch of prompts of their mean length. The program draws its own tokens and does not sample."""
        size = min(int(self.settings["batch"]), self.options["articles"])
        prefill, steps, peak = self._batched(prompts, new_tokens, size)
        return Timing((prefill + steps * (new_tokens - 1) / new_tokens) / size, None, size, peak)

    def try_many(self, prompts: Sequence[Prompt], new_tokens: int) -> Timing:
        """A few steps. The streams copy one prompt's cache, which saves most of the prefill."""
        size = min(int(self.settings["batch"]), self.options["articles"])
        prefill, steps, _ = self._batched(prompts, PROBE_TOKENS, size, "-pps")
        return Timing(prefill + steps * (new_tokens - 1) / PROBE_TOKENS / size)

    def alone(self, prompt: Prompt, new_tokens: int) -> Timing:
        """Greedy decoding of the real prompt, guessing up to `guesses` tokens a step from it."""
        with tempfile.TemporaryDirectory() as folder:
            output, _, peak = run_process(self.command(prompt, new_tokens, Path(folder)))
        clocks, length = (
            re.findall(r"(?:en|de)coded +(\d+) tokens in +([\d.]+) seconds", output)[-2:],
            len(prompt.tokens),
        )
        if len(clocks) != 2 or abs(int(clocks[0][0]) - length) > max(1, length // 100):
            raise RuntimeError(f"{LOOKUP} did not time a prompt of {length} tokens:\n{output[-2000:]}")
        (_, prefill), (written, decoding) = clocks
        token = float(decoding) / max(1, int(written) - 1)  # prefill gave the first, and it may write a few too many
        return Timing(float(prefill) + (new_tokens - 1) * token, float(prefill), 1, peak)

    def command(self, prompt: Prompt, new_tokens: int, folder: Path) -> list[str]:
        guesses = int(self.settings["guesses"])
        context = len(prompt.tokens) + new_tokens + guesses + 16
        (path := folder / "prompt").write_bytes(prompt.text.encode())  # --file would drop the last newline
        reading = "--binary-file", path, "--no-escape", "-c", context, "-b", max(context, 2048)
        writing = "-n", max(1, new_tokens - 1), "--temp", 0, "--top-k", 1, "--ignore-eos"  # it writes one more than -n
        return self._command(LOOKUP, *reading, *writing, "--spec-draft-n-max", guesses)

    def logits(self, prompt: Sequence[int], summary: Sequence[int]) -> Tensor:
        self._binding.reset()
        self._binding.eval([*prompt, *summary[:-1]])
        return torch.tensor(self._binding.scores[len(prompt) - 1 : len(prompt) - 1 + len(summary)])

    @cached_property
    def _binding(self) -> Any:
        """llama.cpp's programs print no logits for given tokens, and its Python binding does."""
        from llama_cpp import Llama

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        flash = self.settings["flash"] == "on"
        return Llama(str(self.model), n_ctx=CONTEXT, logits_all=True, flash_attn=flash, verbose=False, **threads)

    def _batched(self, prompts: Sequence[Prompt], steps: int, size: int, *more: str) -> tuple[float, float, int]:
        """The seconds of all prefill and of all steps, and the peak memory."""
        length = round(statistics.mean(len(prompt.tokens) for prompt in prompts))
        counts = "-npp", length, "-ntg", steps, "-npl", size, "-c", size * (length + steps)
        output, _, peak = run_process(self._command(BATCHED, *counts, "--output-format", "jsonl", *more))
        if (found := re.search(r'\{"n_kv_max".*\}', output)) is None:
            raise RuntimeError(f"{BATCHED} did not time a batch of {size}:\n{output[-2000:]}")
        row = json.loads(found[0])
        return row["t_pp"], row["t_tg"], peak

    def _command(self, name: str, *arguments: object) -> list[str]:
        threads, gpu_layers = torch.get_num_threads(), 999 * torch.cuda.is_available()
        common = "-m", self.model, "-t", threads, "-tb", threads, "-ngl", gpu_layers, "-fa", self.settings["flash"]
        more = shlex.split(self.options["llama_arguments"])
        return [str(word) for word in (program(self.options["llama_cpp"], name), *common, *arguments, *more)]
