"""A model's sizes from its config, before any weight is read."""

from typing import Any

import torch

from faithsum_fast.models.base import ModelConfig, context_of, has_long_rope
from faithsum_fast.models.loading import DTYPES, without_weights
from faithsum_fast.models.registry import architecture_of


def weight_bytes(config: Any, dtype: torch.dtype, on_gpu: bool, quantize: str | None = None) -> tuple[int, int]:
    """What the loaded model holds, and what loading it holds on top of that."""
    if architecture := architecture_of(config):  # these are read a layer at a time
        return architecture.layout(config).nbytes(dtype.itemsize, not on_gpu, quantize), 0
    model = without_weights(config, dtype)
    count = sum(parameter.numel() for parameter in model.parameters())
    if quantize:  # the adapter keeps transformers' modules, and checks itself on their exact products first
        return count * (dtype.itemsize + 1), 0 if on_gpu else count * (dtype.itemsize - 1)
    if on_gpu:
        return count * dtype.itemsize, 0
    head = model.get_output_embeddings().weight
    packed_twice = head.numel() if head is model.get_input_embeddings().weight else 0
    stored = DTYPES.get(str(config.dtype).removeprefix("torch."), dtype)
    unpacked = count * dtype.itemsize  # the adapter keeps transformers' modules beside the packed weights
    converted = 0 if stored == dtype else count * stored.itemsize
    return (count + packed_twice) * dtype.itemsize, max(unpacked, converted - packed_twice * dtype.itemsize)


def model_config_of(config: Any) -> ModelConfig:
    """Of a decoder-only model."""
    heads, hidden = config.num_attention_heads, config.hidden_size
    return ModelConfig(
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or hidden // heads,
        hidden=hidden,
        intermediate=getattr(config, "intermediate_size", None) or 4 * hidden,
        vocabulary=config.vocab_size,
        context=context_of(config),
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        long_rope=has_long_rope(config),
    )
