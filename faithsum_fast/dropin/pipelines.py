"""The summarization pipeline that transformers 5 removed."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from faithsum_fast.errors import INPUT_CUT, FaithsumError
from faithsum_fast.methods.settings import DEFAULT_MODEL, Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.models.loading import choose_device, load, load_tokenizer
from faithsum_fast.summarizer import Summarizer

# The old call's arguments that hold with these values, since we do not sample.
_FIXED: dict[str, Any] = {
    "do_sample": False,
    "num_return_sequences": 1,
    "framework": "pt",
    "use_fast": True,
    "return_text": True,
}
_RENAMED = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}  # they bounded the summary alone
_OWN = ("return_tensors", "truncation", "clean_up_tokenization_spaces")
_KNOWN = {*(each.name for each in fields(Settings)), *_FIXED, *_RENAMED, *_OWN, "batch_size", "memory", "input_thread"}


class SummarizationPipeline:
    def __init__(self, model: Any, tokenizer: Any, defaults: dict[str, Any], quantize: str | None = None) -> None:
        self.model, self.tokenizer = model, tokenizer
        # BART's output begins with a start token, which the old lengths and token ids included.
        self._start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else []
        self._summarizer, self._defaults = (
            Summarizer(model, tokenizer, quantize),
            _translated(defaults, len(self._start)),
        )

    def __call__(self, documents: str | Iterable[str], **options: Any) -> list[dict[str, Any]]:
        """One {"summary_text": ...} for each document, or {"summary_token_ids": ...} with `return_tensors`."""
        options = self._defaults | _translated(options, len(self._start))
        as_ids, truncation, clean_up = (options.pop(name, False) for name in _OWN)
        options = {"long": "error" if truncation in (False, "do_not_truncate") else "truncate"} | options
        # Only the text is returned, so nothing is spent on citations, or on calibrating BART for them.
        method = METHODS.get(str(options.get("method")))
        options = {"citations": method is not None and method.repairs} | options
        if self._start:
            options.setdefault("attribution", "attention")
        outputs: list[dict[str, Any]] = []
        for result in self._summarizer.summarize([documents] if isinstance(documents, str) else documents, **options):
            if result.error is not None:
                raise FaithsumError(f"document {len(outputs)}: {result.error}")
            for note in result.warnings:
                if note.startswith(INPUT_CUT):
                    warnings.warn(f"document {len(outputs)}: {note}", stacklevel=2)
            text = self.tokenizer.clean_up_tokenization(str(result)) if clean_up else str(result)
            outputs.append(
                {"summary_token_ids": self._start + (result.token_ids or [])} if as_ids else {"summary_text": text}
            )
        return outputs


def _translated(options: dict[str, Any], start_tokens: int) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in _KNOWN or value != _FIXED.get(name, value):
            raise FaithsumError(f"the summarization pipeline cannot honour `{name}={value!r}`")
    renamed = {new: max(0, given.pop(old) - start_tokens) for old, new in _RENAMED.items() if old in given}
    return renamed | {name: value for name, value in given.items() if name not in _FIXED}


def pipeline(
    task: str = "summarization",
    model: Any = None,
    tokenizer: Any = None,
    device: Any = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    quantize: str | None = None,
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
        tokenizer = load_tokenizer(tokenizer)
    return SummarizationPipeline(model, tokenizer, options, quantize)
