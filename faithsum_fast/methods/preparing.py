"""Sets a method up on a model: its settings, checker, calibration and recipes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from faithsum_fast.attribution.heads import Calibration
from faithsum_fast.calls.inputs import characters, copied, needs_thread
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.checking.support import Checker
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Recipe
from faithsum_fast.engine.threads import Guard
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods import calibrating
from faithsum_fast.methods.answers import AnswerRecipes
from faithsum_fast.methods.bart import BartRecipes, Checkpoint
from faithsum_fast.methods.base import MethodContext, Recipes
from faithsum_fast.methods.changes import Changes
from faithsum_fast.methods.coverage import narrowness
from faithsum_fast.methods.determinism import require_determinism
from faithsum_fast.methods.listener import Listener
from faithsum_fast.methods.long import LongDocumentHandler
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.rows import Fill, result_for
from faithsum_fast.methods.sections import SectionWriter
from faithsum_fast.methods.settings import BART_OPTIONS, PROMPT_OPTIONS, Settings
from faithsum_fast.methods.tasks import Task
from faithsum_fast.methods.verified import VerifiedRecipes
from faithsum_fast.models.base import Model
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.ops.products import at_least_eight_bits
from faithsum_fast.options import Options
from faithsum_fast.results.columns import STEERING_ROLES
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.templates import Template


class PreparedMethod(NamedTuple):
    """One call's options, set up on a model. It makes a recipe for each row, and keeps nothing from one to the next."""

    engine: Engine
    record: dict[str, Any]  # the settings that its results hold
    fill: Fill
    quota: Quota
    input_thread: bool

    def recipe(self, item: Any, number: int) -> Recipe[Summary]:
        """`number` is the id of a row that has none. The recipe never raises: a failure is its result's `error`."""
        return result_for(copied(item), number, self.record, self.fill)

    def results(self, items: Iterable[Any], first: int = 0) -> Iterator[Summary]:
        """In input order. Rows with no `id` are numbered from `first`."""
        in_thread = self.input_thread and needs_thread(items)
        return in_order(
            self.engine, self.quota, items, lambda item, n: self.recipe(item, first + n), characters, in_thread
        )

    def again(self) -> "PreparedMethod":
        """For another call with the same options, since a quota serves one."""
        return self._replace(quota=replace(self.quota, closed=False))


