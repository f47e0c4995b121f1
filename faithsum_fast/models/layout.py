"""Which tensors an architecture takes from a checkpoint, and how it groups them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from faithsum_fast.ops.int8 import int8_bytes


class Product(NamedTuple):
    """Linear layers that read the same input, and so become one matrix product."""

    layers: tuple[tuple[str, str], ...]  # the name of each one's weight, and of its bias if it should have one
    float_out: bool = False


@dataclass
class Layout:
    """Owns the names and shapes of a model's weights, worked out from its config alone. Names are transformers'."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of every tensor that is read
    tensors: list[str] = field(default_factory=list)  # those that are used as they are: embeddings and norms
    products: dict[str, Product] = field(default_factory=dict)
    tied: tuple[str, ...] = ()  # names of one tensor, of which a checkpoint needs only one
    buffers: tuple[str, ...] = ()  # these are not trained, and are zeros where a checkpoint lacks them

    def add_tensor(self, name: str, *shape: int) -> None:
        self.shapes[name] = shape
        self.tensors.append(name)

    def add_product(
        self, key: str, inputs: int, outputs: Mapping[str, int], bias: bool, float_out: bool = False
    ) -> None:
        """`outputs` gives each layer's width by its name. The model finds the product under `key`."""
        for name, width in outputs.items():
            self.shapes[f"{name}.weight"] = width, inputs
            if bias:
                self.shapes[f"{name}.bias"] = (width,)
        self.products[key] = Product(tuple((f"{name}.weight", f"{name}.bias") for name in outputs), float_out)

    def nbytes(self, itemsize: int, packed: bool, quantize: str | None) -> int:
        """What the loaded model holds. An output layer that is tied to the embedding is packed into a copy."""
        matrices = {weight for product in self.products.values() for weight, _ in product.layers if quantize}
        shared = [name for name in self.tied[1:] if name in self.tensors or not (packed or quantize)]
        return sum(
            int8_bytes(*shape) if name in matrices else prod(shape) * itemsize
            for name, shape in self.shapes.items()
            if name not in shared
        )
