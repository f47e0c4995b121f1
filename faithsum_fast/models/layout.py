"""Which tensors an architecture takes from a checkpoint, and how it groups them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from faithsum_fast.ops.products import at_least_eight_bits
from faithsum_fast.ops.quantised import quantised_bytes


class Product(NamedTuple):
    """Linear layers that read the same input, and so become one matrix product."""

    layers: tuple[tuple[str, str], ...]  # the name of each one's weight, and of its bias if it should have one
    float_out: bool = False
    sensitive: bool = False  # its error weighs so much that int4 keeps it in eight bits

    def quantize(self, asked: str | None) -> str | None:
        """An output layer, which is one that gives floats, is always sensitive."""
        return at_least_eight_bits(asked) if self.sensitive or self.float_out else asked


@dataclass
class Layout:
    """Owns the names and shapes of a model's weights, worked out from its config alone. Names are transformers'."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of every tensor that is read
    tensors: list[str] = field(default_factory=list)  # those that are not multiplied: embeddings and norms
    tables: list[str] = field(default_factory=list)  # of those, the embeddings of tokens, which may be kept in int8
    products: dict[str, Product] = field(default_factory=dict)
    tied: tuple[str, ...] = ()  # names of one tensor, of which a checkpoint needs only one
    buffers: tuple[str, ...] = ()  # these are not trained, and are zeros where a checkpoint lacks them

    def add_tensor(self, name: str, *shape: int) -> None:
        self.shapes[name] = shape
        self.tensors.append(name)

    def add_table(self, name: str, tokens: int, width: int) -> None:
        self.add_tensor(name, tokens, width)
        self.tables.append(name)

    def add_product(
        self,
        key: str,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool,
        float_out: bool = False,
        sensitive: bool = False,
    ) -> None:
        """`outputs` gives each layer's width by its name. The model finds the product under `key`."""
        for name, width in outputs.items():
            self.shapes[f"{name}.weight"] = width, inputs
            if bias:
                self.shapes[f"{name}.bias"] = (width,)
        layers = tuple((f"{name}.weight", f"{name}.bias") for name in outputs)
        self.products[key] = Product(layers, float_out, sensitive)

    def nbytes(self, itemsize: int, packed: bool, quantize: str | None) -> int:
        """What the loaded model holds. Tied names count once, but an exact output layer is packed into a copy."""
        kinds = {name: each.quantize(quantize) for each in self.products.values() for name, _ in each.layers}
        copied = set(kinds) if packed and not quantize else set()
        kinds |= dict.fromkeys(self.tables, at_least_eight_bits(quantize))
        shared = [name for name in self.tied[1:] if name not in copied]
        return sum(
            quantised_bytes(shape[0], shape[1], kind) if (kind := kinds.get(name)) else prod(shape) * itemsize
            for name, shape in self.shapes.items()
            if name not in shared
        )
