"""Runs OpenVINO GenAI on the CPU, in this process, on a folder in its own format or on a GGUF file."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.probe import Choices
from benchmarks.peers import openvino_pipeline
from benchmarks.peers.base import ALONE, BATCH, Peer, Prompt, Timing
from benchmarks.peers.openvino_pipeline import greedy, pipeline_of, properties_of

ARITHMETIC = {"precision": ("bf16", "f32"), "group": ("128", "32"), "cache": ("u8", "bf16")}
WARMING_TOKENS = 40  # enough for the kernels that prefill uses


class OpenVino(Peer):
    NAME = "OpenVINO"
    CHOICES: ClassVar[Mapping[str, Choices]] = {
        BATCH: {**ARITHMETIC, "guesses": ("0", "3"), "step": ("2048", "256"), "attention": ("PA",)},
        ALONE: {**ARITHMETIC, "guesses": ("3", "0", "8"), "step": ("2048",), "attention": ("PA", "SDPA")},
    }

    def many(self, prompts: Sequence[Prompt], new_tokens: int) -> Timing:
        """All at once, by continuous batching."""
        return Timing(self._generate(prompts, new_tokens)[0] / len(prompts), articles=len(prompts))

    def alone(self, prompt: Prompt, new_tokens: int) -> Timing:
        return Timing(*self._generate([prompt], new_tokens))

    def command(self, prompt: Prompt, new_tokens: int, folder: Path) -> list[str]:
        (path := folder / "prompt").write_bytes(prompt.text.encode())
        arguments = self.model, path, new_tokens, torch.get_num_threads(), json.dumps(dict(self.settings))
        return [sys.executable, "-P", openvino_pipeline.__file__, *map(str, arguments)]  # -P hides this file

    def logits(self, prompt: Sequence[int], summary: Sequence[int]) -> Tensor:
        """The summary is read in a second step, so that the prompt's keys and values come from the rounded cache."""
        request, start = self._request, 0
        request.reset_state()
        for tokens in (prompt[:-1], [prompt[-1], *summary[:-1]]):
            end = start + len(tokens)
            inputs = {"input_ids": np.array([tokens]), "position_ids": np.arange(start, end)[None]}
            request.infer(inputs | {"attention_mask": np.ones((1, end), np.int64), "beam_idx": np.zeros(1, np.int32)})
            start = end
        return torch.tensor(request.get_tensor("logits").data[0])

    @cached_property
    def _request(self) -> Any:
        from openvino import Core

        properties = properties_of(self.settings, torch.get_num_threads())
        return Core().compile_model(self.model / "openvino_model.xml", "CPU", properties).create_infer_request()

    @cached_property
    def _pipeline(self) -> Any:
        pipeline = pipeline_of(self.model, self.settings, torch.get_num_threads())
        pipeline.generate(_padded([range(WARMING_TOKENS)]), greedy(4, self.settings))
        return pipeline

    def _generate(self, prompts: Sequence[Prompt], new_tokens: int) -> tuple[float, float]:
        """The seconds in all, and those to the first token."""
        pipeline, inputs = self._pipeline, _padded([prompt.tokens for prompt in prompts])
        start = time.perf_counter()
        result = pipeline.generate(inputs, greedy(new_tokens, self.settings))
        seconds = time.perf_counter() - start
        if (written := list(map(len, result.tokens))) != [new_tokens] * len(prompts):
            raise RuntimeError(f"OpenVINO wrote {written} tokens, and was asked for {new_tokens} each")
        return seconds, result.perf_metrics.get_ttft().mean / 1000


def _padded(prompts: Sequence[Sequence[int]]) -> Any:
    """On the left. Paged attention drops the padding again."""
    from openvino import Tensor as Array
    from openvino_genai import TokenizedInputs

    ids, mask = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
    return TokenizedInputs(Array(ids), Array(mask))
