"""The summarization pipeline that transformers 5 removed."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import chain
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from faithsum_fast.dropin.pipeline_loading import LOADING, load_parts
from faithsum_fast.errors import INPUT_CUT, FaithsumError
from faithsum_fast.methods.bart import Checkpoint
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.results.summary import Summary
from faithsum_fast.summarizer import Summarizer

Output = dict[str, Any]

# The old call's arguments that hold with these values, since we do not sample.
_FIXED: dict[str, Any] = {"do_sample": False, "num_return_sequences": 1, "framework": "pt", "return_text": True}
_SAMPLING = ("temperature", "top_k", "top_p")
_WITHOUT_EFFECT = ("num_workers", "pad_token_id", "use_cache", "use_fast")
_RENAMED = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}  # they bounded the summary alone
_OWN = ("return_tensors", "truncation", "clean_up_tokenization_spaces")
_KNOWN = {*(each.name for each in fields(Settings)), *_FIXED, *_RENAMED, *_OWN, "batch_size", "memory", "input_thread"}


class SummarizationPipeline:
    task, framework = "summarization", "pt"

    def __init__(self, model: Any, tokenizer: Any, defaults: dict[str, Any], quantize: str | None = None) -> None:
        self.model, self.tokenizer, self._summarizer = model, tokenizer, Summarizer(model, tokenizer, quantize)
        # An encoder-decoder's output begins with a start token, which the old lengths and token ids included.
        self._start = checkpoint.start() if (checkpoint := Checkpoint.of(ModelInfo.of(model, tokenizer))) else []
        self._defaults = _translated(defaults, len(self._start))

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    torch_dtype = dtype

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Writes the model and its tokenizer. `options` go to the model's `save_pretrained`."""
        self.model.save_pretrained(save_directory, **options)
        self.tokenizer.save_pretrained(save_directory)

    def __call__(self, documents: str | Iterable[str] | Dataset[str], **options: Any) -> Any:
        """A list with {"summary_text": ...} for each document, or {"summary_token_ids": ...} with `return_tensors`.

        A generator or a torch data set is streamed: it gives a lazy iterable with a list of one for each document.
        """
        options = self._defaults | _translated(options, len(self._start))
        if isinstance(documents, GeneratorType | IterableDataset):
            return _OnePass(map(_ListOfOne.of, self._outputs(documents, options)))
        if isinstance(documents, Dataset):
            return _Streamed(self, documents, options)
        return list(self._outputs([documents] if isinstance(documents, str) else documents, options))

    predict = transform = __call__  # scikit-learn's names

    def _outputs(self, documents: Iterable[str], options: Mapping[str, Any]) -> Iterator[Output]:
        options = dict(options)
        as_ids, truncation, clean_up = (options.pop(name, False) for name in _OWN)
        options.setdefault("long", "error" if truncation in (False, "do_not_truncate") else "truncate")
        # Only the text is returned, so nothing is spent on citations, or on calibrating an encoder-decoder for them.
        method = METHODS.get(str(options.get("method")))
        options.setdefault("citations", method is not None and method.repairs)
        if self._start:
            options.setdefault("attribution", "attention")
        elif not options.keys() & {"preset", "question"}:  # each of those needs a style of its own
            options.setdefault("style", "brief")  # as in version 0.1.0
        results = self._summarizer.summarize(documents, **options)
        return (self._output(number, result, as_ids, clean_up) for number, result in enumerate(results))

    def _output(self, number: int, result: Summary, as_ids: bool, clean_up: bool) -> Output:
        if result.error is not None:
            raise FaithsumError(f"document {number}: {result.error}")
        for note in result.warnings:
            if note.startswith(INPUT_CUT):
                warnings.warn(f"document {number}: {note}", stacklevel=4)
        ids, text = result.token_ids or [], str(result)
        if as_ids:
            return {"summary_token_ids": self._start + ids}
        if self._start and self.tokenizer.clean_up_tokenization_spaces:  # the old pipeline overrode this
            text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
        return {"summary_text": self.tokenizer.clean_up_tokenization(text) if clean_up else text}


class _ListOfOne(list[Output]):
    """A streamed result. It also answers to its dict's keys, since version 0.1.0 gave the dict alone."""

    @classmethod
    def of(cls, output: Output) -> "_ListOfOne":
        return cls([output])

    def __getitem__(self, key: Any) -> Any:
        return self[0][key] if isinstance(key, str) else super().__getitem__(key)


class _OnePass:
    """The results for a generator. Version 0.1.0 gave a list, so an index reads all that are left and keeps them."""

    def __init__(self, results: Iterator[_ListOfOne]) -> None:
        self._results = results
        self._kept: list[_ListOfOne] = []

    def __iter__(self) -> Iterator[_ListOfOne]:
        return chain(self._kept, self._results)

    def __next__(self) -> _ListOfOne:
        return next(self._results)

    def __getitem__(self, index: Any) -> Any:
        self._kept += self._results
        return self._kept[index]


class _Streamed:
    """The results for a data set that is read by index. It has a length, for progress bars."""

    def __init__(self, pipe: SummarizationPipeline, dataset: Any, options: Mapping[str, Any]) -> None:
        self._pipe, self._dataset, self._options = pipe, dataset, options

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[list[Output]]:
        documents = (self._dataset[index] for index in range(len(self)))
        return map(_ListOfOne.of, self._pipe._outputs(documents, self._options))


def _translated(options: dict[str, Any], start_tokens: int) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None and name not in _WITHOUT_EFFECT}
    unused = [name for name in _SAMPLING if given.pop(name, None) is not None]
    for name, value in given.items():
        if name not in _KNOWN or value != _FIXED.get(name, value):
            raise FaithsumError(f"the summarization pipeline cannot honour `{name}={value!r}`")
    for name in unused:
        warnings.warn(f"`{name}` has no effect, since the summarization pipeline does not sample", stacklevel=3)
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
    """`model` and `tokenizer` are names, folders or loaded objects.

    `options` are transformers' arguments for loading them, and defaults for every call.
    """
    if task != "summarization":
        raise FaithsumError(f"the only pipeline is `summarization`, not {task!r}")
    loading = {name: options.pop(name, None) for name in LOADING}
    loading |= {"device": device, "dtype": dtype, "torch_dtype": torch_dtype}
    model, tokenizer = load_parts(model, tokenizer, loading, options.pop("model_kwargs", None) or {})
    return SummarizationPipeline(model, tokenizer, options, quantize)
