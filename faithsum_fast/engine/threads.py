"""Lets any number of threads share one loop of steps."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, ClassVar
from weakref import WeakSet

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.backend import native


class Guard:
    """A lock that an object can hold and still be pickled, copied and forked."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()

    @property
    def lock(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())


class SharedLoop(ABC):
    """Owns the locks. One waiting caller steps for all until its own work is done, and then another takes over.

    So a single caller pays for no hand-over, and sees Ctrl-C and its profiler as in any other function.
    """

    alive: ClassVar[WeakSet[Any]] = WeakSet()
    _stepper: int | None  # the thread that steps for all

    def __init__(self) -> None:
        self._posted: deque[Callable[[], None]] = deque()
        self._wakes, self._stalled_at, self._torn = 0, 0, False
        self._make_locks()
        self.alive.add(self)

    @abstractmethod
    def _step(self) -> bool:
        """False if nothing can happen until the next `wake`."""

    @abstractmethod
    def _restart(self) -> None:
        """Rebuilds the state, which Ctrl-C or a fork may have caught halfway through a change."""

    @abstractmethod
    def _pause(self) -> None:
        """May wait a moment before a step."""

    @abstractmethod
    def _forked(self) -> None:
        """Drops the work of the threads that a child process does not have."""

    def step(self) -> bool:
        """Runs one batch. False if there was nothing to do."""
        self._pause()
        wakes = self._wakes
        with self._exclusive():
            if not (progressed := self._step()):
                self._stalled_at = wakes
        return progressed

    def run_until(self, ready: Callable[[], object]) -> None:
        """Steps, or waits while another thread does. Whatever makes `ready` true must call `wake`."""
        if self._stepper == (me := threading.get_ident()):
            raise FaithsumError("code that the engine is running cannot wait for the same model")
        try:
            while not ready():
                if self._stepper not in (None, me):
                    native.release_threads()  # with more OpenMP threads than cores, every kernel starts slowly
                with self._changed:
                    self._changed.wait_for(
                        lambda: ready() or (self._stepper in (None, me) and self._wakes != self._stalled_at)
                    )
                    if ready():
                        return
                    self._stepper = me
                while not ready() and self.step():
                    pass
        finally:
            with self._changed:
                if self._stepper == me:
                    self._stepper = None
                    self._changed.notify_all()

    def run_in_background(self, handle: Future[Any]) -> None:
        """Steps until the handle is done, for a caller that must not block. One thread serves all of them."""

        def run() -> None:
            try:
                self.run_until(handle.done)
            except Exception as error:
                handle.set_exception(error)

        self._background.submit(copy_context().run, run)

    def wake(self, *_: object) -> None:
        with self._changed:
            self._wakes += 1
            self._changed.notify_all()

    def _wait_for(self, ready: Callable[[], bool], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(ready, seconds)

    def _post(self, change: Callable[[], None]) -> None:
        """Makes a change now, or after the step in progress. It never blocks, so a finaliser may call it."""
        self._posted.append(change)
        self._flush()
        self.wake()

    def _settle(self) -> None:
        """Waits until all posted changes are made, unless a signal handler or finaliser calls this inside a step."""
        if self._stepper != threading.get_ident():
            with self._exclusive():
                pass

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        try:
            with self._lock:
                self._apply()
                self._torn = True
                yield
                self._torn = False
        finally:
            self._flush()

    def _flush(self) -> None:
        while self._posted and self._lock.acquire(blocking=False):
            try:
                self._apply()
            finally:
                self._lock.release()

    def _apply(self) -> None:
        torn, self._torn = self._torn, True
        if torn:
            self._restart()
        while self._posted:
            self._posted.popleft()()
        self._torn = False

    def _make_locks(self) -> None:
        self._lock, self._changed = threading.Lock(), threading.Condition()
        self._stepper = None
        self._background = ThreadPoolExecutor(1, "faithsum_fast")


def _after_fork() -> None:
    for loop in SharedLoop.alive:
        loop._make_locks()  # the threads that held them are gone
        loop._posted.append(loop._forked)


# A child that inherits an OpenMP team waits for ever for its threads.
os.register_at_fork(before=native.release_threads, after_in_child=_after_fork)
