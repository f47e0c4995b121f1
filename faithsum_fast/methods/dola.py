"""Which early layers DoLa may contrast with, by the rules of transformers 4.51."""

from collections.abc import Sequence

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ModelConfig


def candidate_layers(choice: str | Sequence[int], config: ModelConfig) -> tuple[int, ...]:
    """The layers that `choice` names. Layer j is the residual stream after j blocks."""
    blocks = config.layers
    if choice == "low":
        # With tied embeddings, layer 0 would only predict its own input token.
        first = min(2, blocks - 1) if config.tied_embeddings else 0
        return tuple(range(first, 20 if blocks > 40 else blocks // 2, 2)) or (first,)
    if choice == "high":
        return tuple(range(blocks - 20 if blocks > 40 else blocks // 2, blocks, 2))
    if not isinstance(choice, list | tuple) or not all(type(layer) is int and layer >= 0 for layer in choice):
        raise FaithsumError(f"dola_layers must be low, high or a list of layer numbers, not {choice!r}")
    if not (layers := tuple(layer for layer in choice if layer < blocks)):
        raise FaithsumError(f"dola_layers {list(choice)} has no layer below the model's {blocks}")
    return layers
