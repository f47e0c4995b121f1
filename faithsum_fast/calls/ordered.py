"""Runs a recipe for each item of an input, and gives the results in the input's order."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Generic
from weakref import WeakSet

from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Recipe, Result

RESULTS_HELD = 8  # times the batch size: how far recipes may run ahead of one that is slow to finish
MOST_SIZE = 2**23  # characters of unfinished input, past which no more is read
READ_SECONDS = 0.02  # for which a step waits for input, so that a quick one gives the same batches in every run


class _Feed(Generic[Result]):
    """Owns the input and the handles of its recipes. It reads only while the call has room for another."""

    def __init__(self, engine: Engine, quota: Quota, recipes: Iterator[tuple[Recipe[Result], int]]) -> None:
        self._engine, self._quota, self._recipes = engine, quota, recipes
        self.handles: deque[Future[Result]] = deque()
        self._sizes: dict[Future[Result], int] = {}  # of the unfinished ones
        self.ended, self.error = False, list[BaseException]()
        self.wanted, self.resting = threading.Semaphore(0), threading.Event()
        self.resting.set()

    def has_room(self) -> bool:
        most, sizes = self._quota.batch_size, self._sizes
        room = len(sizes) < most and len(self.handles) < RESULTS_HELD * most and sum(sizes.values()) < MOST_SIZE
        return room and not self.ended

    def read(self, caught: type[BaseException] = Exception) -> None:
        try:
            while self.has_room():
                recipe, size = next(self._recipes)
                self.handles.append(handle := self._engine.submit(recipe, self._quota))
                self._sizes[handle] = size
                handle.add_done_callback(self._sizes.pop)
                handle.add_done_callback(self._engine.wake)
        except caught as error:
            self.error, self.ended = [] if isinstance(error, StopIteration) else [error], True

    def read_when_wanted(self) -> None:
        while not self.ended and self.wanted.acquire():
            self.read(BaseException)
            self.resting.set()
            self._engine.wake()

    def close(self) -> None:
        self.ended = True
        self.wanted.release()
        if not self._quota.closed:
            self._engine.close(self._quota)

    def has_result(self) -> bool:
        return bool(self.handles) and self.handles[0].done()

    def needs_caller(self) -> bool:
        return self.has_result() or (self.resting.is_set() and (self.has_room() or not self.handles))


_feeds = WeakSet[_Feed[Any]]()


@atexit.register
def _stop_readers() -> None:
    """Python aborts if it ends while a thread is inside torch, as an input that is itself a call would be."""
    feeds = list(_feeds)
    for feed in feeds:
        feed.close()
    for feed in feeds:
        if not feed.resting.is_set():
            for engine in list(Engine.alive):
                engine.clear_cache()  # waits for the step in progress
            feed.resting.wait(10 * READ_SECONDS)


def in_order(
    engine: Engine,
    quota: Quota,
    items: Iterable[Any],
    recipe_of: Callable[[Any, int], Recipe[Result]],
    size_of: Callable[[Any], int] = lambda _: 0,
    in_thread: bool = False,
) -> Iterator[Result]:
    """One whole call, which ends when the iterator does or is dropped. `recipe_of` takes an item and its index.

    With `in_thread`, an input that blocks holds up neither the work nor finished results. If the input raises, the
    results of its earlier items come first.
    """

    def recipes() -> Iterator[tuple[Recipe[Result], int]]:
        for index, item in enumerate(items):
            yield recipe_of(item, index), size_of(item)

    feed = _Feed(engine, quota, recipes())
    _feeds.add(feed)
    if in_thread:
        threading.Thread(target=copy_context().run, args=[feed.read_when_wanted], daemon=True).start()
    try:
        while not feed.ended or feed.handles:
            if feed.has_result():
                yield feed.handles.popleft().result()
                continue
            if quota.closed:
                raise quota.closing()
            if not in_thread:
                feed.read()
            elif feed.resting.is_set() and feed.has_room():
                feed.resting.clear()
                feed.wanted.release()
                feed.resting.wait(READ_SECONDS)
            engine.run_until(lambda: feed.needs_caller() or quota.closed)
        if feed.error:
            raise feed.error.pop()
    finally:
        feed.close()
        feed.resting.wait(READ_SECONDS)  # so that the caller can go on reading a quick input itself
