"""The public class for summarising and citing."""

import asyncio
import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload
from weakref import WeakKeyDictionary

import torch

from faithsum_fast.attribution.heads import Calibration
from faithsum_fast.calls.drafts import load_draft
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.calls.shared import engine_for, release
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.engine import Engine
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.objects import as_row, is_one, rows_in
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.preparing import PreparedMethod, Preparer
from faithsum_fast.methods.rows import as_one
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.methods.sharing import together
from faithsum_fast.methods.tasks import CITE, SUMMARIZE, Task
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.pretrained import CheckSize, LoadedModel, load_model
from faithsum_fast.options import Options
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import Document

Row = str | Mapping[str, Any] | os.PathLike[str]


class Summarizer:
    """Summarises documents with a language model. The options are listed in docs/usage.md.

    It owns an engine, or shares that of a user's model. Calls from any thread join one batch and one cache.
    """

    _source: Any  # our own engine, a user's model, or None once closed
    _info: ModelInfo  # of a model that we loaded ourselves
    _preparer: Preparer
    _calls: WeakKeyDictionary[Quota, Engine]  # for `close` to end

    def __init__(
        self, model: Any, tokenizer: Any, quantize: str | None = None, draft_model: str | os.PathLike[str] | None = None
    ) -> None:
        """Takes a loaded transformers model, which stays usable and unchanged. Later changes to it are followed."""
        engine_for(model, quantize, draft_model, tokenizer)
        self._quantize, self._draft_model = quantize, draft_model
        self._set_up(model, tokenizer)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        draft_model: str | os.PathLike[str] | None = None,
    ) -> "Summarizer":
        """Loads a hub model or a folder. By default in bfloat16, on a GPU if there is one."""
        return owning(load_model(name, dtype, device, revision, quantize), cls, draft_model)

    @overload
    def summarize(
        self, documents: Iterable[Row], method: str | None = None, *, together: Literal[True], **options: Any
    ) -> Summary: ...

    @overload
    def summarize(self, documents: Row, method: str | None = None, **options: Any) -> Summary: ...

    @overload
    def summarize(self, documents: Iterable[Row], method: str | None = None, **options: Any) -> Iterator[Summary]: ...

    def summarize(self, documents: Any, method: str | None = None, **options: Any) -> Summary | Iterator[Summary]:
        """One text or row gives a Summary, or raises FaithsumError.

        An iterable of them gives a lazy iterator in input order, where a row that fails has its `error` set. With
        `together=True` it gives one Summary of them all.
        """
        return self._run(*_parsed(SUMMARIZE, documents, options | {"method": method}))

    @overload
    def cite(self, document: Row, summary: str | None = None, **options: Any) -> Summary: ...

    @overload
    def cite(self, document: Iterable[Row], summary: None = None, **options: Any) -> Iterator[Summary]: ...

    def cite(self, document: Any, summary: str | None = None, **options: Any) -> Summary | Iterator[Summary]:
        """Finds the source sentences behind each sentence of a summary that came from anywhere.

        Takes a document and its summary, or rows that each have a `summary`, as `summarize` takes them.
        """
        return self._run(*_parsed(CITE, document, options, summary))

    async def summarize_async(self, document: Row, method: str | None = None, **options: Any) -> Summary:
        """`summarize` for one text or row. Cancelling the task frees its place in the batch."""
        return await self._run_async(*_parsed(SUMMARIZE, document, options | {"method": method}))

    async def cite_async(self, document: Row, summary: str | None = None, **options: Any) -> Summary:
        """`cite` for one text or row."""
        return await self._run_async(*_parsed(CITE, document, options, summary))

    def clear_cache(self) -> None:
        """Forgets the documents of earlier calls, and gives back the memory that they took."""
        self._engine()[0].clear_cache()

    def close(self) -> None:
        """Ends its unfinished calls and gives back all memory, the weights included. A user's model stays usable."""
        if self._source is None:
            return
        while self._calls:
            quota, engine = self._calls.popitem()
            engine.close(quota)
            del engine
        if isinstance(self._source, Engine):
            self._source.clear_cache()
        else:
            release(self._source)
        self._source = None
        del self._preparer
        gc.collect()  # transformers' modules and tracebacks hold weights in cycles
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_calls"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=WeakKeyDictionary())

    def _set_up(self, source: Any, tokenizer: Any) -> None:
        self._source, self._preparer = source, Preparer(tokenizer)
        self._calls = WeakKeyDictionary[Quota, Engine]()

    def _engine(self) -> tuple[Engine, ModelInfo]:
        """A user's own model is looked at again on each call, since it may have changed."""
        if (source := self._source) is None:
            raise Quota.closing()
        if isinstance(source, Engine):
            return source, self._info
        tokenizer = self._preparer.encoder.tokenizer
        return engine_for(source, self._quantize, self._draft_model, tokenizer), ModelInfo.of(source, tokenizer)

    def _run(self, items: Any, options: Options) -> Summary | Iterator[Summary]:
        if is_one(items):
            method = prepare_method(self, options)
            return _raising(method.engine.run(method.recipe(items, 0), method.quota))
        rows = rows_in(items)
        return prepare_method(self, options).results(rows)

    async def _run_async(self, item: Any, options: Options) -> Summary:
        if not is_one(item):
            raise FaithsumError(f"expected a text or a row, not {type(item).__name__}: for several, use asyncio.gather")
        method = await asyncio.to_thread(prepare_method, self, options)  # it may load a checker or calibrate
        return _raising(await method.engine.run_async(method.recipe(item, 0), method.quota))


