"""The tensors that hold keys and values."""

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.models.base import Model
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.buffers import discard


def size_on_gpu(slots: int) -> int:
    """A little room lets one document's second pass in without growing again."""
    return slots + slots // 16 + 1024


class KVPool:
    """Owns each layer's keys and values, [kv_heads, capacity, head_dim]. It grows on demand and can shrink again."""

    def __init__(self, model: Model) -> None:
        empty = torch.empty(model.config.kv_heads, 0, model.config.head_dim, dtype=model.dtype, device=model.device)
        self.keys: list[Tensor] = [empty] * model.config.layers
        self.values: list[Tensor] = [empty] * model.config.layers
        self._on_gpu, self._written, self.capacity = empty.is_cuda, 0, 0

    @property
    def resident_slots(self) -> int:
        """On the CPU a page costs nothing until it is written."""
        return self.capacity if self._on_gpu else self._written

    def reserve(self, slots: int, most: int, generous: bool) -> None:
        """Makes room for so many slots. If it has to grow, it takes more, up to `most`, to save copying later."""
        if slots > self.capacity:
            roomy = 4 * self.capacity if self._on_gpu else 32 * slots
            self._move(max(slots, min(most, max(size_on_gpu(slots), roomy * generous))))
        self._written = max(self._written, slots)

    def shrink(self, slots: int) -> None:
        """Gives back the memory of all but the first slots."""
        written, self._written = self._written, min(self._written, slots)
        if self._on_gpu and self.capacity > size_on_gpu(slots):
            self._move(size_on_gpu(slots))
        elif not self._on_gpu and written > slots:
            for head in (head for layer in (*self.keys, *self.values) for head in layer):
                discard(head[slots:])

    def copy(self, moves: np.ndarray) -> None:
        """moves is [any, 2]: from slot, to slot."""
        heads, capacity, dim = self.keys[0].shape
        rows = moves.T[:, None] + capacity * np.arange(heads)[:, None]
        origin_rows, target_rows = upload(rows.reshape(2, -1), self.keys[0].device)
        for cache in (*self.keys, *self.values):
            flat = cache.view(-1, dim)
            flat.index_copy_(0, target_rows, flat.index_select(0, origin_rows))

    def _move(self, capacity: int) -> None:
        for layers in (self.keys, self.values):
            for layer, old in enumerate(layers):
                layers[layer] = old.new_empty(len(old), capacity, old.shape[2])
                layers[layer][:, : self._written] = old[:, : self._written]
        if self._on_gpu and self.capacity:
            torch.cuda.empty_cache()  # the old blocks have the wrong size to be used again
        self.capacity = capacity
