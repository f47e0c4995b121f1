"""The summarization pipeline that transformers 5 removed."""

import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from transformers import AutoTokenizer

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.settings import DEFAULT_MODEL, Settings
from faithsum_fast.models.loading import choose_device, load, loading
from faithsum_fast.summarizer import Summarizer

# The old call's arguments that hold with these values, since we decode greedily.
_FIXED: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "clean_up_tokenization_spaces": False,
    "framework": "pt",
}
_RENAMED = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}  # they bounded the summary alone
_KNOWN = {*(each.name for each in fields(Settings)), *_FIXED, *_RENAMED, "batch_size", "memory", "return_tensors", "truncation"}


class SummarizationPipeline:
    def __init__(self, model: Any, tokenizer: Any, defaults: dict[str, Any]) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._summarizer, self._defaults = Summarizer(model, tokenizer), _translated(defaults)

    def __call__(self, documents: str | Iterable[str], **options: Any) -> list[dict[str, Any]]:
        """One {"summary_text": ...} for each document, or {"summary_token_ids": ...} with `return_tensors`."""
        options = self._defaults | _translated(options)
        as_ids, truncate = options.pop("return_tensors", False), options.pop("truncation", False)
        outputs = []
        for result in self._summarizer.summarize([documents] if isinstance(documents, str) else documents, **options):
            if result.error is not None:
                hint = "; `truncation` is not applied, since nothing is cut silently" if truncate else ""
                raise FaithsumError(f"document {result.id}: {result.error}{hint if 'too long' in result.error else ''}")
            outputs.append({"summary_token_ids": result.token_ids} if as_ids else {"summary_text": result.summary})
        return outputs


def _translated(options: dict[str, Any]) -> dict[str, Any]:
    translated = {}
    for name, value in options.items():
        if name not in _KNOWN or (name in _FIXED and value != _FIXED[name]):
            raise FaithsumError(f"the summarization pipeline cannot honour `{name}={value!r}`")
        if name not in _FIXED:
            translated[_RENAMED.get(name, name)] = value
    return translated


def pipeline(
    task: str = "summarization",
    model: Any = None,
    tokenizer: Any = None,
    device: Any = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    **options: Any,
) -> SummarizationPipeline:
    """`model` and `tokenizer` are names, folders or loaded objects. `options` are defaults for every call."""
    if task != "summarization":
        raise FaithsumError(f"the only pipeline is `summarization`, not {task!r}")
    if isinstance(device, int):
        device = "cpu" if device < 0 else f"cuda:{device}"
    dtype = dtype or torch_dtype
    if model is None or isinstance(model, str | os.PathLike):
        model, own_tokenizer = load(model or DEFAULT_MODEL, None if dtype == "auto" else dtype, device)
        tokenizer = own_tokenizer if tokenizer is None else tokenizer
    elif dtype is not None or (device is not None and choose_device(device).type != model.device.type):
        raise FaithsumError("`dtype` and `device` apply to a model given by name: convert a loaded one with .to()")
    elif tokenizer is None:
        raise FaithsumError("a loaded model needs its `tokenizer`")
    if isinstance(tokenizer, str | os.PathLike):
        with loading(tokenizer):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    return SummarizationPipeline(model, tokenizer, options)
