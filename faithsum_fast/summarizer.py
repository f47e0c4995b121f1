"""The public class for summarising and citing."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import torch

from faithsum_fast.attribution import heads
from faithsum_fast.checking.support import Checker
from faithsum_fast.engine.limits import Limits
from faithsum_fast.engine.loop import Run
from faithsum_fast.engine.requests import Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods import calibrating
from faithsum_fast.methods.bart import BartRecipes, Checkpoint
from faithsum_fast.methods.base import Parts, Recipes
from faithsum_fast.methods.long import Fitted
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.rows import Fill, result_for
from faithsum_fast.methods.settings import (
    BART_OPTIONS,
    CITE_OPTIONS,
    CITE_SOURCES,
    DEFAULT_MODEL,
    GUIDED,
    POOLED_SOURCES,
    PROMPT_OPTIONS,
    Settings,
    check_choice,
    check_count,
    refuse_options,
)
from faithsum_fast.methods.sharing import together
from faithsum_fast.methods.verified import VerifiedRecipes
from faithsum_fast.models.base import Model
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.prepare import prepare
from faithsum_fast.models.pretrained import LoadedModel, load_model
from faithsum_fast.results.columns import take_columns
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import Document, splitter

Row = str | Mapping[str, Any]

_log = logging.getLogger("faithsum_fast")


class Work(NamedTuple):
    """A method, set up on a model."""

    model: Model
    record: dict[str, Any]  # the settings that its results hold
    fill: Fill
    limits: Limits

    def recipe(self, item: Any, number: int) -> Recipe[Summary]:
        return result_for(item, number, self.record, self.fill)

    def results(self, items: Iterable[Any], first: int = 0) -> Iterator[Summary]:
        """Rows with no `id` are numbered from `first`."""
        recipes = (self.recipe(item, number) for number, item in enumerate(items, first))
        return iter(Run(self.model, recipes, self.limits))


class Summarizer:
    """Summarises documents with a language model. The options are listed in docs/usage.md."""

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
        return self._run(documents, options | {"method": method}, citing=False)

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
        return self._run(document, options, citing=True)

    def _set_up(self, model: Any, tokenizer: Any) -> None:
        self._encoder, self._source = ChatEncoder(tokenizer, enable_thinking=False), model
        self._checkers: dict[tuple[str, torch.dtype, torch.device], Checker] = {}
        self._unstored: dict[str, heads.Calibration] = {}

    @property
    def _checkpoint(self) -> Checkpoint | None:
        return None if self._info.generation is None else Checkpoint(self._info.generation, self._info.prefix)

    def _model(self) -> Model:
        if isinstance(self._source, Model):
            return self._source
        model = prepare(self._source)
        self._info = ModelInfo.of(self._source, self._encoder.tokenizer)
        return model

    def _settings(self, options: dict[str, Any], citing: bool) -> tuple[Settings, dict[str, Any]]:
        """The settings for this kind of model, and those that its results record."""
        if (checkpoint := self._checkpoint) is None:
            refuse_options(options, BART_OPTIONS, "a decoder-only model")
            settings = Settings.of(options)
            return settings, settings.record(citing, BART_OPTIONS)
        pooled = citing or options.get("attribution") in POOLED_SOURCES
        refused = PROMPT_OPTIONS if pooled else PROMPT_OPTIONS | {"attribution": None}
        refuse_options(options, refused, "BART or PROM, which decode by their generation config")
        if not citing:
            checkpoint.refuse_unfollowed()
        settings = Settings.of(checkpoint.defaults(options.get("max_new_tokens")) | options)
        return settings, settings.record(citing, PROMPT_OPTIONS)

    def _work(self, model: Model, options: Mapping[str, Any], citing: bool) -> Work:
        options, columns, limits = parse_options(options, citing)
        settings, recorded = self._settings(options, citing)
        record = {"model": self._info.name, "dtype": str(model.dtype).removeprefix("torch."), **recorded}
        record |= {"revision": self._info.revision} if self._info.revision else {}
        record |= {"columns": columns} if columns else {}
        parts = Parts(self._encoder, model.config, self._info.end_tokens)
        splitter()  # its imports take about 80 MiB, which the budget must see
        if settings.checks:
            key = os.fspath(settings.checker), model.dtype, model.device
            self._checkers[key] = self._checkers.get(key) or Checker.load(*key)
            parts = parts._replace(checker=self._checkers[key])
        for checker in self._checkers.values():
            limits["memory"] = limits["memory"].counting(checker.sizes)
        prompted = not citing and self._checkpoint is None
        scores_by_heads = settings.attribution == "heads" and (not prompted or settings.method in GUIDED)
        if scores_by_heads or (prompted and settings.citations):
            record["heads"] = self._calibration(model, settings.heads, limits["memory"]).heads
            parts = parts._replace(heads=record["heads"])
        recipes = (self._recipes_of(each, parts) for each in (settings, replace(settings, check=False)))
        fitted = Fitted(next(recipes), next(recipes), self._encoder, citing)
        return Work(model, record, fitted.fill, Limits.of(model, **limits, new_tokens=settings.max_new_tokens))

    def _recipes_of(self, settings: Settings, parts: Parts) -> Recipes:
        if self._checkpoint is not None:
            return BartRecipes(settings, parts, self._checkpoint)
        return (VerifiedRecipes if settings.method == "verified" else PromptedRecipes)(settings, parts)

    def _calibration(self, model: Model, path: str | os.PathLike[str] | None, memory: Budget) -> heads.Calibration:
        if path is not None:
            named = heads.Calibration.read(Path(path))
            if named.fingerprint != self._info.fingerprint:
                _log.warning("%s was made for %s, whose weights are not those of this model.", path, named.model)
            return named
        if found := heads.stored(self._info.fingerprint) or self._unstored.get(self._info.fingerprint):
            return found
        _log.warning(
            "%s has no calibration of its citing heads. Making one, once; it may take minutes.", self._info.name
        )
        found, path = self._calibrate(model, None, memory), heads.own_path(self._info.fingerprint)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            found.write(path)
        except OSError as error:
            _log.warning("The calibration cannot be stored, so the next process will make it again: %s", error)
            self._unstored[self._info.fingerprint] = found
        return found

    def _calibrate(self, model: Model, documents: Iterable[Document] | None, memory: Budget) -> heads.Calibration:
        documents = calibrating.bundled_documents() if documents is None else documents
        passages = calibrating.passages_of(documents, self._encoder, model.config.context)
        settings = calibrating.settings_for(model.config)
        recipes = self._recipes_of(settings, Parts(self._encoder, model.config, self._info.end_tokens))
        chosen, statements = calibrating.choose_heads(model, recipes, passages, memory)
        return heads.Calibration(self._info.name, self._info.fingerprint, chosen, statements)

    def _run(self, items: Any, options: dict[str, Any], citing: bool) -> Summary | Iterator[Summary]:
        single = isinstance(items, str | Mapping)
        if not single and (isinstance(items, bytes) or not isinstance(items, Iterable)):
            raise FaithsumError(f"expected a text, a row or an iterable of them, not {type(items).__name__}")
        results = work_of(self, options, citing).results([items] if single else items)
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


def work_of(summarizer: Summarizer, options: Mapping[str, Any], citing: bool) -> Work:
    return summarizer._work(summarizer._model(), options, citing)


def calibrate(
    summarizer: Summarizer, documents: Iterable[Document] | None, memory: str | Budget | None
) -> heads.Calibration:
    """On the bundled documents, if none are given."""
    return summarizer._calibrate(summarizer._model(), documents, Budget.of(memory))


def summarize_variants(
    summarizer: Summarizer,
    rows: Iterable[Any],
    variants: Sequence[Mapping[str, Any]],
    batch_size: int | None = None,
    memory: int | str | Budget | None = None,
    citing: bool = False,
    numbers: Iterable[int] | None = None,
) -> Iterator[list[Summary]]:
    """For each row, a Summary for each variant (keywords of `summarize` or `cite`). They share drafts and the cache."""
    model, limits = summarizer._model(), {"batch_size": batch_size, "memory": memory}
    works = [summarizer._work(model, {**variant, **limits}, citing) for variant in variants]
    numbered = enumerate(rows) if numbers is None else zip(numbers, rows, strict=True)
    recipes = (together([work.recipe(row, index) for work in works]) for index, row in numbered)
    return iter(Run(model, recipes, min((work.limits for work in works), key=lambda each: each.cache_tokens)))


def parse_options(options: Mapping[str, Any], citing: bool) -> tuple[dict[str, Any], dict[str, str], dict[str, Any]]:
    """Checks the keywords of `summarize` or `cite`. Returns the settings given, the columns, and those for Limits."""
    rest = dict(options)
    columns, batch_size, memory = take_columns(rest), rest.pop("batch_size", None), Budget.of(rest.pop("memory", None))
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    speculate = None if citing else rest.pop("speculate", None)
    if not isinstance(speculate, bool | None):
        raise FaithsumError(f"speculate must be True or False, not {speculate!r}")
    given = {name: value for name, value in rest.items() if value is not None}
    # The default limit depends on the model, so a minimum is checked against it later.
    limit = {} if citing or "max_new_tokens" in given else {"max_new_tokens": sys.maxsize}
    settings = Settings.of(rest | limit, CITE_OPTIONS if citing else None)
    if citing:
        check_choice("attribution for citing", settings.attribution, CITE_SOURCES)
    return given, columns, {"batch_size": batch_size, "memory": memory, "speculate": speculate is not False}
