"""The public class for summarising and citing."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch

from faithsum_fast.attribution.heads import Calibration
from faithsum_fast.engine.loop import Run
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.preparing import PreparedMethod, Preparer
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.methods.sharing import together
from faithsum_fast.methods.tasks import CITE, SUMMARIZE
from faithsum_fast.models.base import Model
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.prepare import prepare
from faithsum_fast.models.pretrained import LoadedModel, load_model
from faithsum_fast.options import Options
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.sentences import Document

Row = str | Mapping[str, Any]


class Summarizer:
    """Summarises documents with a language model. The options are listed in docs/usage.md."""

    _info: ModelInfo  # of a model that we loaded ourselves

    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Takes a loaded transformers model, which stays usable and unchanged. Later changes to it are followed."""
        prepare(model)
        self._set_up(model, tokenizer)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
    ) -> "Summarizer":
        """Loads a hub model or a folder. By default in bfloat16, on a GPU if there is one."""
        return owning(load_model(name, dtype, device, revision), cls)

    @overload
    def summarize(self, documents: Row, method: str | None = None, **options: Any) -> Summary: ...

    @overload
    def summarize(self, documents: Iterable[Row], method: str | None = None, **options: Any) -> Iterator[Summary]: ...

    def summarize(self, documents: Any, method: str | None = None, **options: Any) -> Summary | Iterator[Summary]:
        """One text or row gives a Summary, or raises FaithsumError.

        An iterable of them gives a lazy iterator in input order, where a row that fails has its `error` set.
        """
        return self._run(documents, Options.parse(SUMMARIZE, options | {"method": method}))

    @overload
    def cite(self, document: Row, summary: str | None = None, **options: Any) -> Summary: ...

    @overload
    def cite(self, document: Iterable[Row], summary: None = None, **options: Any) -> Iterator[Summary]: ...

    def cite(self, document: Any, summary: str | None = None, **options: Any) -> Summary | Iterator[Summary]:
        """Finds the source sentences behind each sentence of a summary that came from anywhere.

        Takes a document and its summary, or rows that each have a `summary`, as `summarize` takes them.
        """
        if summary is not None:
            if not isinstance(document, str | Mapping):
                raise FaithsumError("`summary` goes with one document; for several, give each row its own `summary`")
            document = {**({"document": document} if isinstance(document, str) else document), "summary": summary}
        return self._run(document, Options.parse(CITE, options))

    def _set_up(self, model: Any, tokenizer: Any) -> None:
        self._source, self._preparer = model, Preparer(tokenizer)

    def _model(self) -> tuple[Model, ModelInfo]:
        """A user's own model is looked at again on each call, since it may have changed."""
        if isinstance(self._source, Model):
            return self._source, self._info
        return prepare(self._source), ModelInfo.of(self._source, self._preparer.encoder.tokenizer)

    def _run(self, items: Any, options: Options) -> Summary | Iterator[Summary]:
        single = isinstance(items, str | Mapping)
        if not single and (isinstance(items, bytes) or not isinstance(items, Iterable)):
            raise FaithsumError(f"expected a text, a row or an iterable of them, not {type(items).__name__}")
        results = prepare_method(self, options).results([items] if single else items)
        if not single:
            return results
        (result,) = results
        if result.error is not None:
            raise FaithsumError(result.error)
        return result


def owning(loaded: LoadedModel, kind: type[Summarizer] = Summarizer) -> Summarizer:
    """A summariser that holds our own model, and no transformers model beside it."""
    summarizer = kind.__new__(kind)
    summarizer._set_up(loaded.model, loaded.tokenizer)
    summarizer._info = loaded.info
    return summarizer


def prepare_method(summarizer: Summarizer, options: Options) -> PreparedMethod:
    return summarizer._preparer.prepare(*summarizer._model(), options)


def calibrate(summarizer: Summarizer, documents: Iterable[Document] | None, memory: str | Budget | None) -> Calibration:
    """On the bundled documents, if none are given."""
    return summarizer._preparer.calibrate(*summarizer._model(), documents, Budget.of(memory))


def summarize_variants(
    summarizer: Summarizer, rows: Iterable[Any], variants: Sequence[Options], numbers: Iterable[int] | None = None
) -> Iterator[list[Summary]]:
    """For each row, a Summary for each variant. They share drafts and the cache. `numbers` are ids for the rows."""
    model, info = summarizer._model()
    methods = [summarizer._preparer.prepare(model, info, variant) for variant in variants]
    numbered = enumerate(rows) if numbers is None else zip(numbers, rows, strict=True)
    recipes = (together([method.recipe(row, index) for method in methods]) for index, row in numbered)
    return iter(Run(model, recipes, min((method.limits for method in methods), key=lambda each: each.cache_tokens)))
