"""The least work that a method needs, and the time that it takes at a machine's measured rates."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from faithsum_fast.models.sizes import model_config_of

Prompt = Sequence[int]
Pass = Sequence[Prompt]  # the streams that decode together: one, or a contrasted pair


class Work(NamedTuple):
    flops: float
    hidden_bytes: float  # reads that arithmetic can hide: weights, or a kernel's input
    cache_bytes: float = 0

    def seconds(self, matrix_rate: float, bandwidth: float) -> float:
        return max(self.flops / matrix_rate, self.hidden_bytes / bandwidth) + self.cache_bytes / bandwidth

    def per(self, count: float) -> "Work":
        return Work(*(amount / count for amount in self))


class Sizes(NamedTuple):
    layers: int
    layer_weights: int  # in one layer's matrices
    hidden: int
    query_width: int  # heads · head_dim
    key_width: int  # kv_heads · head_dim
    vocabulary: int
    itemsize: int

    @classmethod
    def of(cls, model: Any) -> "Sizes":
        """From a transformers model. Its matrices are counted, since not every family has a gated MLP."""
        shape, head = model_config_of(model.config), model.get_output_embeddings()
        parts = [part for part in model.modules() if part is not head and not isinstance(part, torch.nn.Embedding)]
        weights = sum(p.numel() for part in parts for p in part.parameters(recurse=False) if p.ndim > 1)
        widths = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        return cls(shape.layers, weights // shape.layers, shape.hidden, *widths, shape.vocabulary, model.dtype.itemsize)


def least_work(sizes: Sizes, documents: Sequence[Sequence[Pass]], new_tokens: int, batch_size: int) -> Work:
    """Prefill and decoding of every document's passes, which each write `new_tokens`."""
    decoding = decoding_work(sizes, documents, new_tokens, batch_size)
    prompts = [prompt for passes in documents for streams in passes for prompt in streams]
    return decoding._replace(flops=decoding.flops + prefill_flops(sizes, prompts))


def prefill_flops(sizes: Sizes, prompts: Sequence[Prompt]) -> float:
    """Each distinct prefix once. A prompt's last token is left out: it is the first decoding row."""
    tokens = keys_seen = 0
    previous: tuple[int, ...] = ()
    for prompt in sorted(tuple(prompt[:-1]) for prompt in prompts):  # sorted, a neighbour shares the most
        fresh = range(common_length([previous, prompt]) + 1, len(prompt) + 1)
        tokens, keys_seen, previous = tokens + len(fresh), keys_seen + sum(fresh), prompt
    # Nothing reads the last layer's output here, so it makes only keys and values.
    weights = (sizes.layers - 1) * sizes.layer_weights + 2 * sizes.hidden * sizes.key_width
    return 2 * tokens * weights + 4 * keys_seen * sizes.query_width * (sizes.layers - 1)


def decoding_work(sizes: Sizes, documents: Sequence[Sequence[Pass]], new_tokens: int, batch_size: int) -> Work:
    """One token a step. A pair reads its common prefix once, and a step reads the weights once for its batch."""
    passes = [streams for document in documents for streams in document]
    weights = sizes.layers * sizes.layer_weights + sizes.hidden * sizes.vocabulary
    keys_read = 0
    for streams in passes:
        at_first = sum(map(len, streams)) - (len(streams) - 1) * common_length(streams)
        keys_read += new_tokens * at_first + len(streams) * sum(range(new_tokens))
    steps = new_tokens * len(passes) / min(batch_size, len(documents))
    return Work(
        flops=2 * weights * new_tokens * sum(map(len, passes)),
        hidden_bytes=steps * weights * sizes.itemsize,
        cache_bytes=keys_read * 2 * sizes.layers * sizes.key_width * sizes.itemsize,
    )


def common_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many leading tokens all of them share."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))))
