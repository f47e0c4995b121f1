"""The model behind the routes, and the thread that loads it and then steps its engine."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal

from faithsum_fast.corpus.workers import loaded_within
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.requests import Recipe
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.listener import Listener
from faithsum_fast.methods.preparing import PreparedMethod
from faithsum_fast.methods.tasks import SUMMARIZE, Task
from faithsum_fast.options import Options
from faithsum_fast.server.config import BODIES_AT_ONCE, BYTES_A_BODY_BYTE, Limits, ModelChoice
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.metrics import Metrics
from faithsum_fast.server.uploads import READER_BYTES, READERS
from faithsum_fast.summarizer import parts_of, prepare_method

HEARTBEAT_SECONDS = 15  # proxies close a stream that stays silent
BACKGROUND_CACHE = 0.75  # the share of the cache that long requests may use, which leaves room for short ones
BACKGROUND_BATCH = 0.25  # and each one's share of the batch
KEPT_BY_DEFAULT = 0.25  # the share of the cache that keeps prefixes, if nobody said how much memory is ours
_ANY = Budget(2**60)

_log = logging.getLogger("faithsum_fast")


class Job:
    """One request's work in the engine. The engine overwrites what is to be read, so it never waits for a client."""

    handle: Future[Any]

    def __init__(self, metrics: Metrics) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._first_token, self._queued_at = metrics.first_token, time.monotonic()
        self._has_text = False

    def wrote(self, *_: object) -> None:
        if not self._has_text:
            self._has_text = True
            self._first_token.observe(time.monotonic() - self._queued_at)
        self.touch()

    def touch(self, *_: object) -> None:
        """From any thread."""
        if not self._changed.is_set():
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._changed.set)

    async def changes(self) -> AsyncIterator[bool]:
        """Yields True when there may be more to read, and False after a long silence. It ends with the work."""
        while not self.handle.done():
            with suppress(TimeoutError):
                # Python 3.11's wait_for loses a cancellation that arrives together with the event.
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._changed.wait()
            changed = self._changed.is_set()
            self._changed.clear()
            if not self.handle.done():
                yield changed

    async def result(self) -> Any:
        async for _ in self.changes():
            pass
        return self.handle.result()


class Service:
    """Owns the model, its engine and the jobs in it. All but `state`, `start` and `stop` need it to be ready."""

    state: Literal["loading", "ready", "dead"] = "loading"
    failure: Exception | None = None  # to load

    def __init__(self, choice: ModelChoice, limits: Limits, metrics: Metrics) -> None:
        self.choice, self.limits, self.metrics = choice, limits, metrics
        self._handles, self._stopping = set[Future[Any]](), False

    def start(self, loaded: Callable[[], None]) -> None:
        """`loaded` is called once it is ready, or has failed to load."""
        self._thread = threading.Thread(target=self._run, args=(loaded,), name="faithsum engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        if self.state == "ready":
            self.engine.wake()
            self._thread.join()

    def require_ready(self) -> None:
        if self.state != "ready":
            cause = (
                "the model is still loading" if self.state == "loading" else "the engine has died: restart the server"
            )
            raise ApiError(503, cause, code=self.state)

    def method(self, task: Task, keywords: Mapping[str, Any], listener: Listener | None) -> PreparedMethod:
        """With the checker and the heads that were loaded at the start."""
        options = Options.parse(task, {**keywords, "checker": self.choice.checker})
        if options.settings.checks and not self.choice.check:
            name = "check" if options.settings.check else "method"
            raise ApiError.unsupported(name, "checking needs a server that was started with --check")
        # Its quota is replaced by ours, so this budget only has to be large enough.
        method = prepare_method(self._summarizer, replace(options, listener=listener, heads=self.heads, memory=_ANY))
        tokens = method.record.get("max_new_tokens", 0)
        if tokens > self.limits.new_tokens and "max_new_tokens" not in options.given:
            return self.method(task, {**keywords, "max_new_tokens": self.limits.new_tokens}, listener)
        self.check_new_tokens("max_new_tokens", tokens)
        return method

    def check_new_tokens(self, param: str, tokens: int) -> None:
        if tokens > (most := self.limits.new_tokens):
            raise ApiError(400, f"`{param}` is {tokens:,}, and this server's limit is {most:,}", param)

    def submit(
        self,
        job: Job,
        recipe: Recipe[Any],
        cleanup: ExitStack,
        salt: str | None,
        background: bool,
        speculate: bool = True,
    ) -> None:
        """The work is cancelled when `cleanup` closes."""
        self.require_ready()  # it may have died since the request began
        quota = replace(self._quota, salt=salt, speculate=speculate, background=background)
        if background:
            quota.cache_tokens = int(BACKGROUND_CACHE * quota.cache_tokens)
            quota.batch_size = max(1, int(BACKGROUND_BATCH * quota.batch_size))
        job.handle = self.engine.submit(recipe, quota)
        job.handle.add_done_callback(job.touch)
        self._handles.add(job.handle)
        cleanup.callback(self._end, job.handle, quota)
        self.require_ready()  # or while this was added

    def _end(self, handle: Future[Any], quota: Quota) -> None:
        self._handles.discard(handle)
        if self.state == "ready":
            self.engine.close(quota)

    def _run(self, loaded: Callable[[], None]) -> None:
        try:
            self._load()
        except Exception as error:
            self.state, self.failure = "dead", error
            return loaded()
        self.state = "ready"
        loaded()
        try:
            self.engine.run_until(lambda: self._stopping)
        except Exception:
            _log.exception("The engine has died.")
            self.state = "dead"
            for handle in list(self._handles):
                with suppress(InvalidStateError):
                    handle.set_exception(ApiError(503, "the engine died while it worked on this", code="dead"))

    def _load(self) -> None:
        """Loads and calibrates all that any request can need, and fixes the cache's size."""
        choice, bodies = self.choice, BODIES_AT_ONCE * BYTES_A_BODY_BYTE * self.limits.body_bytes
        budget = replace(Budget.of(choice.memory), whole_process=True)
        self._summarizer = loaded_within(
            budget, choice.model, choice.dtype, choice.device, choice.revision, choice.quantize, choice.draft_model
        )
        self.engine, self.info, self.encoder = parts_of(self._summarizer)
        if self.engine.model.device.type == "cpu":
            budget = budget.counting({"requests": bodies, "file readers": READERS * READER_BYTES})
        keywords = {name: getattr(choice, name) for name in ("heads", "check", "checker", "batch_size")}
        options = Options.parse(SUMMARIZE, keywords)
        method = prepare_method(self._summarizer, replace(options, memory=budget))
        self.heads, self._quota = method.record["heads"], method.quota
        kept = int(self._quota.cache_tokens * (1 if choice.memory else KEPT_BY_DEFAULT))
        self.engine.configure(replace(self.engine.config, batch_size=self._quota.batch_size, kept_slots=kept))
        slots = self.metrics.slots
        slots.labels("held").set_function(lambda: self.engine.scheduler.cache.held)
        slots.labels("kept").set_function(lambda: (cache := self.engine.scheduler.cache).slots.used - cache.held)
        slots.labels("allowed").set(self._quota.cache_tokens)
