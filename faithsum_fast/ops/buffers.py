"""Output tensors for the kernels.

On the CPU, malloc gives large blocks back to the system, so every layer would fault its pages in again. A pool keeps
them for the length of a run. CUDA's allocator does that already.
"""

import ctypes
import math
import mmap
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
    """Owns blocks of CPU memory and lends them as tensors. Smaller requests than `least_bytes` are left to torch."""

    def __init__(self, least_bytes: int = LEAST_POOLED_BYTES) -> None:
        self.least_bytes = least_bytes
        self._blocks: list[np.ndarray] = []
        self._idle: dict[int, list[np.ndarray]] = defaultdict(list)  # by size, a power of two

    def reclaim(self) -> None:
        """Marks every block free, even if a tensor still uses it. It suits recordings, which never run together."""
        self._idle = defaultdict(list)
        for block in self._blocks:
            self._idle[len(block)].append(block)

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
        if not idle:
            self._blocks.append(torch.empty(room, dtype=torch.uint8, device="cpu").numpy())
        block = idle.pop() if idle else self._blocks[-1]
        lent = block[:size]  # the tensor's storage is the only owner of this array
        weakref.finalize(lent, idle.append, block)
        return torch.from_numpy(lent)


_current: ContextVar[BufferPool | None] = ContextVar("buffer pool", default=None)


def discard(tensor: Tensor) -> None:
    """Frees a tensor that is still referred to, or is part of a mapped file. It must not be read again."""
    if not tensor.is_cpu:
        if (storage := tensor.untyped_storage()).resizable() and storage.nbytes() == tensor.nbytes:
            storage.resize_(0)
        return
    start, end = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
    if tensor.is_contiguous() and (size := end - end % mmap.PAGESIZE - start) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def output_like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.new_empty`, from the pool in use if there is one."""
    dtype = dtype or tensor.dtype
    size = math.prod(shape) * dtype.itemsize
    if not tensor.is_cpu or (pool := _current.get()) is None or size < pool.least_bytes:
        return tensor.new_empty(shape, dtype=dtype)
    return pool.take(size).view(dtype).view(shape)
