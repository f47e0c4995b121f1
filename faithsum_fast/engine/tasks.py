"""The recipes in progress, and the jobs that they are waiting for."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from faithsum_fast.engine import jobs
from faithsum_fast.engine.cache import Lease, PrefixCache
from faithsum_fast.engine.limits import Limits
from faithsum_fast.engine.requests import Generate, Recipe, Request
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import Model

RESULTS_HELD = 8  # times the batch size: how far recipes may run ahead of one that is slow to finish


@dataclass(eq=False)
class Task:
    recipe: Recipe[Any]
    parent: "tuple[Task, jobs.Forking, int] | None" = None  # and this one's place among its results
    requests: Sequence[Request] = ()  # those that it last made
    round: list[jobs.Job] = field(default_factory=list)  # one for each
    kept: list[Lease] = field(default_factory=list)
    started: bool = False
    finished: bool = False
    result: Any = None

    @property
    def waits_for_others(self) -> bool:
        return any(isinstance(job, jobs.Forking) and not job.done for job in self.round)


Queued = tuple[Task, jobs.Job]


class Tasks:
    def __init__(self, model: Model, recipes: Iterable[Recipe[Any]], limits: Limits, cache: PrefixCache) -> None:
        self._model, self._recipes, self.limits, self.cache = model, iter(recipes), limits, cache
        self.in_order: deque[Task] = deque()  # the caller's, until their results are taken
        self.live: dict[Task, None] = {}  # the unfinished ones, oldest first
        self.continuing: deque[Queued] = deque()  # these go first, since they free memory
        self.new: deque[Queued] = deque()
        self.calls: list[tuple[Task, jobs.Calling]] = []
        self._forked: deque[Task] = deque()  # not yet taken
        self._parents: set[Task] = set()
        self._answered: deque[Task] = deque()  # their rounds are over, and their recipes have yet to hear

    def take(self) -> Task | None:
        """Starts another recipe, if the batch has room."""
        batch_size = self.limits.batch_size
        if self._forked:
            if len(self.live) - len(self._parents) >= batch_size:
                return None
            task = self._forked.popleft()
        elif (
            len(self.live) >= batch_size
            or len(self.in_order) >= RESULTS_HELD * batch_size
            or (recipe := next(self._recipes, None)) is None
        ):
            return None
        else:
            self.in_order.append(task := Task(recipe))
        self.live[task] = None
        self._resume(task, None)
        return task

    def ended(self, tasks: Iterable[Task]) -> None:
        """Some job of each of these is done."""
        self._answered.extend(task for task in dict.fromkeys(tasks) if all(job.done for job in task.round))

    def answer(self) -> None:
        while self._answered:
            task = self._answered.popleft()
            self._resume(task, [job.result for job in task.round])

    def fail(self, task: Task, error: FaithsumError) -> None:
        """Raises the error in a recipe that has no job running."""
        self.continuing, self.new = (deque(q for q in own if q[0] is not task) for own in (self.continuing, self.new))
        self.calls = [(other, call) for other, call in self.calls if other is not task]
        self._resume(task, error)

    def release_kept(self, task: Task) -> None:
        while task.kept:
            self.cache.release(task.kept.pop())

    def restart(self, limits: Limits, cache: PrefixCache) -> None:
        """Queues every unfinished job anew, on an empty cache."""
        self.limits, self.cache, self.calls = limits, cache, []
        for queue in (self.continuing, self.new, self._answered):
            queue.clear()
        for task in self.live:
            task.started, task.kept = False, []
            for index, job in enumerate(task.round):
                if not job.done and not isinstance(job, jobs.Forking):
                    task.round[index] = jobs.start(task.requests[index], self._model, limits.logit_rows)
                    self._queue(task, task.round[index])
        self.ended(self.live)

    def _resume(self, task: Task, answer: Any) -> None:
        """Gives the recipe its results or an error, and queues what it asks for next."""
        while True:
            try:
                failed = isinstance(answer, FaithsumError)
                task.requests = task.recipe.throw(answer) if failed else task.recipe.send(answer)
            except StopIteration as stop:
                del answer  # an error's traceback holds this frame, and so would keep the cache alive
                self._finish(task, stop.value)
                return
            try:
                task.round = [self._start(request) for request in task.requests]
            except FaithsumError as error:
                answer = error
                continue
            if task.round:
                for job in task.round:
                    self._queue(task, job)
                return
            answer = []

    def _start(self, request: Request) -> jobs.Job:
        job = jobs.start(request, self._model, self.limits.logit_rows)
        if (
            isinstance(request, Generate)
            and (tokens := len(request.prompt) + request.reserve_tokens) > self.limits.cache_tokens
        ):
            raise self.limits.refusal(self._model, tokens)
        return job

    def _queue(self, task: Task, job: jobs.Job) -> None:
        if isinstance(job, jobs.Calling):
            self.calls.append((task, job))
        elif isinstance(job, jobs.Forking):
            self._parents.add(task)
            self._forked.extend(Task(recipe, (task, job, index)) for index, recipe in enumerate(job.recipes))
        else:
            (self.continuing if task.started else self.new).append((task, job))

    def _finish(self, task: Task, result: Any) -> None:
        task.finished, task.result, task.requests, task.round = True, result, (), []
        del self.live[task]
        self.release_kept(task)
        if task.parent is not None:
            parent, job, index = task.parent
            if job.record(index, result):
                if not parent.waits_for_others:
                    self._parents.discard(parent)
                self.ended([parent])
