"""The score from a few chosen heads, and the file that names them."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.text.sentences import Range

FORMAT = 1  # of a calibration file; see docs/citations.md
SHIPPED = Path(str(files("faithsum_fast") / "data"))

Head = Sequence[int]  # [layer, index within the layer]


def check_heads(heads: Any) -> None:
    """For a value that was read from a file."""
    pairs = isinstance(heads, list) and heads and all(isinstance(head, list) and len(head) == 2 for head in heads)
    if not pairs or not all(type(number) is int and number >= 0 for head in heads for number in head):
        raise FaithsumError("`heads` must list pairs of a layer and a head")


def head_weights(config: ModelConfig, heads: Sequence[Head]) -> Tensor:
    """[layers, heads]: equal weights that sum to 1."""
    weights = torch.zeros(config.layers, config.heads, dtype=torch.float32)
    for layer, head in heads:
        if not (layer < config.layers and head < config.heads):
            raise FaithsumError(f"the calibration names head {head} of layer {layer}, which this model does not have")
        weights[layer, head] = 1
    return weights / weights.sum()


def sentence_scores(mass: Tensor, tokens: Range) -> list[float]:
    """mass is [steps, sentences], row t from the query that predicted token t. `tokens` are those to explain."""
    rows = mass[tokens[0] : tokens[1]]
    return (rows.sum(0) / max(1, len(rows))).tolist()


@dataclass(frozen=True)
class Calibration:
    """The heads that a model cites with, as its calibration file holds them."""

    model: str
    fingerprint: str
    heads: list[Head]  # best first
    statements: int  # how many summary sentences they were chosen on

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format")) != FORMAT:
                raise ValueError(f"its format is {version!r}, and this version reads {FORMAT}")
            found = cls(**stored)
            check_heads(found.heads)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            problem = error if isinstance(error, OSError | ValueError) else "it is not a file from `faithsum calibrate`"
            raise FaithsumError(f"cannot read the calibration {path}: {problem}") from error
        return found

    def write(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")  # others may be reading the old file
        unfinished.write_text(json.dumps({"format": FORMAT} | asdict(self)) + "\n", "utf-8")
        unfinished.replace(path)


def own_path(fingerprint: str) -> Path:
    """Where this user's calibration of a model is kept."""
    return Path(constants.HF_ASSETS_CACHE) / "faithsum_fast" / "heads" / f"{fingerprint}.json"


def stored(fingerprint: str) -> Calibration | None:
    """The user's own calibration of the model, or else the one that we ship."""
    if os.path.exists(path := own_path(fingerprint)):
        return Calibration.read(path)
    return next(
        (each for each in map(Calibration.read, SHIPPED.glob("heads.*.json")) if each.fingerprint == fingerprint), None
    )
