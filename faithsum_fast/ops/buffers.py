"""Output tensors for the kernels.

On the CPU, malloc gives large blocks back to the system, so every layer would fault its pages in again. A pool keeps
them for the length of a run. CUDA's allocator does that already.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

LEAST_POOLED_BYTES = 2**18


class BufferPool:
    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)  # by size, a power of two

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, size: int) -> Tensor:
        """[size] uint8. Its memory returns to the pool when the last view of it is gone."""
        room = 1 << (size - 1).bit_length()
        idle = self._idle[room]
        block = idle.pop() if idle else torch.empty(room, dtype=torch.uint8, device="cpu").numpy()
        lent = block[:size]  # the tensor's storage is the only owner of this array
        weakref.finalize(lent, idle.append, block)
        return torch.from_numpy(lent)


_current: ContextVar[BufferPool | None] = ContextVar("buffer pool", default=None)


def output_like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.new_empty`, from the pool in use if there is one."""
    dtype = dtype or tensor.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_POOLED_BYTES or not tensor.is_cpu or (pool := _current.get()) is None:
        return tensor.new_empty(shape, dtype=dtype)
    return pool.take(size).view(dtype).view(shape)
