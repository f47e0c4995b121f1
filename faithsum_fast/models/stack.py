"""The encoder or the decoder of an encoder-decoder model, on packed tokens. Each family supplies its own parts.

A block's norms are named for the sublayer that they follow. In a family that normalises before each sublayer, that
is the next sublayer's norm, and the last one of all is the stack's final norm. So one loop serves both orders.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.weights import Part, embedded
from faithsum_fast.ops.attention import Softmax, prefill_attention
from faithsum_fast.ops.attention_plan import AttentionPlan, Reader, Span
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import Slots, rotate_and_store
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.recording import perform

# Adds an update [rows, hidden] into the fp32 residual stream in place, and returns the next sublayer's input.
Norm = Callable[[Tensor, Tensor | None], Tensor]

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": partial(torch.ops.aten.gelu_, approximate="tanh"),
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function of that name, which overwrites its argument and returns it."""
    if name not in _IN_PLACE:  # the usual ones need no second buffer, and no import of transformers
        from transformers.activations import ACT2FN

        if name not in ACT2FN or list(ACT2FN[name].parameters()):
            raise FaithsumError(f"the activation {name} is not supported")
        return partial(_activate, partial(_overwrite, ACT2FN[name]))
    return partial(_activate, partial(_named_in_place, name))


def _named_in_place(name: str, x: Tensor) -> None:
    _IN_PLACE[name](x)  # by name, since a model must be pickled and torch's operators cannot be


def _overwrite(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    x.copy_(function(x))


def _activate(in_place: Callable[[Tensor], None], x: Tensor) -> Tensor:
    perform(in_place, x)
    return x


class Embedding(NamedTuple):
    table: Part  # [vocabulary, hidden]
    hidden: int
    scale: float = 1.0
    positions: Tensor | None = None  # [context, hidden]

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[rows, hidden] in fp32, before any norm."""
        out = output_like(tokens, (len(tokens), self.hidden), torch.float32)
        perform(self._fill, tokens, positions, out)
        return out

    def _fill(self, tokens: Tensor, positions: Tensor, out: Tensor) -> None:
        out.copy_(embedded(self.table, tokens)).mul_(self.scale)
        if self.positions is not None:
            out += self.positions.index_select(0, positions)


class CrossAttention(NamedTuple):
    query: Linear
    key_value: Linear
    out: Linear
    norm: Norm


class Block(NamedTuple):
    query_key_value: Linear
    attention_out: Linear
    attention_norm: Norm
    cross: CrossAttention | None  # in a decoder
    feed_forward: Callable[[Tensor, Tensor], Tensor]  # of the residual stream and its input; it ends with its norm


class Stack(NamedTuple):
    embedding: Embedding
    first_norm: Norm
    blocks: Sequence[Block]
    heads: int
    head_dim: int
    softmax: Softmax  # of self-attention

    @property
    def crosses(self) -> list[CrossAttention]:
        return [block.cross for block in self.blocks if block.cross is not None]

    @property
    def cross_softmax(self) -> Softmax:
        return Softmax(self.softmax.scale)

    def run(
        self,
        residual: Tensor,
        attend: Callable[[int, Tensor, Tensor, Tensor], Tensor],
        attend_source: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """From the embedded rows to their final states, both [rows, hidden].

        `attend` takes a layer's number and its queries, keys and values, and `attend_source` its number and its
        queries. Each of those is [rows, heads·head_dim], and so is what both return.
        """
        x = self.first_norm(residual, None)
        for layer, block in enumerate(self.blocks):
            query, key, value = block.query_key_value.each(x)
            x = block.attention_norm(residual, block.attention_out(attend(layer, query, key, value)))
            if (cross := block.cross) is not None and attend_source is not None:
                x = cross.norm(residual, cross.out(attend_source(layer, cross.query(x))))
            x = block.feed_forward(residual, x)
        return x

    def encode(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """An encoder's final states of all the texts' tokens, [rows, hidden]."""
        packed = Packed(texts, self)
        plan = packed.plan(causal=False)
        return self.run(packed.residual, lambda _, query, key, value: packed.attend(query, key, value, plan))


class Writer:
    """Stores rows' keys and values in their slots. There is no rotary embedding, so that kernel turns them by 0."""

    def __init__(self, slots: Slots, head_dim: int) -> None:
        cos, sin = output_like(slots.tensor, (2, len(slots.tensor), head_dim // 2), torch.float32)
        perform(cos.fill_, 1)
        perform(sin.fill_, 0)
        self._placement = cos, sin, slots

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Returns the queries as [rows, heads, head_dim]."""
        return rotate_and_store(query, key, value, *self._placement, keys, values)


class Packed:
    """Whole texts side by side, with one layer's keys and values, which the next layer overwrites."""

    def __init__(self, texts: Sequence[Sequence[int]], stack: Stack) -> None:
        lengths, product = [len(text) for text in texts], stack.blocks[0].query_key_value
        rows, device, starts = sum(lengths), product.device, accumulate(lengths, initial=0)
        self.spans = [Span(start, length, 0) for start, length in zip(starts, lengths, strict=False)]
        inputs = np.stack([np.concatenate(texts), np.concatenate([np.arange(length) for length in lengths])])
        self.residual = stack.embedding(*upload(inputs, device))  # [rows, hidden]
        self._write, self._softmax = Writer(Slots(np.arange(rows), device), stack.head_dim), stack.softmax
        self._caches = output_like(self.residual, (2, stack.heads, rows, stack.head_dim), product.dtype).unbind()

    def plan(self, causal: bool) -> AttentionPlan:
        readers = [Reader(0, s.length, [s]) if causal else Reader.seeing_all(s.length, [s]) for s in self.spans]
        heads, device = len(self._caches[0]), self.residual.device
        return AttentionPlan([[reader] for reader in readers], heads, heads, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        """All are [rows, heads·head_dim]."""
        keys, values = self._caches
        query = self._write(query, key, value, keys, values)
        return prefill_attention(query, keys, values, plan, self._softmax).flatten(1)
