"""Loads transformers' own configs, models and tokenizers, with one clear message when that fails.

Each function imports transformers itself, since a run on a cached model calls none of them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    StrictDataclassError,
)
from jinja2 import TemplateError

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.bart_layers import computed_weights
from faithsum_fast.models.registry import RUNNABLE, architecture_of
from faithsum_fast.ops.backend import DTYPE_CODES

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_CODES}
LORA_REFUSAL = "LoRA and other PEFT adapters are not supported: merge them with merge_and_unload()"
LFS_POINTER = b"version https://git-lfs"
QUANTISED_REFUSAL = "quantised models are not supported: load the model in float32, bfloat16 or float16"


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
    return load_weights(class_for(config), name, dtype, revision).to(device), tokenizer


def load_config(name: str, revision: str | None = None, **options: Any) -> Any:
    """Refuses what the config alone rules out. Here and below, `options` go to `from_pretrained`."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    from faithsum_fast.models.prom_config import PromConfig  # importing it registers it with AutoConfig

    if os.path.isfile(name) and not name.endswith(".json"):
        raise FaithsumError(f"this needs a hub name or a folder, and cannot take a file such as {name}")
    with loading(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    if isinstance(config, PromConfig):
        config.refuse_unknown()
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
        raise FaithsumError(QUANTISED_REFUSAL)
    if not architecture_of(config) and (config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise FaithsumError(f"the architecture {config.model_type} is not supported: it is not {RUNNABLE}")
    return config


def load_generation_config(name: str, revision: str | None = None) -> Any:
    from transformers import GenerationConfig

    with loading(name):
        try:
            return GenerationConfig.from_pretrained(name, revision=revision)
        except OSError:  # older checkpoints keep these settings in the model's config
            return GenerationConfig.from_pretrained(name, "config.json", revision=revision, _from_model_config=True)


def class_for(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    import_module("faithsum_fast.models.prom")  # registers PROM with AutoModelForSeq2SeqLM
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def without_weights(config: Any, dtype: torch.dtype) -> Any:
    """The model's modules and sizes, in no memory."""
    with loading(config.name_or_path), torch.device("meta"):
        return class_for(config).from_config(deepcopy(config), dtype=dtype)


def load_weights(
    auto_class: Any, name: str, dtype: torch.dtype | str, revision: str | None = None, **options: Any
) -> Any:
    """Refuses a checkpoint that lacks weights, which transformers would fill at random."""
    with loading(name):
        model, report = auto_class.from_pretrained(
            name, dtype=dtype, revision=revision, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(set(report["missing_keys"]) - set(computed_weights(model.config))):
        raise FaithsumError(f"cannot load {name} as {type(model).__name__}: it has no weights for {missing[0]}")
    return model


def load_tokenizer(name: str | os.PathLike[str], revision: str | None = None, **options: Any) -> Any:
    from transformers import AutoTokenizer

    import_module("faithsum_fast.models.prom_config")  # AutoTokenizer reads the model's config too
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise FaithsumError(f"cannot load the model {name}: it has no tokenizer files")
    if tokenizer.chat_template:
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except TemplateError as error:
            raise FaithsumError(f"cannot load the model {name}: its chat template is broken: {error}") from error
    return tokenizer


@contextmanager
def loading(name: object) -> Iterator[None]:
    try:
        yield
    except (FaithsumError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything inside the libraries that read it
        raise FaithsumError(f"cannot load the model {name}: {_reason(error)}{_pointer_hint(name)}") from error


def _pointer_hint(name: object) -> str:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    for pattern in ("*.safetensors", "pytorch_model*.bin", "tokenizer.json", "*.model"):
        for path in sorted(Path(str(name)).glob(pattern)) if os.path.isdir(str(name)) else ():
            with suppress(OSError), path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    return f". {path.name} is only a Git LFS pointer: run `git lfs pull` in that folder"
    return ""


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "it is gated. Accept its terms on its Hugging Face page, then run `hf auth login` or set HF_TOKEN"
        if isinstance(cause, RepositoryNotFoundError):
            return "there is no such folder or hub model. If it is private, run `hf auth login` or set HF_TOKEN"
        if isinstance(cause, HFValidationError):
            return "there is no such folder, and it is not the name of a hub model"
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision"
        if isinstance(cause, LocalEntryNotFoundError) and cause is error:
            return "there is no such folder, it has not been downloaded, and the hub cannot be reached"
        if isinstance(cause, StrictDataclassError):
            return f"its config is not valid: {cause.__cause__ or cause}"
        cause = cause.__cause__
    return str(error).strip().partition("\n")[0]
