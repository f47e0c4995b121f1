"""Records a forward pass once and repeats it with no Python in between: as a CUDA graph, or as a tape of C++ calls.

Either way the addresses are fixed. Recordings of one recorder share their working memory, so a result must be read
before another of them runs.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.ops.buffers import BufferPool

Forward = Callable[[], Tensor]
CAPTURE_BYTES = 2**31  # to have free for a graph's working memory
DRIVER_BYTES = 2**21  # assumed for the driver's own copy of a graph, which torch does not count

_tape: ContextVar[list[Callable[[], Any]] | None] = ContextVar("tape", default=None)
_capturing = Lock()  # captures share a stream


class CaptureError(RuntimeError):
    """A graph could not be made. None of its work has run."""


def perform(function: Callable[..., Any], *args: Any) -> None:
    """Calls a function that writes into its arguments, and puts the call on the tape if one is being made."""
    function(*args)
    if (tape := _tape.get()) is not None:
        tape.append(partial(function, *args))


class TapeRecorder:
    """Records passes on the CPU as lists of calls. It owns the buffers that those calls write to."""

    def __init__(self) -> None:
        self._buffers = BufferPool(least_bytes=1)

    def __call__(self, forward: Forward) -> tuple[Tensor, Forward]:
        """Runs the pass. Returns its result, and what repeats it."""
        calls: list[Callable[[], Any]] = []
        self._buffers.reclaim()
        token = _tape.set(calls)
        try:
            with self._buffers.in_use():
                result = forward()
        finally:
            _tape.reset(token)

        def repeat() -> Tensor:
            for call in calls:
                call()
            return result

        return result, repeat


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _ready_to_capture(device: torch.device, first: bool) -> Iterator[None]:
    """Sets up what cannot be set up during a capture. Unlike torch.cuda.graph, it does not wait for the device."""
    with _capturing, torch.cuda.device(device):
        torch.cuda.current_blas_handle()  # each thread makes its own
        # torch frees neither its cache nor the pools of dead graphs during a capture, even if memory runs out.
        if first or torch.cuda.mem_get_info(device)[0] < CAPTURE_BYTES:
            torch.cuda.empty_cache()
        collecting = gc.isenabled()
        gc.disable()  # collecting an old graph would end the capture
        try:
            with torch.cuda.stream(_capture_stream(device)):
                yield
        finally:
            if collecting:
                gc.enable()


def free_graph_memory() -> None:
    """Gives the device back what graphs that are gone still hold."""
    with _capturing:
        torch.cuda.empty_cache()


class GraphRecorder:
    """Records passes on a GPU as CUDA graphs. It owns the memory pool that they share, and counts its `nbytes`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.nbytes = device, 0
        self._first: Any = None  # keeps the pool alive

    def release(self) -> None:
        """Gives back the pool, once all that repeats its passes has been dropped."""
        self._first, self.nbytes = None, 0
        free_graph_memory()

    def __call__(self, forward: Forward) -> tuple[Tensor, Forward]:
        """Runs the pass. Returns its result, and what repeats it."""
        try:
            graph = torch.cuda.CUDAGraph()
            with _ready_to_capture(self._device, self._first is None):
                reserved = torch.cuda.memory_reserved(self._device)
                graph.capture_begin(self._first and self._first.pool(), capture_error_mode="thread_local")
                try:
                    result = forward()
                finally:
                    graph.capture_end()
        except Exception as error:  # ending a broken capture raises too, and hides the cause
            raise CaptureError(str(error.__context__ or error).partition("\n")[0]) from error
        self._first = self._first or graph
        self.nbytes += max(0, torch.cuda.memory_reserved(self._device) - reserved) + DRIVER_BYTES

        def repeat() -> Tensor:
            graph.replay()
            return result

        return repeat(), repeat


def rerun(forward: Forward) -> tuple[Tensor, Forward]:
    """Stands in for a recorder in Triton's interpreter, which cannot record: to repeat a pass is to call it again."""
    return forward(), forward
