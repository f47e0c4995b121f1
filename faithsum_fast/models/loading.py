"""Loads a model and its tokenizer from a hub name or a folder, with one clear message when that fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.bart import is_bart
from faithsum_fast.ops.backend import DTYPE_CODES

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_CODES}


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except RuntimeError as error:
        raise FaithsumError(f"unknown device {device!r}: use cpu, cuda or cuda:N") from error
    if chosen.type not in ("cpu", "cuda"):
        raise FaithsumError(f"the device {chosen} is not supported: use cpu or cuda")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise FaithsumError(f"the device {chosen} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return chosen


def hardware_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, threads: {torch.get_num_threads()}"


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:  # half the memory traffic of fp32, on any CPU
        old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float16 if old_gpu else torch.bfloat16
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise FaithsumError(f"unknown dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    return DTYPES[name]


def load(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """Returns transformers' model and tokenizer."""
    name, device = os.fspath(name), choose_device(device)
    dtype = choose_dtype(dtype, device)
    config, tokenizer = load_config(name, revision), load_tokenizer(name, revision)
    return load_weights(_class_for(config), name, dtype, revision).to(device), tokenizer


def load_config(name: str, revision: str | None = None) -> Any:
    with loading(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if not is_bart(config) and (config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise FaithsumError(f"the architecture {config.model_type} is not supported: it is not decoder-only or BART")
    return config


def _class_for(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if is_bart(config) else AutoModelForCausalLM


def without_weights(config: Any, dtype: torch.dtype) -> Any:
    """The model's modules and sizes, in no memory."""
    with loading(config.name_or_path), torch.device("meta"):
        return _class_for(config).from_config(deepcopy(config), dtype=dtype)


def load_weights(auto_class: Any, name: str, dtype: torch.dtype, revision: str | None = None) -> Any:
    """Refuses a checkpoint that lacks weights, which transformers would fill at random."""
    with loading(name):
        model, report = auto_class.from_pretrained(
            name, dtype=dtype, revision=revision, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise FaithsumError(f"cannot load {name} as {type(model).__name__}: it has no weights for {missing[0]}")
    return model


def load_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise FaithsumError(f"cannot load the model {name}: it has no tokenizer files")
    return tokenizer


@contextmanager
def loading(name: object) -> Iterator[None]:
    try:
        yield
    except FaithsumError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise FaithsumError(f"cannot load the model {name}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "it is gated. Accept its terms on its Hugging Face page, then run `hf auth login` or set HF_TOKEN"
        if isinstance(cause, RepositoryNotFoundError):
            return "there is no such folder or hub model. If it is private, run `hf auth login` or set HF_TOKEN"
        cause = cause.__cause__
    return str(error).strip().partition("\n")[0]
