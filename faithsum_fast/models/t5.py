"""T5, Flan-T5 and mT5 on our forward pass: RMS norms before each sublayer, and attention biased by distance."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.models.encoder_decoder import EncoderDecoder
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.stack import Block, CrossAttention, Embedding, Norm, Stack, activation
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention import Softmax
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import add_norm, gated_gelu, gated_silu
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.recording import perform

SIDES = "encoder", "decoder"
CONTEXT = 4096  # T5 has no table of positions to run out of, but an encoder's time grows with the square
FLOAT16_HEADROOM = 64.0  # the feed-forward layers' outputs are computed this much smaller, or they could overflow


def trained_length(config: Any) -> int | None:
    """Of the inputs that a T5 was trained on, where its tokenizer cuts them. None for other families."""
    return getattr(config, "n_positions", 512) if config.model_type in ("t5", "mt5") else None


def _sublayer_names(config: Any, side: str) -> list[list[str]]:
    """For each block: self-attention, cross-attention in the decoder, and the feed-forward layer."""
    blocks, sublayers = (config.num_decoder_layers, 3) if side == "decoder" else (config.num_layers, 2)
    return [[f"{side}.block.{block}.layer.{index}" for index in range(sublayers)] for block in range(blocks)]


def _norm_names(config: Any, side: str) -> list[str]:
    """In the order in which they run."""
    names = [f"{sublayer}.layer_norm.weight" for block in _sublayer_names(config, side) for sublayer in block]
    return [*names, f"{side}.final_layer_norm.weight"]


def _bias_name(side: str) -> str:
    return f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"  # every block uses the first one's


def position_bias(by_bucket: Tensor, max_distance: int, both_ways: bool) -> Tensor:
    """From the learnt [buckets, heads] to [heads, 2·max_distance + 1] in fp32, by key position − query position.

    Half of a direction's buckets hold one distance each. The others widen geometrically up to `max_distance`.
    """
    offsets = torch.arange(-max_distance, max_distance + 1, device="cpu")
    count = len(by_bucket) // 2 if both_ways else len(by_bucket)
    distances, near = offsets.abs() if both_ways else (-offsets).clamp(min=0), count // 2
    # Some distances fall exactly on a bucket's edge, so this must be in fp32 and in this order, as in training.
    growth = (distances.clamp(min=near).float() / near).log() / math.log(max_distance / near) * (count - near)
    buckets = torch.where(distances < near, distances, (near + growth.long()).clamp(max=count - 1))
    if both_ways:
        buckets += count * (offsets > 0)
    return by_bucket[buckets.to(by_bucket.device)].T.float().contiguous()


@dataclass(frozen=True)
class _RmsNorm:
    weight: Tensor
    eps: float

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return add_norm(residual, update, self.weight, self.eps)


@dataclass(frozen=True)
class _FeedForward:
    up: Linear  # one layer, or a gate and what it multiplies
    activation: Callable[..., Tensor]  # of each of those
    down: Linear
    norm: Norm

    def __call__(self, residual: Tensor, x: Tensor) -> Tensor:
        wide = self.up.each(x)
        if x.dtype != torch.float16:
            return self.norm(residual, self.down(self.activation(*wide)))
        if len(wide) == 2:  # the gate's product can overflow too, so its linear side shrinks first
            perform(wide[1].div_, FLOAT16_HEADROOM)
        activated = self.activation(*wide)
        if len(wide) == 1:
            perform(activated.div_, FLOAT16_HEADROOM)
        perform(_add_enlarged, residual, self.down(activated))
        return self.norm(residual, None)


def _activation(config: Any) -> Callable[..., Tensor]:
    if not config.is_gated_act:
        return activation(config.dense_act_fn)
    fused = {"gelu_new": gated_gelu, "silu": gated_silu}
    return fused.get(config.dense_act_fn) or partial(_gated, activation(config.dense_act_fn))


def _gated(activate: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    out = output_like(gate, gate.shape)
    perform(partial(torch.mul, out=out), activate(gate), up)
    return out


def _add_enlarged(residual: Tensor, update: Tensor) -> None:
    residual.add_(update, alpha=FLOAT16_HEADROOM)


def _stack_of(config: Any, weights: Weights, side: str) -> Stack:
    tensors, products = weights.tensors, weights.products
    norms = (_RmsNorm(tensors[name], config.layer_norm_epsilon) for name in _norm_names(config, side))
    first_norm, blocks = next(norms), []
    for own, *crossing, dense in _sublayer_names(config, side):
        attention, cross = (products[f"{own}.qkv"], products[f"{own}.o"], next(norms)), None
        for name in crossing:
            cross = CrossAttention(products[f"{name}.q"], products[f"{name}.kv"], products[f"{name}.o"], next(norms))
        up, down = products[f"{dense}.up"], products[f"{dense}.down"]
        blocks.append(Block(*attention, cross, _FeedForward(up, _activation(config), down, next(norms))))
    bias = position_bias(tensors[_bias_name(side)], config.relative_attention_max_distance, side == "encoder")
    embedding = Embedding(weights.table(f"{side}.embed_tokens.weight"), config.d_model)
    return Stack(embedding, first_norm, blocks, config.num_heads, config.d_kv, Softmax(1.0, bias=bias))


class T5(EncoderDecoder):
    @staticmethod
    def plain_config(config: Any, module: Any = None) -> dict[str, Any]:
        plain = config.to_dict()
        if module is not None:  # distilling often drops layers from a loaded model
            plain |= {"num_layers": len(module.encoder.block), "num_decoder_layers": len(module.decoder.block)}
        return plain

    @staticmethod
    def layout(config: Any) -> Layout:
        width, inner, wide = config.d_model, config.num_heads * config.d_kv, config.d_ff
        tables = "shared.weight", *(f"{side}.embed_tokens.weight" for side in SIDES)
        layout = Layout(tied=(*tables, "lm_head.weight"))  # Flan-T5 stores another output layer, which stays apart

        def add_attention(sublayer: str, kind: str, *groups: str) -> None:
            for group in groups:
                widths = {f"{sublayer}.{kind}.{letter}": inner for letter in group}
                layout.add_product(f"{sublayer}.{group}", width, widths, bias=False)
            layout.add_product(f"{sublayer}.o", inner, {f"{sublayer}.{kind}.o": width}, bias=False)

        for table in tables:
            layout.add_table(table, config.vocab_size, width)
        layout.add_product("head", width, {"lm_head": config.vocab_size}, bias=False, float_out=True)
        for side in SIDES:
            layout.add_tensor(_bias_name(side), config.relative_attention_num_buckets, config.num_heads)
            for name in _norm_names(config, side):
                layout.add_tensor(name, width)
            for own, *crossing, dense in _sublayer_names(config, side):
                add_attention(own, "SelfAttention", "qkv")
                for name in crossing:
                    add_attention(name, "EncDecAttention", "q", "kv")
                ups = [f"{dense}.DenseReluDense.{up}" for up in (("wi_0", "wi_1") if config.is_gated_act else ("wi",))]
                layout.add_product(f"{dense}.up", width, dict.fromkeys(ups, wide), bias=False)
                layout.add_product(f"{dense}.down", wide, {f"{dense}.DenseReluDense.wo": width}, bias=False)
        return layout

    def __init__(self, config: Any, weights: Weights) -> None:
        encoder, decoder = (_stack_of(config, weights, side) for side in SIDES)
        super().__init__(config, weights, encoder, decoder, config.d_ff, max(CONTEXT, trained_length(config) or 0))
        self._output_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else None

    def project(self, hidden: Tensor) -> Tensor:
        return super().project(hidden if self._output_scale is None else hidden * self._output_scale)
