"""Continuous batching: admit what fits, run one packed step, record, free what ended."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

from faithsum_fast.engine import jobs, oom
from faithsum_fast.engine.cache import PrefixCache
from faithsum_fast.engine.choosing import Choice, Chooser
from faithsum_fast.engine.decoding import Decoding
from faithsum_fast.engine.limits import Limits
from faithsum_fast.engine.replay import Replayer
from faithsum_fast.engine.requests import Lockstep, Recipe, Result
from faithsum_fast.engine.store import Store
from faithsum_fast.engine.streams import Batch
from faithsum_fast.engine.tasks import Queued, Task, Tasks
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ForwardBatch, Model
from faithsum_fast.ops.buffers import BufferPool

Outcome = TypeVar("Outcome")


class Run(Generic[Result]):
    """Iterates over the recipes' results in order, taking recipes only as there is room. It owns its cache."""

    def __init__(self, model: Model, recipes: Iterable[Recipe[Result]], limits: Limits) -> None:
        self._model, self._first_limits = model, limits
        self.before_step: Callable[[ForwardBatch], None] | None = None
        self._set_up(limits)
        self._tasks = Tasks(model, recipes, limits, self.cache)

    def _set_up(self, limits: Limits) -> None:
        self._limits, self.cache = limits, PrefixCache(limits.cache_tokens)
        self._store, self._buffers = Store(self._model, limits.cache_tokens, limits.frugal), BufferPool()
        self._running: list[Queued] = []  # in order of admission, apart from those in `_decoding`
        self._decoding, self._decoders = Decoding(), dict[int, Queued]()
        self._replayer = Replayer(self._model, limits.recorded_rows)

    def __iter__(self) -> Iterator[Result]:
        tasks = self._tasks
        while True:
            self._admit()
            # Calls wait for company until they are half of the work in hand.
            if tasks.calls and len(tasks.calls) >= len(self._running) + len(self._decoders):
                self._retire(self._on_device(self._call) or ())
            elif self._busy:
                self._step()
            elif not tasks.in_order:
                return
            else:
                tasks.answer()
            while tasks.in_order and tasks.in_order[0].finished:
                yield tasks.in_order.popleft().result

    @property
    def _busy(self) -> bool:
        return bool(self._running or self._decoders)

    def _step(self) -> None:
        collect = self._on_device(self._launch)
        if collect and self._limits.overlap:
            self._work_ahead()
        self._retire((collect and self._on_device(collect)) or ())

    def _call(self) -> Sequence[Queued]:
        for task, _ in self._tasks.calls:
            task.started = True
        jobs.call_together([job for _, job in self._tasks.calls])
        calls, self._tasks.calls = self._tasks.calls, []
        return calls

    def _on_device(self, work: Callable[[], Outcome]) -> Outcome | None:
        """None if memory ran out. All unfinished jobs then start again, fewer at a time."""
        try:
            with torch.inference_mode(), self._buffers.in_use():
                return work()
        except (MemoryError, RuntimeError) as error:
            # A Lockstep's caller has seen its tokens, so it cannot start again.
            seen = any(isinstance(request, Lockstep) for task in self._tasks.live for request in task.requests)
            if seen or not oom.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
        at_work = [task for task in self._tasks.live if task.started and not task.waits_for_others]
        smaller = oom.shrunk(self._limits, len(at_work))
        self._set_up(smaller or self._first_limits)  # a document that fails alone is no reason to slow the rest
        self._tasks.restart(self._limits, self.cache)
        torch.cuda.empty_cache()
        if smaller is None:
            alone = "the device ran out of memory on this input alone: free some, or use a smaller model or dtype"
            for task in at_work:
                self._tasks.fail(task, FaithsumError(f"{alone} ({cause})"))
        return None

    def _admit(self) -> None:
        # Admitting just over a step's work keeps memory low, and keeps the last prompt cached for the next to share.
        backlog, tasks = sum(_backlog(job) for _, job in self._running), self._tasks
        while backlog <= self._limits.step_tokens:
            if queue := tasks.continuing or tasks.new:
                task, job = queue[0]
                if not task.started and self._crowded():
                    return
                if self._attach(job, leave_room=not task.started and self._busy):
                    task.started = True
                    self._running.append(queue.popleft())
                    backlog += _backlog(job)
                elif self._busy:
                    return
                else:
                    self._make_room(task, job)
            elif not tasks.take():
                return

    def _crowded(self) -> bool:
        """After the batch has shrunk, more recipes are in hand than may be at work."""
        if not self._limits.frugal or not (self._busy or self._tasks.calls):
            return False
        return sum(task.started and not task.waits_for_others for task in self._tasks.live) >= self._limits.batch_size

    def _work_ahead(self) -> None:
        """Gets the next step's requests ready."""
        self._tasks.answer()
        waiting = sum(_backlog(job) for _, job in self._tasks.new)
        while waiting <= self._limits.step_tokens and (task := self._tasks.take()):
            waiting += sum(map(_backlog, task.round))

    def _attach(self, job: jobs.Job, leave_room: bool) -> bool:
        """Leases all the job's streams or none. A new recipe leaves room for others' second passes."""
        attached = []
        for stream in job.streams:
            if not stream.attach(self.cache):
                break
            attached.append(stream)
        room = 2 * sum(stream.length for stream in job.streams) if leave_room else 0
        if len(attached) == len(job.streams) and self.cache.free.count >= room:
            return True
        for stream in attached:
            self.cache.release(stream.lease)
        return False

    def _make_room(self, task: Task, job: jobs.Job) -> None:
        """Nothing runs and the job does not fit: give up the newest kept prompt, or else refuse the job."""
        if holder := next((other for other in reversed(self._tasks.live) if other.kept), None):
            self._tasks.release_kept(holder)
        else:
            self._tasks.fail(task, self._limits.refusal(self._model, sum(stream.length for stream in job.streams)))

    def _launch(self) -> Callable[[], list[Queued]]:
        """Starts a step, and never waits for the device. Returns what records its results and lists the ended jobs."""
        batch, reading, choices = self._fill()
        greedy_choices = self._decoding.read(batch)
        self._store.reserve(self.cache.free.top)
        if (planned := batch.step(self._model, self._store)) is None:
            return list
        if self.before_step:
            self.before_step(planned)
        step, hidden = self._replayer.forward(planned)
        logits = partial(self._model.step_logits, step, hidden)
        chooser = Chooser(self._model, logits, step.early, self._limits.logit_rows)
        tokens = None if greedy_choices is None else chooser.tokens(greedy_choices)

        def collect() -> list[Queued]:
            mass = None if step.mass is None else step.mass.cpu()
            gates = None if step.cross is None or step.cross.gates is None else step.cross.gates.tolist()
            outputs = jobs.Outputs(logits, mass, step.by_head, gates, chooser.picks(choices))
            for job in reading:
                job.record(outputs)
            ended = [(task, job) for task, job in self._running if job.done]
            self._running = [(task, job) for task, job in self._running if not job.done]
            for name, generation in () if tokens is None else self._decoding.record(tokens.cpu(), mass):
                task, greedy = self._decoders.pop(name)
                greedy.done, greedy.result = True, generation
                ended.append((task, greedy))
            return ended

        return collect

    def _fill(self) -> tuple[Batch, list[jobs.Stepped], list[Choice]]:
        """A batch of prefill and of the stepped jobs' rows, those jobs, and their choices."""
        rows = self._decoding.streams + sum(len(job.streams) + _backlog(job) for _, job in self._running)
        batch = Batch(self._limits.step_tokens - self._decoding.streams, self._limits.guessing(rows))
        reading, choices = [], []
        for task, job in self._running:
            # Later jobs may share this one's prompt, so none starts before all of it is in.
            if not all(batch.prefill(stream) for stream in job.streams):
                break
            if isinstance(job, jobs.Stepped):
                choices += job.read(batch)
                reading.append(job)
            elif isinstance(job, jobs.Greedy):
                self._decoding.add(id(job), job.request, job.streams)
                self._decoders[id(job)] = task, job
                batch.room -= len(job.streams)
        self._running = [(task, job) for task, job in self._running if id(job) not in self._decoders]
        return batch, reading, choices

    def _retire(self, ended: Sequence[Queued]) -> None:
        for task, job in ended:
            for stream in job.streams:
                if stream.keep:
                    self.cache.release_private(stream.lease)
                    task.kept.append(stream.lease)
                else:
                    self.cache.release(stream.lease)
        self._tasks.ended(task for task, _ in ended)
        if not (self._limits.overlap and self._busy):
            self._tasks.answer()


def _backlog(job: jobs.Job) -> int:
    """Tokens that the job has ready and not computed, apart from one decoding row a stream."""
    return sum(max(0, len(stream.tokens) - stream.computed - 1) for stream in job.streams)


def run_one(model: Model, recipe: Recipe[Result], limits: Limits | None = None) -> Result:
    (result,) = Run(model, [recipe], limits or Limits.of(model))
    return result
