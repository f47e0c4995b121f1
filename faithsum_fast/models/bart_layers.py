"""BART's layers and its encoder, on packed tokens. The summariser and the classifier share them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention import Softmax, prefill_attention
from faithsum_fast.ops.attention_plan import AttentionPlan, Reader, Span
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.layer_steps import Slots, add_layer_norm, rotate_and_store

SHARED = "model.shared.weight"
NORM_EPS = 1e-5
POSITION_OFFSET = 2  # BART never uses the first rows of its table of positions


def plain_bart_config(config: Any, module: Any = None) -> dict[str, Any]:
    plain = config.to_dict()
    if module is not None:  # distilling often drops layers from a loaded model
        plain |= {f"{side}_layers": len(getattr(module.model, side).layers) for side in ("encoder", "decoder")}
    return plain


def add_body(layout: Layout, config: Any) -> None:
    """Adds the encoder and the decoder."""
    width = config.d_model

    def add_norm(name: str) -> None:
        layout.add_tensor(f"{name}.weight", width)
        layout.add_tensor(f"{name}.bias", width)

    def add_projections(attention: str, *groups: Sequence[str]) -> None:
        for group in groups:
            widths = {f"{attention}.{kind}_proj": width for kind in group}
            layout.add_product(f"{attention}.{''.join(group)}", width, widths, bias=True)
        add_norm(f"{attention}_layer_norm")

    tables = SHARED, "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"
    for table in tables:
        layout.add_tensor(table, config.vocab_size, width)
    if config.tie_word_embeddings:
        layout.tied = (*tables, *layout.tied)
    for side in ("encoder", "decoder"):
        stack, wide = f"model.{side}", getattr(config, f"{side}_ffn_dim")
        layout.add_tensor(f"{stack}.embed_positions.weight", config.max_position_embeddings + POSITION_OFFSET, width)
        add_norm(f"{stack}.layernorm_embedding")
        for name in block_names(config, side):
            add_projections(f"{name}.self_attn", "qkv", ["out"])
            if side == "decoder":
                add_projections(f"{name}.encoder_attn", "q", "kv", ["out"])
            layout.add_product(f"{name}.up", width, {f"{name}.fc1": wide}, bias=True)
            layout.add_product(f"{name}.down", wide, {f"{name}.fc2": width}, bias=True)
            add_norm(f"{name}.final_layer_norm")


def block_names(config: Any, side: str) -> list[str]:
    return [f"model.{side}.layers.{layer}" for layer in range(getattr(config, f"{side}_layers"))]


def _gelu_in_place(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_(x)


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    if name == "gelu":  # the usual one needs no second buffer, and no import of transformers
        return _gelu_in_place
    from transformers.activations import ACT2FN

    if name not in ACT2FN or list(ACT2FN[name].parameters()):
        raise FaithsumError(f"BART with the activation {name} is not supported")
    return ACT2FN[name]


class Norm:
    def __init__(self, weights: Weights, name: str) -> None:
        self._settings = weights.tensors[f"{name}.weight"], weights.tensors[f"{name}.bias"], NORM_EPS

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return add_layer_norm(residual, update, *self._settings)


class Embedding:
    def __init__(self, config: Any, weights: Weights, side: str) -> None:
        self.table = weights.tensors[f"model.{side}.embed_tokens.weight"]
        self._scale = sqrt(config.d_model) if config.scale_embedding else 1.0
        self._positions = weights.tensors[f"model.{side}.embed_positions.weight"][POSITION_OFFSET:]
        self.norm = Norm(weights, f"model.{side}.layernorm_embedding")

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[rows, hidden] in fp32, before the norm."""
        return self.table[tokens].float() * self._scale + self._positions[positions]


class Writer:
    """Stores rows' keys and values in their slots. BART has no rotary embedding, so that kernel turns them by 0."""

    def __init__(self, slots: Slots, head_dim: int) -> None:
        sin = torch.zeros(len(slots.tensor), head_dim // 2, dtype=torch.float32, device=slots.tensor.device)
        self._placement = sin + 1, sin, slots

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Returns the queries as [rows, heads, head_dim]."""
        return rotate_and_store(query, key, value, *self._placement, keys, values)


class Block:
    def __init__(self, config: Any, weights: Weights, name: str, heads: int) -> None:
        products = weights.products
        self.query_key_value, self.attention_out = products[f"{name}.self_attn.qkv"], products[f"{name}.self_attn.out"]
        self.attention_norm = Norm(weights, f"{name}.self_attn_layer_norm")
        self.softmax = Softmax((config.d_model // heads) ** -0.5)
        self._up, self._down = products[f"{name}.up"], products[f"{name}.down"]
        self._activation = _activation(config.activation_function)
        self._final_norm = Norm(weights, f"{name}.final_layer_norm")

    def feed_forward(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._final_norm(residual, self._down(self._activation(self._up(x))))


class DecoderBlock(Block):
    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        super().__init__(config, weights, name, config.decoder_attention_heads)
        cross, products = f"{name}.encoder_attn", weights.products
        self.cross_query, self.cross_key_value = products[f"{cross}.q"], products[f"{cross}.kv"]
        self.cross_out, self.cross_norm = products[f"{cross}.out"], Norm(weights, f"{cross}_layer_norm")


class Packed:
    """Whole texts side by side, with one layer's keys and values, which the next layer overwrites."""

    def __init__(self, texts: Sequence[Sequence[int]], heads: int, embedding: Embedding) -> None:
        lengths, table = [len(text) for text in texts], embedding.table
        rows, head_dim = sum(lengths), table.shape[1] // heads
        starts = accumulate(lengths, initial=0)
        self.spans = [Span(start, length, 0) for start, length in zip(starts, lengths, strict=False)]
        inputs = np.stack([np.concatenate(texts), np.concatenate([np.arange(length) for length in lengths])])
        self.residual = embedding(*upload(inputs, table.device))  # [rows, hidden]
        self._write = Writer(Slots(np.arange(rows), table.device), head_dim)
        self._caches = table.new_empty(2, heads, rows, head_dim).unbind()

    def plan(self, causal: bool) -> AttentionPlan:
        readers = [Reader(0, s.length, [s]) if causal else Reader.seeing_all(s.length, [s]) for s in self.spans]
        heads, device = len(self._caches[0]), self.residual.device
        return AttentionPlan([[reader] for reader in readers], heads, heads, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, softmax: Softmax) -> Tensor:
        """All are [rows, hidden]."""
        keys, values = self._caches
        return prefill_attention(self._write(query, key, value, keys, values), keys, values, plan, softmax).flatten(1)


class Encoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._embedding, self._heads = Embedding(config, weights, "encoder"), config.encoder_attention_heads
        self._blocks = [Block(config, weights, name, self._heads) for name in block_names(config, "encoder")]

    def __call__(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """The final states of all the texts' tokens, [rows, hidden]."""
        packed = Packed(texts, self._heads, self._embedding)
        residual, plan = packed.residual, packed.plan(causal=False)
        x = self._embedding.norm(residual, None)
        for block in self._blocks:
            query, key, value = block.query_key_value.each(x)
            attended = packed.attend(query, key, value, plan, block.softmax)
            x = block.feed_forward(residual, block.attention_norm(residual, block.attention_out(attended)))
        return x