class Preparer:
    """Owns what methods need besides the model, from one call to the next: the tokenizer, checkers and calibrations.

    The engine is passed to each call, since a user's own model may have changed in between.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.encoder = ChatEncoder(tokenizer, enable_thinking=False)
        self._checkers: dict[tuple[str, torch.dtype, torch.device, str | None], Checker] = {}
        self._calibrations = calibrating.Calibrations()
        self._guard = Guard()

    def prepare(self, engine: Engine, info: ModelInfo, options: Options) -> PreparedMethod:
        with self._guard.lock:  # threads that start together must not each load the checker or calibrate
            return self._prepare(engine, info, options)

    def _prepare(self, engine: Engine, info: ModelInfo, options: Options) -> PreparedMethod:
        model = engine.model
        settings, recorded, needs_calibration = _settle(options, info)
        record = {"model": info.name, "dtype": str(model.dtype).removeprefix("torch."), **recorded}
        record |= {"revision": info.revision} if info.revision else {}
        record |= {"quantize": model.quantize} if model.quantize else {}
        record |= {"draft_model": engine.draft.name} if engine.draft else {}
        record |= {"columns": options.columns} if options.columns else {}
        record |= {"date": settings.date} if settings.date and self.encoder.prints_date else {}
        settings.splitting.load()  # imported now, so that the memory budget counts it
        checker, memory = self._checker(model, settings), options.memory
        if settings.deterministic:
            require_determinism(model, checker)
        for loaded in self._checkers.values():
            memory = memory.counting(loaded.sizes)
        if needs_calibration:
            calibrate = partial(self.calibrate, engine, info, None, memory)
            record["heads"] = options.heads or self._calibrations.find(info, settings.heads, calibrate).heads
        encoder = self.encoder.on_date(settings.date)
        context = MethodContext(encoder, model.config, info.end_tokens, record.get("heads"), checker, options.listener)
        fill = _fill(options.task, settings, context, info)
        quota = engine.quota(options.batch_size, memory, options.speculate, settings.max_new_tokens)
        return PreparedMethod(engine, record, fill, quota, options.input_thread)

    def calibrate(
        self, engine: Engine, info: ModelInfo, documents: Iterable[Document] | None, memory: Budget
    ) -> Calibration:
        """Chooses the citing heads on these documents, or on the bundled ones."""
        model, documents = engine.model, calibrating.bundled_documents() if documents is None else documents
        passages = calibrating.passages_of(documents, self.encoder, model.config.context)
        context = MethodContext(self.encoder, model.config, info.end_tokens)
        recipes = _recipes(calibrating.settings_for(model.config), context, info)
        return Calibration(info.name, info.fingerprint, *calibrating.choose_heads(engine, recipes, passages, memory))

    def _checker(self, model: Model, settings: Settings) -> Checker | None:
        if not settings.checks:
            return None
        key = os.fspath(settings.checker), model.dtype, model.device, at_least_eight_bits(model.quantize)
        if key not in self._checkers:
            self._checkers[key] = Checker.load(*key)
        return self._checkers[key]


def _settle(options: Options, info: ModelInfo) -> tuple[Settings, dict[str, Any], bool]:
    """The settings on this kind of model, those that results record, and whether they use calibrated heads."""
    task = options.task
    if (checkpoint := Checkpoint.of(info)) is None:
        options.refuse(BART_OPTIONS, "a decoder-only model")
        settings = options.with_defaults({"max_new_tokens": options.settings.default_new_tokens})
        return settings, settings.record(task.settings, BART_OPTIONS), task.needs_calibration(settings)
    options.refuse(PROMPT_OPTIONS, checkpoint.KIND)
    if own := [role for role in STEERING_ROLES if role in options.columns]:
        raise FaithsumError(f"`{own[0]}_column` does not apply to {checkpoint.KIND}")
    task.check_checkpoint(options.settings, checkpoint)
    limit = options.settings.max_new_tokens if "max_new_tokens" in options.given else None
    settings = options.with_defaults(checkpoint.defaults(limit) | {"style": "brief"})  # which sets no length of its own
    return settings, settings.record(task.settings, PROMPT_OPTIONS), settings.source.calibrated


def _fill(task: Task, settings: Settings, context: MethodContext, info: ModelInfo) -> Fill:
    """A document can change a few settings. Those that agree on them share one handler."""

    def reader(own: Settings, listener: Listener | None) -> LongDocumentHandler:
        system = own.system and Template(own.system, own.question).filled().text
        steered = context._replace(encoder=context.encoder.with_system(system), listener=listener)
        return LongDocumentHandler(task, own, steered, partial(_recipes, info=info))

    @lru_cache(16)
    def handler(changes: Changes) -> LongDocumentHandler | SectionWriter:
        whole = reader(own := changes.applied_to(settings), context.listener)
        in_sections = task.writes and own.sizes_itself and own.question is None
        return SectionWriter(own, whole, reader, context.listener) if in_sections else whole

    most = min(settings.key_sentences, context.config.context)
    # Refuses settings that the model cannot follow, before any row is read.
    handler(Changes(most, settings.max_sentences, settings.question))

    def fill(document: Document, result: Summary) -> Recipe[None]:
        yield from handler(changes := Changes.of(settings, context.config.context, document, result)).fill(
            document, result
        )
        if task.writes and changes.question is None and (warning := narrowness(document, result)):
            result.warnings.append(warning)

    return fill


def _recipes(settings: Settings, context: MethodContext, info: ModelInfo) -> Recipes:
    if (checkpoint := Checkpoint.of(info)) is not None:
        return BartRecipes(settings, context, checkpoint)
    if settings.question is not None and settings.sizes_itself:
        return AnswerRecipes(settings, context)
    return (VerifiedRecipes if settings.decoding.repairs else PromptedRecipes)(settings, context)