def _raising(result: Summary) -> Summary:
    if result.error is not None:
        raise FaithsumError(result.error)
    return result


def _parsed(task: Task, items: Any, keywords: Mapping[str, Any], summary: str | None = None) -> tuple[Any, Options]:
    rest = dict(keywords)
    if not isinstance(gathers := rest.pop("together", None), bool | None):
        raise FaithsumError(f"together must be True or False, not {gathers!r}")
    options = Options.parse(task, rest)
    return _with_summary(as_one(items, options.columns) if gathers else items, summary), options


def _with_summary(document: Any, summary: str | None) -> Any:
    if summary is None:
        return document
    if not is_one(document):
        raise FaithsumError("`summary` goes with one document; for several, give each row its own `summary`")
    return as_row(document) | {"summary": summary}


def owning(
    loaded: LoadedModel,
    kind: type[Summarizer] = Summarizer,
    draft_model: str | os.PathLike[str] | None = None,
    check_size: CheckSize | None = None,
) -> Summarizer:
    """A summariser that holds our own model, and no transformers model beside it."""
    summarizer = kind.__new__(kind)
    draft = None if draft_model is None else load_draft(draft_model, loaded.model, loaded.tokenizer, check_size)
    summarizer._set_up(Engine(loaded.model, draft=draft), loaded.tokenizer)
    summarizer._info = loaded.info
    return summarizer


def prepare_method(summarizer: Summarizer, options: Options) -> PreparedMethod:
    engine, info = summarizer._engine()
    method = summarizer._preparer.prepare(engine, info, options)
    summarizer._calls[method.quota] = engine
    return method


def parts_of(summarizer: Summarizer) -> tuple[Engine, ModelInfo, ChatEncoder]:
    return *summarizer._engine(), summarizer._preparer.encoder


def calibrate(summarizer: Summarizer, documents: Iterable[Document] | None, memory: str | Budget | None) -> Calibration:
    """On the bundled documents, if none are given."""
    return summarizer._preparer.calibrate(*summarizer._engine(), documents, Budget.of(memory))


def summarize_variants(
    summarizer: Summarizer, rows: Iterable[Any], variants: Sequence[Options], numbers: Iterable[int] | None = None
) -> Iterator[list[Summary]]:
    """For each row, a Summary for each variant. They share drafts and the cache. `numbers` are ids for the rows."""
    engine, info = summarizer._engine()
    methods = [summarizer._preparer.prepare(engine, info, variant) for variant in variants]
    numbered = enumerate(rows) if numbers is None else zip(numbers, rows, strict=True)
    quota = min((method.quota for method in methods), key=lambda each: each.cache_tokens)
    return in_order(
        engine, quota, numbered, lambda item, _: together([each.recipe(item[1], item[0]) for each in methods])
    )
