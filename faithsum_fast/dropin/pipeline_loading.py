"""The old pipeline's arguments for loading a model and its tokenizer."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.models.loading import (
    choose_device,
    choose_dtype,
    class_for,
    load_config,
    load_tokenizer,
    load_weights,
)

_OLD_NAMES = {"torch_dtype": "dtype", "use_auth_token": "token"}
_FILES = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")  # where they come from
# These change no result here. Code from the hub is never run, so a model that needs it is refused when it loads.
_WITHOUT_EFFECT = ("trust_remote_code", "use_fast", "low_cpu_mem_usage", "attn_implementation", "use_cache")
LOADING = ("device", "device_map", "dtype", "use_safetensors", *_OLD_NAMES, *_FILES, *_WITHOUT_EFFECT)


def load_parts(model: Any, tokenizer: Any, *arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """transformers' model and tokenizer, from names, folders or loaded objects, and the `LOADING` arguments."""
    given = _merged(arguments)
    files, dtype = {name: given[name] for name in _FILES if name in given}, given.get("dtype")
    device = _device(given.get("device"), given.get("device_map"))
    if model is not None and not isinstance(model, str | os.PathLike):
        if tokenizer is None:
            raise FaithsumError("a loaded model needs its `tokenizer`")
        if dtype not in (None, "auto") and choose_dtype(dtype, model.device) != model.dtype:
            raise FaithsumError("`dtype` applies to a model given by name: convert a loaded one with .to()")
        return model if device is None else model.to(device), _tokenizer(tokenizer, None, files)
    name, device = os.fspath(model or DEFAULT_MODEL), choose_device(device)
    dtype = dtype if dtype == "auto" else choose_dtype(dtype, device)
    kind, tokenizer = class_for(load_config(name, **files)), _tokenizer(tokenizer, name, files)
    return load_weights(kind, name, dtype, use_safetensors=given.get("use_safetensors"), **files).to(device), tokenizer


def _merged(arguments: tuple[Mapping[str, Any], ...]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, value in (pair for each in arguments for pair in each.items() if pair[1] is not None):
        if name not in LOADING:
            raise FaithsumError(f"the summarization pipeline cannot honour `{name}` in `model_kwargs`")
        if given.setdefault(new := _OLD_NAMES.get(name, name), value) != value:
            raise FaithsumError(f"`{new}` is given twice, with different values")
    return given


def _device(device: Any, device_map: Any) -> torch.device | None:
    """None if the choice is ours."""
    if device is None and device_map not in ("auto", "balanced", "balanced_low_0", "sequential"):
        places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
        if len(places) != 1:
            raise FaithsumError("`device_map` must put the whole model on one device")
        (device,) = places
    if isinstance(device, int):
        device = "cpu" if device < 0 else f"cuda:{device}"
    return None if device is None else choose_device(device)


def _tokenizer(tokenizer: Any, model_name: str | None, files: Mapping[str, Any]) -> Any:
    name = model_name if tokenizer is None else tokenizer
    if not isinstance(name, str | os.PathLike):
        return tokenizer
    others = {} if os.fspath(name) == model_name else {"revision": None, "subfolder": ""}  # those are the model's
    return load_tokenizer(name, **{**files, **others})
