"""What the suite asks of an engine that runs a decoder-only model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.probe import Choices, Settings, described

BATCH, ALONE, COMMAND = "many articles", "one article", "whole command"  # the kinds of work that a probe tries


class Prompt(NamedTuple):
    text: str  # with the chat template
    tokens: Sequence[int]


class Timing(NamedTuple):
    """By the peer's own clock, for each article."""

    seconds: float
    first_token_seconds: float | None = None
    articles: int = 1
    peak_bytes: int | None = None  # of its own process, if it has one

    def token_seconds(self, new_tokens: int) -> float:
        assert self.first_token_seconds is not None
        return (self.seconds - self.first_token_seconds) / max(1, new_tokens - 1)

    def book(self, figures: dict[str, Any]) -> None:
        """Puts the peer's own clock and memory in place of this process's."""
        figures.update(seconds=self.seconds, count=self.articles)
        if self.peak_bytes is not None:
            figures.pop("added_bytes", None)
            figures.pop("peak_bytes", None)
            if self.peak_bytes and not torch.cuda.is_available():  # on a GPU the column means the device's memory
                figures["peak_bytes"] = self.peak_bytes


@dataclass
class Peer(ABC):
    """One engine with one file of weights and one value for each setting. It owns whatever it has loaded."""

    NAME: ClassVar[str]
    CHOICES: ClassVar[Mapping[str, Choices]]  # for BATCH and ALONE. The likeliest value of a setting comes first

    model: Path
    settings: Settings
    options: Mapping[str, Any]  # the suite's

    @property
    def label(self) -> str:
        return f"{self.NAME}, {described(self.model.name, self.settings)}"

    @abstractmethod
    def many(self, prompts: Sequence[Prompt], new_tokens: int) -> Timing: ...

    def try_many(self, prompts: Sequence[Prompt], new_tokens: int) -> Timing:
        """For the probe, where an engine has a quicker way to an estimate."""
        return self.many(prompts, new_tokens)

    @abstractmethod
    def alone(self, prompt: Prompt, new_tokens: int) -> Timing: ...

    @abstractmethod
    def command(self, prompt: Prompt, new_tokens: int, folder: Path) -> list[str]:
        """One that loads the model, reads the prompt from a file in the folder, and prints a summary."""

    @abstractmethod
    def logits(self, prompt: Sequence[int], summary: Sequence[int]) -> Tensor:
        """[summary tokens, vocabulary]: row t predicts token t of the summary, which is given."""
