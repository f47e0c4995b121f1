"""The engine: one batch and one cache for all callers of a model."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import main_thread
from typing import Any

import torch

from faithsum_fast.engine.batch import BatchBuilder, StepOutput
from faithsum_fast.engine.config import EngineConfig, Quota
from faithsum_fast.engine.drafting import Drafter, DraftModel
from faithsum_fast.engine.oom import Backoff, is_out_of_memory
from faithsum_fast.engine.recipes import RecipeQueue, RecipeState
from faithsum_fast.engine.requests import Recipe, Result
from faithsum_fast.engine.runner import ModelRunner
from faithsum_fast.engine.scheduler import Scheduler
from faithsum_fast.engine.threads import SharedLoop
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget, Footprint
from faithsum_fast.models.base import Model
from faithsum_fast.ops.backend import native
from faithsum_fast.ops.recording import free_graph_memory

MOST_HELD_STEPS = 128  # for which a checker's call waits for others to join it
ANSWER_SECONDS = 0.005  # for which a step waits for callers that choose their own tokens, so that they share it


class Engine(SharedLoop):
    """Owns a scheduler, a model runner and the recipes in progress, for as long as its model lives.

    Any thread may `submit` and `cancel`. Work advances while some thread calls `step` or waits in `run_until`.
    """

    before_step: Callable[[BatchBuilder], None] | None = None  # for profilers
    _deferred: Callable[[], StepOutput] | None  # collects the last step's output, once the next has started

    def __init__(self, model: Model, config: EngineConfig | None = None, draft: DraftModel | None = None) -> None:
        super().__init__()
        self.model, self.draft = model, draft
        self.config = config or EngineConfig.of(model, draft.model if draft else None)
        self._backoff, self._quotas, self._held_steps = Backoff(self.config), set[Quota](), 0
        self._set_up(self.config)
        self._recipes = RecipeQueue(model.config, self.scheduler)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache."""
        return Engine, (self.model, None, self.draft)

    def configure(self, config: EngineConfig) -> None:
        """For an owner that has no call open."""
        self.config, self._backoff = config, Backoff(config)

    def quota(
        self,
        batch_size: int | None = None,
        memory: int | Budget | None = None,
        speculate: bool = True,
        new_tokens: int = 128,
    ) -> Quota:
        """For one call. `memory` is in bytes, the weights included, and by default most of the device's."""
        model, config, footprint = self.model, self.config, Footprint.of(self.model)
        held = model.weight_bytes + self.runner.pool.resident_slots * footprint.slot_bytes
        more, drafted = {"graphs": self.runner.graph_bytes}, 0
        if drafter := self.drafter:
            held, drafted, more["draft model"] = held + drafter.held_bytes, drafter.slot_bytes, drafter.fixed_bytes
        total, others = Budget.of(memory).counting(more).resolve(model.device, held)
        tokens = footprint.cache_tokens(total, others, config.step_tokens, config.logit_rows, new_tokens, drafted)
        return Quota(batch_size or config.batch_size, tokens, speculate, footprint.slot_bytes + drafted)

    def submit(self, recipe: Recipe[Result], quota: Quota) -> Future[Result]:
        handle: Future[Result] = Future()
        handle.add_done_callback(self.wake)
        self._post(partial(self._add, RecipeState(recipe, quota, handle)))
        return handle

    def cancel(self, handle: Future[Any]) -> None:
        """Frees the recipe's slots now, or as soon as a step in progress has ended."""
        self._post(partial(self._cancel, handle))

    def close(self, quota: Quota) -> None:
        """Ends a call and its unfinished recipes. After the last call, only the kept prefixes and recordings stay."""
        quota.closed = True
        self._post(partial(self._close, quota))

    def run(self, recipe: Recipe[Result], quota: Quota) -> Result:
        """A whole call of one recipe."""
        try:
            self.run_until((handle := self.submit(recipe, quota)).done)
            return handle.result()
        finally:
            self.close(quota)

    async def run_async(self, recipe: Recipe[Result], quota: Quota) -> Result:
        """The same for asyncio. Cancelling the task cancels the recipe."""
        try:
            self.run_in_background(handle := self.submit(recipe, quota))
            return await asyncio.wrap_future(handle)
        finally:
            self.close(quota)

    def clear_cache(self) -> None:
        """Forgets every prefix that no request is using. With no call open, it gives back all but the weights."""
        self._post(lambda: self.scheduler.cache.evict() if self._quotas else self._restart())
        self._settle()

    def _step(self) -> bool:
        try:
            return self._advance()
        except Exception as error:
            if not is_out_of_memory(error):  # nobody's own fault, as far as can be told, so it ends all work under way
                self._restart()
                for state in [each for each in self._recipes.live.values() if each.started and not each.fork]:
                    self._recipes.end(state, error)
                return True
            cause = str(error).partition("\n")[0]
        self._recover(cause)  # outside the handler, whose traceback holds the failed step's tensors
        return True

    def _advance(self) -> bool:
        """Returns whether anything happened."""
        scheduler, recipes = self.scheduler, self._recipes
        self._backoff.grow(recipes.ended)
        scheduler.config = self.runner.config = self._backoff.config
        scheduler.cache.kept_slots = scheduler.config.kept_slots
        scheduler.take_answers()
        for background in (False, True):
            while scheduler.admit(background) and recipes.start_next(background):
                pass
        # Hold checker calls until they are half of the active requests, so they run as one batch.
        self._held_steps = self._held_steps + 1 if recipes.calls else 0
        if recipes.calls and (len(recipes.calls) >= scheduler.active or self._held_steps > MOST_HELD_STEPS):
            return self._run_calls()
        most_slots, behind = max((quota.cache_tokens for quota in self._quotas), default=0), self._deferred is not None
        if self.drafter:
            self.drafter.guess(scheduler, most_slots)
        if batch := scheduler.schedule():
            batch.has_placeholders = behind
            start = time.perf_counter()
            self._run(batch, most_slots)
            scheduler.pace(time.perf_counter() - start)
        elif behind:
            self._record_deferred()
        elif recipes.calls:
            return self._run_calls()
        recipes.finished(scheduler.take_finished())
        if batch and scheduler.config.overlap and scheduler.active:
            return True  # the recipes hear their results while the device works on the next step
        return recipes.resume_ready() or bool(batch) or behind

    def _run(self, batch: BatchBuilder, most_slots: int) -> None:
        scheduler = self.scheduler
        if self.before_step:
            self.before_step(batch)
        collect = self.runner.run(batch, scheduler.cache.slots.top, most_slots)
        if scheduler.config.overlap:
            self._work_ahead()
        self._record_deferred()
        if scheduler.config.overlap and scheduler.defer(batch):
            self._deferred = collect
        else:
            scheduler.record(collect())

    def _record_deferred(self) -> None:
        if collect := self._deferred:
            self._deferred = None
            self.scheduler.record_inside(collect())

    def _work_ahead(self) -> None:
        """Gets the next step's requests ready."""
        self._recipes.resume_ready()
        while self.scheduler.waiting_tokens <= self.scheduler.config.step_tokens and self._recipes.start_next():
            pass

    def _run_calls(self) -> bool:
        with self.runner.on_device():
            self._recipes.run_calls()
        self._recipes.resume_ready()
        return True

    def _pause(self) -> None:
        asked, recent = [each.request.exchange for each in self.scheduler.asking], time.monotonic() - ANSWER_SECONDS
        if asked and self.scheduler.active > 1:
            self._wait_for(lambda: not any(each.open and each.asked_at > recent for each in asked), ANSWER_SECONDS)

    def _recover(self, cause: str) -> None:
        """All unfinished requests start again, fewer at a time."""
        at_work = self._recipes.at_work()
        shrunk = self._backoff.shrink(len(at_work), self._recipes.ended)
        self._restart()
        for state in () if shrunk else at_work:
            alone = "the device ran out of memory on this input alone: free some, or use a smaller model or dtype"
            self._recipes.resume(state, FaithsumError(f"{alone} ({cause})"))

    def _set_up(self, config: EngineConfig) -> None:
        self.scheduler, self.runner = Scheduler(config), ModelRunner(self.model, config)
        self.drafter = Drafter(self.draft.model, self.model, config) if self.draft else None
        self._deferred = None

    def _restart(self) -> None:
        self._set_up(self._backoff.config)
        self._recipes.restart(self.scheduler)
        if self.model.device.type == "cuda":
            free_graph_memory()

    def _add(self, state: RecipeState) -> None:
        if state.quota.closed:
            return self._recipes.end(state, state.quota.closing())
        if not self._quotas and state.quota.cache_tokens < self.config.kept_slots:
            self._shrink(state.quota.cache_tokens)  # what earlier calls left must fit this one's budget too
        self._quotas.add(state.quota)
        self._recipes.add(state)

    def _cancel(self, handle: Future[Any]) -> None:
        if state := self._recipes.live.get(handle):
            self._recipes.end(state, None)

    def _close(self, quota: Quota) -> None:
        for state in [each for each in self._recipes.live.values() if each.quota is quota and not each.fork]:
            self._recipes.end(state, quota.closing())
        was_last = self._quotas == {quota}
        self._quotas.discard(quota)
        if was_last:
            self._record_deferred()
            self._backoff.reset()
            self._shrink(min(self.config.kept_slots, quota.cache_tokens))
            native.release_threads()  # the next call may come from another thread, which has a team of its own

    def _forked(self) -> None:
        for quota in [each for each in self._quotas if each.thread != main_thread().ident]:
            quota.closed = True
            self._close(quota)

    def _shrink(self, slots: int) -> None:
        self.scheduler.cache.evict(slots)
        try:
            self.runner.shrink(slots)
            if self.drafter:
                self.drafter.shrink(slots)
        except torch.OutOfMemoryError:  # a GPU's smaller pool is allocated before the larger one is freed
            self._restart()
