"""The tensors that hold keys and values."""

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.models.base import Model
from faithsum_fast.ops.backend import upload


def size_on_gpu(slots: int) -> int:
    """A little room lets one document's second pass in without growing again."""
    return slots + slots // 16 + 1024


class Store:
    """Keys and values per layer, [kv_heads, slots, head_dim]. It grows on demand, so a small job stays small."""

    def __init__(self, model: Model, capacity: int, frugal: bool = False) -> None:
        self._capacity, self._frugal = capacity, frugal
        empty = torch.empty(model.config.kv_heads, 0, model.config.head_dim, dtype=model.dtype, device=model.device)
        self.keys: list[Tensor] = [empty] * model.config.layers
        self.values: list[Tensor] = [empty] * model.config.layers
        self._used = 0

    def reserve(self, slots: int) -> None:
        heads, held, dim = self.keys[0].shape
        if slots > held:
            # On the CPU a page costs nothing until it is written, so generous room saves copying.
            roomy = 0 if self._frugal else 4 * held if self.keys[0].is_cuda else 32 * slots
            size = min(self._capacity, max(size_on_gpu(slots), roomy))
            for layers in (self.keys, self.values):
                for layer, old in enumerate(layers):
                    layers[layer] = old.new_empty(heads, size, dim)
                    layers[layer][:, : self._used] = old[:, : self._used]
            if self.keys[0].is_cuda and held:
                torch.cuda.empty_cache()  # the old blocks are too small to be used again
        self._used = max(self._used, slots)

    def copy(self, origins: np.ndarray, targets: np.ndarray) -> None:
        heads, held, dim = self.keys[0].shape
        rows = np.stack([origins, targets])[:, None] + held * np.arange(heads)[:, None]
        origin_rows, target_rows = upload(rows.reshape(2, -1), self.keys[0].device)
        for cache in (*self.keys, *self.values):
            flat = cache.view(-1, dim)
            flat.index_copy_(0, target_rows, flat.index_select(0, origin_rows))
