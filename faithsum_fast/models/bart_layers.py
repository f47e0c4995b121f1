"""The layers of BART, mBART and Pegasus, which name their weights alike. The summariser and the classifier share them.

           normalises             the embedding    positions
BART       after each sublayer    has a norm       learnt
mBART      before it              has a norm       learnt
Pegasus    before it              has none         sines and cosines
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.models.layout import Layout
from faithsum_fast.models.stack import Block, CrossAttention, Embedding, Norm, Stack, activation
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention import Softmax
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import add_layer_norm
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.recording import perform

SIDES = "encoder", "decoder"
SHARED = "model.shared.weight"
NORM_EPS = 1e-5
POSITION_OFFSET = 2  # the first rows of a learnt table of positions are never used


def computed_weights(config: Any) -> list[str]:
    """Those that follow from a formula, and that a checkpoint may therefore leave out."""
    return [f"model.{side}.embed_positions.weight" for side in SIDES] if config.model_type == "pegasus" else []


def _normalises_first(config: Any) -> bool:
    return config.model_type in ("mbart", "pegasus")


def _block_names(config: Any, side: str) -> list[str]:
    return [f"model.{side}.layers.{layer}" for layer in range(getattr(config, f"{side}_layers"))]


def _norm_names(config: Any, side: str) -> list[str]:
    """In the order in which they run: one before the first sublayer, and one after each."""
    kinds = ("self_attn", "encoder_attn", "final") if side == "decoder" else ("self_attn", "final")
    names = [f"{block}.{kind}_layer_norm" for block in _block_names(config, side) for kind in kinds]
    if _normalises_first(config):
        return [*names, f"model.{side}.layer_norm"]
    return [f"model.{side}.layernorm_embedding", *names]


def add_body(layout: Layout, config: Any) -> None:
    """Adds the encoder and the decoder."""
    width, offset = config.d_model, 0 if config.model_type == "pegasus" else POSITION_OFFSET

    def add_projections(attention: str, *groups: Sequence[str]) -> None:
        for group in groups:
            widths = {f"{attention}.{kind}_proj": width for kind in group}
            layout.add_product(f"{attention}.{''.join(group)}", width, widths, bias=True)

    tables = SHARED, "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"
    for table in tables:
        layout.add_table(table, config.vocab_size, width)
    if config.tie_word_embeddings:
        layout.tied = (*tables, *layout.tied)
    layout.buffers = (*layout.buffers, *computed_weights(config))
    for side in SIDES:
        stack, wide = f"model.{side}", getattr(config, f"{side}_ffn_dim")
        layout.add_tensor(f"{stack}.embed_positions.weight", config.max_position_embeddings + offset, width)
        for norm in _norm_names(config, side) + [f"{stack}.layernorm_embedding"] * (config.model_type == "mbart"):
            layout.add_tensor(f"{norm}.weight", width)
            layout.add_tensor(f"{norm}.bias", width)
        for name in _block_names(config, side):
            add_projections(f"{name}.self_attn", "qkv", ["out"])
            if side == "decoder":
                add_projections(f"{name}.encoder_attn", "q", "kv", ["out"])
            layout.add_product(f"{name}.up", width, {f"{name}.fc1": wide}, bias=True)
            layout.add_product(f"{name}.down", wide, {f"{name}.fc2": width}, bias=True)


@dataclass(frozen=True)
class _LayerNorm:
    weight: Tensor
    bias: Tensor
    keeps_residual: bool  # or else the residual stream is normalised too

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        if self.keeps_residual:  # the kernel overwrites its input, so it is given a copy
            if update is not None:
                perform(residual.add_, update)
            copy = output_like(residual, residual.shape)
            perform(copy.copy_, residual)
            residual, update = copy, None
        return add_layer_norm(residual, update, self.weight, self.bias, NORM_EPS)


@dataclass(frozen=True)
class _TwoNorms:
    first: Norm
    second: Norm

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        self.first(residual, update)
        return self.second(residual, None)


@dataclass(frozen=True)
class _FeedForward:
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear
    norm: Norm

    def __call__(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.norm(residual, self.down(self.activation(self.up(x))))


def _sinusoids(positions: int, width: int) -> Tensor:
    """[positions, width] in fp64: the sines of the angles, then their cosines."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width
    angles = torch.arange(positions, dtype=torch.float64, device="cpu")[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


def _embedding(config: Any, weights: Weights, side: str) -> Embedding:
    positions = weights.tensors[f"model.{side}.embed_positions.weight"]
    if config.model_type != "pegasus":
        positions = positions[POSITION_OFFSET:]
    elif not positions.any():  # the checkpoint left it out
        positions = _sinusoids(*positions.shape).float().to(positions)
    scale = sqrt(config.d_model) if config.scale_embedding else 1.0
    return Embedding(weights.table(f"model.{side}.embed_tokens.weight"), config.d_model, scale, positions)


def stack_of(config: Any, weights: Weights, side: str) -> Stack:
    def norm(name: str, keeps_residual: bool) -> Norm:
        return _LayerNorm(weights.tensors[f"{name}.weight"], weights.tensors[f"{name}.bias"], keeps_residual)

    norms, products = (norm(name, _normalises_first(config)) for name in _norm_names(config, side)), weights.products
    first_norm, blocks = next(norms), []
    if config.model_type == "mbart":
        first_norm = _TwoNorms(norm(f"model.{side}.layernorm_embedding", False), first_norm)
    for name in _block_names(config, side):
        attention, cross = (products[f"{name}.self_attn.qkv"], products[f"{name}.self_attn.out"], next(norms)), None
        if side == "decoder":
            query, key_value, out = (products[f"{name}.encoder_attn.{kind}"] for kind in ("q", "kv", "out"))
            cross = CrossAttention(query, key_value, out, next(norms))
        up, down = products[f"{name}.up"], products[f"{name}.down"]
        blocks.append(
            Block(*attention, cross, _FeedForward(up, activation(config.activation_function), down, next(norms)))
        )
    heads = getattr(config, f"{side}_attention_heads")
    head_dim = config.d_model // heads
    return Stack(_embedding(config, weights, side), first_norm, blocks, heads, head_dim, Softmax(head_dim**-0.5))
