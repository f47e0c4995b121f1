"""The recipes in progress: starting them in turn, and passing on their requests and results."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.oom import is_out_of_memory
from faithsum_fast.engine.requests import Call, Finished, Fork, Recipe, Request, advance
from faithsum_fast.engine.scheduler import Scheduler
from faithsum_fast.engine.states import STATES, RequestState
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ModelConfig


class ForkState(RequestState):
    children: list["RecipeState"]
    left: int  # of them that have not ended


@dataclass(eq=False)
class RecipeState:
    """Owns a recipe and the requests that it last made. Its handle gets its result, or the exception that ended it."""

    recipe: Recipe[Any]
    quota: Quota
    handle: Future[Any]
    fork: ForkState | None = None  # the request of another recipe that it is a part of
    requests: list[RequestState] | None = None  # None before it starts, and while its own code runs
    started: bool = False


class RecipeQueue:
    """Owns every unfinished recipe. Calls take turns to start one, so a long list does not shut out a single text."""

    def __init__(self, config: ModelConfig, scheduler: Scheduler) -> None:
        self._config, self._scheduler = config, scheduler
        self.live: dict[Future[Any], RecipeState] = {}
        self.active: dict[RecipeState, None] = {}  # at work: started, and not waiting for forked recipes
        self.calls: list[RequestState] = []  # for other models
        self.ended = 0
        self._waiting: dict[Quota, deque[RecipeState]] = {}
        self._ready: dict[RecipeState, None] = {}  # their requests are done, and they have yet to hear

    def add(self, state: RecipeState) -> None:
        self.live[state.handle] = state
        self._waiting.setdefault(state.quota, deque()).append(state)

    def start_next(self, background: bool = False) -> bool:
        """Sets one more recipe to work, if one waits and the batch has room. Background calls take none from others."""
        if not (waiting := {quota: queue for quota, queue in self._waiting.items() if quota.background == background}):
            return False
        config = self._scheduler.config
        count = sum(config.after_oom or each.quota.background == background for each in self.active)
        if count >= config.batch_size and (config.after_oom or all(count >= each.batch_size for each in waiting)):
            return False
        for quota, queue in waiting.items():
            if count < quota.batch_size or sum(each.quota is quota for each in self.active) < quota.batch_size:
                state = queue.popleft()
                del self._waiting[quota]
                if queue:
                    self._waiting[quota] = queue
                if state.started:
                    self._queue(state, again=True)
                else:
                    self.resume(state, None)
                return True
        return False

    def finished(self, requests: Iterable[RequestState]) -> None:
        for request in requests:
            state: Any = request.owner
            if request in (state.requests or ()) and (_failed(request) or all(each.done for each in state.requests)):
                self._ready[state] = None

    def resume_ready(self) -> bool:
        """Sends recipes their results, or the first error among them. False if none was ready."""
        resumed = bool(self._ready)
        while self._ready:
            self._ready.pop(state := next(iter(self._ready)))
            results = [each.result for each in state.requests or ()]
            self.resume(state, next((each for each in results if isinstance(each, Exception)), results))
        return resumed

    def run_calls(self) -> None:
        """Calls each function once with all its items. If that fails, it tries each request alone."""
        for function in dict.fromkeys(call.request.function for call in self.calls):
            tries = [[call for call in self.calls if call.request.function == function]]
            for calls in tries:
                try:
                    results = iter(list(function([item for call in calls for item in call.request.items])))
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    if len(calls) > 1:
                        tries += [[call] for call in calls]
                    else:
                        calls[0].finish(error)
                    continue
                for call in calls:
                    call.finish(list(islice(results, len(call.request.items))))
        calls, self.calls = self.calls, []
        self.finished(calls)

    def end(self, state: RecipeState, outcome: Finished | BaseException | None) -> None:
        """Frees all that the recipe holds, and gives its handle the outcome. None cancels it."""
        self._withdraw(state)
        self._scheduler.forget(state)
        with suppress(InvalidStateError):  # its caller may have cancelled the handle already
            if isinstance(outcome, Finished):
                state.handle.set_result(outcome.value)
            elif outcome is None:
                state.handle.cancel()
            else:
                state.handle.set_exception(outcome)
        if self.live.pop(state.handle, None) and (fork := state.fork) and outcome is not None and not fork.done:
            fork.left -= 1
            if not isinstance(outcome, Finished):
                fork.finish(outcome)
            elif not fork.left:
                fork.finish([child.handle.result() for child in fork.children])
            self.finished([fork] if fork.done else [])
        self.ended += outcome is not None

    def at_work(self) -> list[RecipeState]:
        """Those that have used the device."""
        calling = {call.owner for call in self.calls}
        return [state for state in self.live.values() if state in calling or self._scheduler.has_admitted(state)]

    def restart(self, scheduler: Scheduler) -> None:
        """Queues every recipe again for a new scheduler. Only its unfinished requests are repeated."""
        self._scheduler, self.active, self.calls, self._waiting, self._ready = scheduler, {}, [], {}, {}
        for state in sorted(self.live.values(), key=lambda state: not (state.started or state.fork)):
            self.add(state)
        for state in list(self.live.values()):
            # Ctrl-C may have come while the recipe's own code ran, or between ending a forked one and counting it.
            forks = [each for each in state.requests or () if isinstance(each, ForkState) and not each.done]
            torn = any(not 0 < sum(c.handle in self.live for c in f.children) == f.left for f in forks)
            if state.started and (state.requests is None or torn):
                self.end(state, FaithsumError("the work on this input was interrupted"))

    def resume(self, state: RecipeState, answer: list[Any] | Exception | None) -> None:
        """Runs the recipe up to its next requests, and queues them. One that cannot run is raised in the recipe."""
        self._withdraw(state)
        state.started = True
        while state.requests is None:
            try:
                asked = advance(state.recipe, answer)
            except Exception as error:
                return self.end(state, error)
            if isinstance(asked, Finished):
                return self.end(state, asked)
            try:
                state.requests, answer = [self._state_of(request, state) for request in asked] or None, []
            except Exception as error:
                answer = error.with_traceback(None) if isinstance(error, FaithsumError) else error
        self._queue(state, again=False)

    def _state_of(self, request: Request, owner: RecipeState) -> RequestState:
        kind = ForkState if isinstance(request, Fork) else STATES.get(type(request), RequestState)
        state = kind(request, owner, owner.quota, self._config)
        if isinstance(state, ForkState):
            state.children = [RecipeState(recipe, owner.quota, Future(), state) for recipe in state.request.recipes]
            state.left = len(state.children)
        return state

    def _queue(self, state: RecipeState, again: bool) -> None:
        """Passes on the recipe's unfinished requests. `again` starts them afresh, after a restart."""
        self.active[state], requests = None, state.requests or []
        for index, each in enumerate(requests):
            if each.done:
                continue
            if isinstance(each, ForkState):
                self.active.pop(state, None)
                if not again:
                    self.live.update((child.handle, child) for child in each.children)
                    self._waiting.setdefault(state.quota, deque()).extendleft(reversed(each.children))
            elif isinstance(each.request, Call):
                self.calls.append(each)
            else:
                requests[index] = self._state_of(each.request, state) if again else each
                self._scheduler.add(requests[index])
        self.finished(each for each in requests if each.done)

    def _withdraw(self, state: RecipeState) -> None:
        """Takes the recipe out of every queue, and its unfinished requests with it."""
        requests, state.requests = state.requests or (), None
        for request in requests:
            if isinstance(request, ForkState):
                for child in request.children:
                    self.end(child, None)
                request.children = []
            elif not request.done:
                self.calls = [call for call in self.calls if call is not request]
                self._scheduler.remove(request)
        self._ready.pop(state, None)
        if state in self.active:
            del self.active[state]
        elif state.handle in self.live and state in (queue := self._waiting.get(state.quota, deque())):
            queue.remove(state)
            if not queue:
                del self._waiting[state.quota]


def _failed(request: RequestState) -> bool:
    return isinstance(request.result, Exception)
