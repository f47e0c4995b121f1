"""Our forward pass for Llama and the families that share its layout: Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from faithsum_fast.models.base import ForwardBatch, Model, ModelConfig, context_of, has_long_rope, linear_of
from faithsum_fast.ops.attention import NO_WINDOW, Softmax
from faithsum_fast.ops.backend import CPU_KERNELS
from faithsum_fast.ops.buffers import discard, output_like
from faithsum_fast.ops.layer_steps import HeadNorms, add_norm, gated_silu, rotate_and_store
from faithsum_fast.ops.linear import product_route
from faithsum_fast.ops.recording import perform

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_llama_like(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and config.hidden_act in ("silu", "swish")
    )


class _Block:
    def __init__(self, block: Any, config: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.attention_norm = block.input_layernorm.weight.detach()
        self.query_key_value = linear_of(attention.q_proj, attention.k_proj, attention.v_proj)
        self.attention_out = linear_of(attention.o_proj)
        self.mlp_norm = block.post_attention_layernorm.weight.detach()
        self.gate_up = linear_of(mlp.gate_proj, mlp.up_proj)
        self.down = linear_of(mlp.down_proj)
        self.head_norms = None
        if config.model_type == "qwen3":
            weights = attention.q_norm.weight.detach(), attention.k_norm.weight.detach()
            self.head_norms = HeadNorms(*weights, config.rms_norm_eps)
        # Mistral has one window for the model; Qwen sets it layer by layer.
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        self.softmax = Softmax(attention.scaling, window or NO_WINDOW)
        self.nbytes = sum(part.nbytes for part in (self.query_key_value, self.attention_out, self.gate_up, self.down))


class Llama(Model):
    capturable = True

    def __init__(self, model: Any, consume: bool = False) -> None:
        """With `consume`, each weight is given up as soon as it is packed, and the model is useless afterwards."""
        config, body = model.config, model.model
        self._embedding = body.embed_tokens.weight.detach()
        consume = consume and product_route(self._embedding.device, self._embedding.dtype) != "torch"
        self._blocks = []
        for block in body.layers[: config.num_hidden_layers]:
            self._blocks.append(_Block(block, config))
            for weight in block.parameters() if consume else ():
                if weight.ndim == 2:
                    discard(weight)
        self._norm, self._eps = body.norm.weight.detach(), config.rms_norm_eps
        self._head = linear_of(model.lm_head, float_out=True)
        if consume and model.lm_head.weight.data_ptr() != self._embedding.data_ptr():
            discard(model.lm_head.weight)
        self.tapeable = self._head.route in CPU_KERNELS
        self.dtype, self.device = self._embedding.dtype, self._embedding.device
        # The frequencies carry the config's rotary scaling, such as Llama 3.1's.
        rotary = body.rotary_emb
        dynamic = rotary.rope_type in ("dynamic", "longrope")  # these overwrite inv_freq after a long input
        self._frequencies = (rotary.original_inv_freq if dynamic else rotary.inv_freq).to(self.device, torch.float32)
        self._rotary_scale = rotary.attention_scaling
        self.config = ModelConfig(
            layers=len(self._blocks),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=body.layers[0].self_attn.head_dim,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            vocabulary=self._head.widths[0],
            context=context_of(config),
            long_rope=has_long_rope(config),
            tied_embeddings=config.tie_word_embeddings,
        )
        self.weight_bytes = self._embedding.nbytes + self._head.nbytes + sum(block.nbytes for block in self._blocks)

    def forward(self, batch: ForwardBatch) -> Tensor:
        reads = batch.reads
        embedded, update = output_like(self._embedding, (len(batch.tokens), self.config.hidden)), None
        residual = output_like(embedded, embedded.shape, torch.float32)
        cos, sin = output_like(residual, (2, len(residual), len(self._frequencies)))
        perform(self._embed, batch.tokens, batch.positions[:, None], embedded, residual, cos, sin)
        for layer, block in enumerate(self._blocks):
            x = add_norm(residual, update, block.attention_norm, self._eps)
            if layer in batch.early_layers:
                batch.early[layer] = output_like(x, (reads, self.config.hidden))
                perform(batch.early[layer].copy_, residual[:reads])
            query, key, value = block.query_key_value.each(x)
            caches = batch.keys[layer], batch.values[layer]
            query = rotate_and_store(query, key, value, cos, sin, batch.slots, *caches, block.head_norms)
            if block is self._blocks[-1]:  # the other rows were needed only for their keys and values
                if not reads:
                    return x[:0]
                query, residual = query[:reads], residual[:reads]
            update = block.attention_out(batch.attend(layer, query, block.softmax).flatten(1))
            x = add_norm(residual, update, block.mlp_norm, self._eps)
            update = block.down(gated_silu(*block.gate_up.each(x)))
        return add_norm(residual, update, self._norm, self._eps)

    def _embed(
        self, tokens: Tensor, positions: Tensor, embedded: Tensor, residual: Tensor, cos: Tensor, sin: Tensor
    ) -> None:
        """Fills the last four from tokens [rows] and positions [rows, 1]."""
        residual.copy_(torch.index_select(self._embedding, 0, tokens, out=embedded))
        angles = sin.copy_(positions).mul_(self._frequencies)
        torch.cos(angles, out=cos).mul_(self._rotary_scale)
        angles.sin_().mul_(self._rotary_scale)

    def project(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
