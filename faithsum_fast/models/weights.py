"""Where weights come from, and how they become the tensors and products that a forward pass uses."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.layout import Layout
from faithsum_fast.ops.buffers import BufferPool, discard
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.products import at_least_eight_bits, product_of
from faithsum_fast.ops.quantised import QuantisedLinear

Part = Tensor | Linear


class WeightSource(ABC):
    """Hands out a model's tensors by name, in the dtype and on the device that it will run in."""

    keeps_matrices = False  # if so, a joined copy would take the GPU's memory a second time

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Tied names give the same object."""

    def packed(self, name: str) -> None:  # noqa: B027
        """Says that this matrix has been copied, and will not be read again."""


class ModuleWeights(WeightSource):
    """A loaded transformers model. It owns nothing: the tensors share the model's memory."""

    def __init__(self, module: Any, consume: bool = False) -> None:
        """With `consume`, each matrix is given up as soon as it is packed, and the model is useless afterwards."""
        named = dict(module.named_parameters(remove_duplicate=False))
        detached = {id(parameter): parameter.detach().to(module.dtype) for parameter in named.values()}
        self._tensors = {name: detached[id(parameter)] for name, parameter in named.items()}
        self._tensors |= {name: buffer.to(module.dtype) for name, buffer in module.named_buffers(recurse=False)}
        self.keeps_matrices, self._users = not consume, Counter(tensor.data_ptr() for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise FaithsumError(f"it has no weights for {name}")
        return self._tensors[name]

    def packed(self, name: str) -> None:
        if not self.keeps_matrices and self._users[self._tensors[name].data_ptr()] == 1:
            discard(self._tensors[name])


def prepared_parts(
    layout: Layout, source: WeightSource, quantize: str | None, pool: BufferPool | None = None
) -> Iterator[tuple[str, Part]]:
    """Reads and packs one part at a time, so that the whole model is never held twice.

    A quantised embedding is kept as a product, and is the same object as an output layer that it is tied to.
    """
    tables = {name: source.read(name) for name in layout.tables if quantize}
    for name in layout.tensors:
        if name not in tables:
            yield name, source.read(name)

    def named(key: str, matrix: Tensor, linear: Linear) -> Iterator[tuple[str, Part]]:
        for name in dict.fromkeys([key, *(name for name, table in tables.items() if table is matrix)]):
            tables.pop(name, None)
            yield name, linear

    for key, product in layout.products.items():
        layers = [(source.read(w), source.read(b).flatten() if b in source else None) for w, b in product.layers]
        kind, join = product.quantize(quantize), not source.keeps_matrices
        linear = product_of(*layers, quantize=kind, float_out=product.float_out, pool=pool, join=join)
        for weight, _ in () if linear.in_place else product.layers:
            source.packed(weight)
        yield from named(key, layers[0][0], linear)
        del layers
    while tables:
        name, table = next(iter(tables.items()))
        yield from named(name, table, product_of((table, None), quantize=at_least_eight_bits(quantize)))


def embedded(table: Part, tokens: Tensor, room: Tensor | None = None) -> Tensor:
    """The rows of an embedding table, [tokens, width], in fp32, or in the model's dtype and then in `room`."""
    if isinstance(table, QuantisedLinear):
        return table.weight_rows(tokens)
    assert isinstance(table, Tensor)
    return torch.index_select(table, 0, tokens, out=room)


class Weights:
    """Owns a model's prepared parts, under the names that its Layout gave them."""

    def __init__(self, parts: Iterable[tuple[str, Part]]) -> None:
        named = dict(parts)
        self.tensors = {name: part for name, part in named.items() if isinstance(part, Tensor)}
        self.products = {key: part for key, part in named.items() if isinstance(part, Linear)}
        first = next(iter(self.products.values()))
        self.dtype: torch.dtype = first.dtype
        self.device: torch.device = first.device
        kinds = {part.quantize for part in named.values() if isinstance(part, QuantisedLinear)}
        self.quantize = "int4" if "int4" in kinds else next(iter(kinds), None)
        self.nbytes = sum({id(part): part.nbytes for part in named.values()}.values())

    def table(self, name: str) -> Part:
        """An embedding of tokens, which `embedded` reads."""
        return self.tensors[name] if name in self.tensors else self.products[name]
