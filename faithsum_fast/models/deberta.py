"""DeBERTa-v3 with a classification head, on packed products and with no padding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.models.layout import Layout
from faithsum_fast.models.stack import activation
from faithsum_fast.models.weights import Weights, embedded
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.layer_steps import add_layer_norm
from faithsum_fast.ops.linear import Linear

BLOCK = 48  # rows; a block's products with the distances stay in the cache
_WORDS, _DISTANCES = "deberta.embeddings.word_embeddings.weight", "deberta.encoder.rel_embeddings.weight"
_FIRST_NORM, _DISTANCE_NORM = "deberta.embeddings.LayerNorm", "deberta.encoder.LayerNorm"
# What makes a DeBERTa-v2 config one of version 3: its value there, and transformers' default.
_VERSION_3 = {
    "relative_attention": (True, False),
    "share_att_key": (True, False),
    "position_biased_input": (False, True),
    "norm_rel_ebd": ("layer_norm", "none"),
    "type_vocab_size": (0, 0),
    "conv_kernel_size": (0, 0),
}


@dataclass(frozen=True)
class _Layer:
    name: str
    query_key_value: Linear
    attention_out: Linear
    up: Linear
    down: Linear
    distance_queries: Tensor  # [heads, head_dim, 2·context − 1] in fp32, by query position − key position
    distance_keys: Tensor  # the same, by key position − query position


class DebertaClassifier:
    """Owns the weights. Each layer's queries and keys of the distances are worked out once, and not for every batch."""

    @staticmethod
    def runs(config: Any) -> bool:
        return (
            config.model_type == "deberta-v2"
            and all(getattr(config, name, default) == value for name, (value, default) in _VERSION_3.items())
            and sorted(config.pos_att_type or ()) == ["c2p", "p2c"]
            and getattr(config, "position_buckets", 0) > 0
            and getattr(config, "embedding_size", config.hidden_size) == config.hidden_size
            and getattr(config, "attention_head_size", 0) in (0, config.hidden_size // config.num_attention_heads)
        )

    @staticmethod
    def layout(config: Any) -> Layout:
        layout, width, wide = Layout(), config.hidden_size, config.intermediate_size
        layout.add_table(_WORDS, config.vocab_size, width)
        layout.add_tensor(_DISTANCES, 2 * config.position_buckets, width)
        norms = [_FIRST_NORM, _DISTANCE_NORM]
        for name in _layer_names(config):
            projections = {f"{name}.attention.self.{kind}_proj": width for kind in ("query", "key", "value")}
            layout.add_product(f"{name}.qkv", width, projections, bias=True)
            layout.add_product(f"{name}.out", width, {f"{name}.attention.output.dense": width}, bias=True)
            layout.add_product(f"{name}.up", width, {f"{name}.intermediate.dense": wide}, bias=True)
            layout.add_product(f"{name}.down", wide, {f"{name}.output.dense": width}, bias=True)
            norms += [f"{name}.attention.output.LayerNorm", f"{name}.output.LayerNorm"]
        for norm in norms:
            layout.add_tensor(f"{norm}.weight", width)
            layout.add_tensor(f"{norm}.bias", width)
        layout.add_product("dense", width, {"pooler.dense": width}, bias=True)
        layout.add_product("out", width, {"classifier": len(config.id2label)}, bias=True, float_out=True)
        return layout

    def __init__(self, config: Any, weights: Weights) -> None:
        self.config, self.device, self._weights = config, weights.device, weights
        self._activate, self._activate_pooled = activation(config.hidden_act), activation(config.pooler_hidden_act)
        distances = self._norm(_DISTANCE_NORM, weights.tensors[_DISTANCES].to(torch.float32, copy=True), None)
        self._layers, distances = [], distances[_buckets(config).to(self.device)]
        for name in _layer_names(config):
            qkv, out, up, down = (weights.products[f"{name}.{kind}"] for kind in ("qkv", "out", "up", "down"))
            queries, keys, _ = (self._by_head(each).mT.contiguous() for each in qkv.each(distances))
            self._layers.append(_Layer(name, qkv, out, up, down, queries, keys.flip(2)))
        self.weight_bytes = weights.nbytes + 2 * sum(layer.distance_keys.nbytes for layer in self._layers)

    def __call__(self, inputs: Sequence[Mapping[str, Sequence[int]]]) -> Tensor:
        """Logits [texts, labels], from the last state of each text's first token."""
        texts, products = [each["input_ids"] for each in inputs], self._weights.products
        lengths = [len(text) for text in texts]
        residual = embedded(self._weights.table(_WORDS), upload(np.concatenate(texts), self.device)).float()
        x = self._norm(_FIRST_NORM, residual, None)
        for layer in self._layers:
            queries, keys, values = (each.split(lengths) for each in layer.query_key_value.each(x))
            mixed = torch.cat(list(map(partial(self._attend, layer), queries, keys, values)))
            x = self._norm(f"{layer.name}.attention.output.LayerNorm", residual, layer.attention_out(mixed))
            x = self._norm(f"{layer.name}.output.LayerNorm", residual, layer.down(self._activate(layer.up(x))))
        firsts = upload(np.cumsum([0, *lengths[:-1]]), self.device)
        return products["out"](self._activate_pooled(products["dense"](x[firsts])))

    def _attend(self, layer: _Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One text's, each [tokens, hidden]. A score adds each side's product with the distance to the other."""
        dtype, (query, key, value) = query.dtype, map(self._by_head, (query, key, value))
        scores = query @ key.mT
        _add_by_distance(scores, query, layer.distance_keys)
        _add_by_distance(scores.mT, key, layer.distance_queries)
        weights = scores.mul_((3 * query.shape[2]) ** -0.5).softmax(2)
        return (weights @ value).to(dtype).transpose(0, 1).flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        """From [rows, hidden] to [heads, rows, head_dim] in fp32."""
        return x.unflatten(1, (self.config.num_attention_heads, -1)).transpose(0, 1).float().contiguous()

    def _norm(self, name: str, residual: Tensor, update: Tensor | None) -> Tensor:
        weight, bias = (self._weights.tensors[f"{name}.{kind}"] for kind in ("weight", "bias"))
        return add_layer_norm(residual, update, weight, bias, self.config.layer_norm_eps)


def _add_by_distance(scores: Tensor, rows: Tensor, table: Tensor) -> None:
    """Adds rows[h, i] · table[h, :, j − i + centre] to scores[h, i, j].

    A block of rows is multiplied by just the columns that it reaches, and a skewed view picks each row's own.
    """
    tokens, centre = rows.shape[1], table.shape[2] // 2
    for start in range(0, tokens, BLOCK):
        block = rows[:, start : start + BLOCK]
        heads, count, _ = block.shape
        product = block @ table[..., centre - start - count + 1 : centre - start + tokens]
        width = product.shape[2]
        skewed = product.as_strided((heads, count, tokens), (count * width, width - 1, 1), count - 1)
        scores[:, start : start + BLOCK].add_(skewed)


def _buckets(config: Any) -> Tensor:
    """[2·context − 1], by query position − key position. Near distances have one each, and far ones share."""
    count, near, context = config.position_buckets, config.position_buckets // 2, config.max_position_embeddings
    most = max(getattr(config, "max_relative_positions", 0), 0) or context
    offsets = torch.arange(1 - context, context, device="cpu")
    # In fp32 and in this order, as in training, since some distances fall on a bucket's edge.
    growth = (offsets.abs().clamp(min=near) / near).log() / math.log((most - 1) / near) * (near - 1)
    far = (growth.ceil().long() + near) * offsets.sign()
    return (torch.where(offsets.abs() <= near, offsets, far) + count).clamp(0, 2 * count - 1)


def _layer_names(config: Any) -> list[str]:
    return [f"deberta.encoder.layer.{index}" for index in range(config.num_hidden_layers)]
