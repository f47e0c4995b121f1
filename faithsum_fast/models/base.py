"""What the engine and a model know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.models.layout import Layout
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention import Softmax, decode_attention, mass_by_head, prefill_attention
from faithsum_fast.ops.attention_plan import AttentionPlan, Span
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import Slots


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    intermediate: int
    vocabulary: int
    context: int
    tied_embeddings: bool
    long_rope: bool

    @property
    def context_limit(self) -> str:
        """The context, as an error names it."""
        note = " (LongRoPE's extension of it is not supported)" if self.long_rope else ""
        return f"the model's context of {self.context:,}{note}"


def has_long_rope(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def context_of(config: Any) -> int:
    """The most positions that the model can be run on."""
    context = getattr(config, "max_position_embeddings", None) or 2**30
    rope = getattr(config, "rope_parameters", None) or {}
    if has_long_rope(config):
        # Past this, transformers switches frequencies by the longest sequence in the batch.
        return rope.get("original_max_position_embeddings", context)
    if rope.get("rope_type") == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return context


@dataclass(eq=False)
class Source:
    """The input of an encoder. The cache holds its cross-attention keys and values, once for all who read it."""

    tokens: Sequence[int]
    spans: Sequence[Span]
    for_copying: Any = None  # what PROM keeps of the encoder's states


@dataclass
class Cross:
    """What a step's rows read of their sources."""

    plan: AttentionPlan
    sources: list[Source]  # of each row
    key_weights: Tensor | None = None  # PROM's: [rows, source positions]
    gates: Tensor | None = None  # PROM's: [rows]


@dataclass
class ForwardBatch:
    """One forward pass over packed tokens. The rows whose output is read come first."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Slots
    keys: list[Tensor]  # per layer, [kv_heads, capacity, head_dim]
    values: list[Tensor]
    decode_plan: AttentionPlan | None
    prefill_plan: AttentionPlan | None
    mass: Tensor | None = None  # [read rows, sentences]
    early_layers: Collection[int] = ()
    cross: Cross | None = None
    early: dict[int, Tensor] = field(default_factory=dict)  # the residual stream after that many blocks, at read rows
    # If asked for, each layer adds its [read rows, heads, sentences]. It is slow, and serves calibration.
    by_head: list[Tensor] | None = None

    @property
    def reads(self) -> int:
        return self.decode_plan.rows if self.decode_plan else 0

    def attend(self, layer: int, query: Tensor, softmax: Softmax) -> Tensor:
        """query is [rows, heads, head_dim], or only its read rows. The step's keys must be stored already."""
        keys, values, reads = self.keys[layer], self.values[layer], self.reads
        outputs = []
        if self.decode_plan:
            outputs.append(self.pool(layer, query[:reads], self.decode_plan, softmax))
        if self.prefill_plan and query.shape[0] > reads:
            outputs.append(prefill_attention(query[reads:], keys, values, self.prefill_plan, softmax))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, out=output_like(query, query.shape))

    def pool(
        self, layer: int, query: Tensor, plan: AttentionPlan, softmax: Softmax, key_weights: Tensor | None = None
    ) -> Tensor:
        """Attention of the read rows, which also adds to the mass of those that pool."""
        if self.by_head is not None and plan.mass_width:
            self.by_head.append(mass_by_head(query, self.keys[layer], plan, softmax))
        return decode_attention(
            query, self.keys[layer], self.values[layer], plan, softmax, layer, self.mass, key_weights
        )


class Model(ABC):
    """A forward pass over packed tokens. It owns its weights; the engine owns the cache of keys and values."""

    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    weight_bytes: int
    quantize: str | None = None
    capturable = False  # `forward` depends on a step's tensors alone, so a CUDA graph can stand in for it
    tapeable = False  # on the CPU all its work goes through `perform`, so a step can be recorded and replayed

    @abstractmethod
    def forward(self, batch: ForwardBatch) -> Tensor:
        """Stores the step's keys and values, and returns the final states of its read rows, [reads, hidden]."""

    @abstractmethod
    def project(self, hidden: Tensor) -> Tensor:
        """The output layer alone: [rows, hidden] to [rows, vocabulary]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The output layer and whatever the model does after it."""
        return self.project(hidden)

    def step_logits(self, batch: ForwardBatch, hidden: Tensor, rows: np.ndarray) -> Tensor:
        """The logits of these rows of a batch, whose `forward` returned hidden."""
        return self.logits(hidden.index_select(0, upload(rows, self.device)))

    def encode(self, sources: Sequence[Source], keys: list[Tensor], values: list[Tensor]) -> None:
        """Stores the sources' cross-attention keys and values in the caches of each decoder layer."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")


class OwnModel(Model):
    """A model on our own forward pass. It is built from a plain config and weights, wherever those came from."""

    def __init__(self, config: Any, weights: Weights) -> None:
        """`config` has the fields of `plain_config` as attributes, and `weights` the parts that `layout` lists."""
        self.dtype, self.device, self.weight_bytes = weights.dtype, weights.device, weights.nbytes
        self.quantize = weights.quantize

    @staticmethod
    @abstractmethod
    def runs(config: Any) -> bool:
        """Whether this forward pass computes all that a config of its family asks for."""

    @staticmethod
    @abstractmethod
    def plain_config(config: Any, module: Any = None) -> dict[str, Any]:
        """A transformers config as plain data. A loaded `module` has the last word on what it can change."""

    @staticmethod
    @abstractmethod
    def layout(config: Any) -> Layout: ...
