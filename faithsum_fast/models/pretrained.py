"""From a hub name or a folder to a model that the engine can run."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from faithsum_fast.models.base import Model
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.loading import choose_device, choose_dtype, load, load_config
from faithsum_fast.models.prepare import convert
from faithsum_fast.models.sizes import weight_bytes


class LoadedModel(NamedTuple):
    model: Model
    tokenizer: Any
    info: ModelInfo

    @classmethod
    def consuming(cls, module: Any, tokenizer: Any) -> "LoadedModel":
        """From a transformers model that nobody else uses, and which is useless afterwards."""
        info = ModelInfo.of(module, tokenizer)
        return cls(convert(module, consume=True), tokenizer, info)


def load_model(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    check_size: Callable[[int, int], None] | None = None,
) -> LoadedModel:
    """`check_size` may refuse the model before any weight is fetched.

    It is given the bytes that the loaded model holds, and those that loading it holds on top.
    """
    place = choose_device(device)
    if check_size is not None:
        config = load_config(os.fspath(name), revision)
        check_size(*weight_bytes(config, choose_dtype(dtype, place), place.type == "cuda"))
    loaded = LoadedModel.consuming(*load(name, dtype, place, revision))
    return loaded._replace(info=replace(loaded.info, revision=revision))
