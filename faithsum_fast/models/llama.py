"""Our forward pass for Llama and the families that share its layout: Mistral, Qwen2, Qwen3 and SmolLM3."""

from typing import Any

import torch
from torch import Tensor

from faithsum_fast.models.base import ForwardBatch, ModelConfig, OwnModel, context_of, has_long_rope
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.weights import Weights, embedded
from faithsum_fast.ops.attention import NO_WINDOW, Softmax
from faithsum_fast.ops.buffers import output_like
from faithsum_fast.ops.layer_steps import HeadNorms, add_norm, rotate_and_store
from faithsum_fast.ops.products import NATIVE_ROUTES, gated_product, normed_product
from faithsum_fast.ops.recording import perform

EMBEDDING = "model.embed_tokens.weight"


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _window(config: Any, layer: int) -> int:
    """Llama has none and Mistral has one for the whole model. The others choose it layer by layer."""
    family = config.model_type
    slides = family == "mistral" or (family != "llama" and config.layer_types[layer] == "sliding_attention")
    return (config.sliding_window if slides else None) or NO_WINDOW


def _rotary(config: Any, module: Any) -> tuple[Tensor, float]:
    """The frequencies [head_dim / 2] and the scale of cos and sin. They carry any scaling, such as Llama 3.1's."""
    if module is not None:
        rotary = module.model.rotary_emb
        dynamic = rotary.rope_type in ("dynamic", "longrope")  # these overwrite inv_freq after a long input
        frequencies = rotary.original_inv_freq if dynamic else rotary.inv_freq
        if not frequencies.is_meta:
            return frequencies, rotary.attention_scaling
    if (kind := config.rope_parameters["rope_type"]) == "default":
        exponents = torch.arange(0, _head_dim(config), 2, dtype=torch.float32, device="cpu") / _head_dim(config)
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if kind not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"its rotary embedding is of the unknown type {kind!r}")
    return ROPE_INIT_FUNCTIONS[kind](config)


class _Block:
    def __init__(self, config: Any, weights: Weights, layer: int) -> None:
        name, tensors, products = f"model.layers.{layer}", weights.tensors, weights.products
        self.attention_norm = tensors[f"{name}.input_layernorm.weight"]
        self.query_key_value, self.attention_out = products[f"{name}.query_key_value"], products[f"{name}.out"]
        self.mlp_norm = tensors[f"{name}.post_attention_layernorm.weight"]
        self.gate_up, self.down = products[f"{name}.gate_up"], products[f"{name}.down"]
        self.head_norms = None
        if config.model_type == "qwen3":
            query, key = (tensors[f"{name}.self_attn.{kind}_norm.weight"] for kind in "qk")
            self.head_norms = HeadNorms(query, key, config.rms_norm_eps)
        self.softmax = Softmax(_head_dim(config) ** -0.5, _window(config, layer))
        # Despite its name, SmolLM3's list has a 1 for each layer that does use the rotary embedding.
        self.rotates = config.model_type != "smollm3" or bool(config.no_rope_layers[layer])


class Llama(OwnModel):
    """Owns the weights of a decoder with RMS norms, rotary attention and a gated SiLU feed-forward layer."""

    capturable = True

    @staticmethod
    def runs(config: Any) -> bool:
        kinds = set(getattr(config, "layer_types", None) or ())
        return config.hidden_act in ("silu", "swish") and kinds <= {"full_attention", "sliding_attention"}

    @staticmethod
    def plain_config(config: Any, module: Any = None) -> dict[str, Any]:
        frequencies, scale = _rotary(config, module)
        plain = config.to_dict() | {"rotary_frequencies": frequencies.float().tolist(), "rotary_scale": float(scale)}
        if module is not None:
            plain["num_hidden_layers"] = min(config.num_hidden_layers, len(module.model.layers))
        return plain

    @staticmethod
    def layout(config: Any) -> Layout:
        family, hidden, wide, dim = config.model_type, config.hidden_size, config.intermediate_size, _head_dim(config)
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        out_bias = family in ("llama", "qwen3", "smollm3") and config.attention_bias
        in_bias, mlp_bias = out_bias or family == "qwen2", family in ("llama", "smollm3") and config.mlp_bias
        layout = Layout(tied=(EMBEDDING, "lm_head.weight") if config.tie_word_embeddings else ())
        layout.add_table(EMBEDDING, config.vocab_size, hidden)
        layout.add_tensor("model.norm.weight", hidden)
        # The largest product comes first, so that it is held twice only while little else is in memory.
        layout.add_product("head", hidden, {"lm_head": config.vocab_size}, bias=False, float_out=True)
        for layer in range(config.num_hidden_layers):
            name = f"model.layers.{layer}"
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            layout.add_tensor(f"{name}.input_layernorm.weight", hidden)
            layout.add_tensor(f"{name}.post_attention_layernorm.weight", hidden)
            for kind in "qk" if family == "qwen3" else ():
                layout.add_tensor(f"{attention}.{kind}_norm.weight", dim)
            widths = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            # Four bits do most harm here and in the early down projections. With grouped heads this matrix is small.
            layout.add_product(f"{name}.query_key_value", hidden, widths, in_bias, sensitive=keys < queries)
            layout.add_product(f"{name}.out", queries, {f"{attention}.o_proj": hidden}, out_bias)
            layout.add_product(f"{name}.gate_up", hidden, {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}, mlp_bias)
            early = layer < config.num_hidden_layers // 3
            layout.add_product(f"{name}.down", wide, {f"{mlp}.down_proj": hidden}, mlp_bias, sensitive=early)
        return layout

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self._embedding, self._head = weights.table(EMBEDDING), weights.products["head"]
        self._blocks = [_Block(config, weights, layer) for layer in range(config.num_hidden_layers)]
        self._norm, self._eps = weights.tensors["model.norm.weight"], config.rms_norm_eps
        self._frequencies = torch.tensor(config.rotary_frequencies, dtype=torch.float32, device=self.device)
        self._rotary_scale = config.rotary_scale
        self._all_rotate = all(block.rotates for block in self._blocks)
        self.tapeable = self._head.route in NATIVE_ROUTES
        self.config = ModelConfig(
            layers=len(self._blocks),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=_head_dim(config),
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            vocabulary=self._head.widths[0],
            context=context_of(config),
            long_rope=has_long_rope(config),
            tied_embeddings=config.tie_word_embeddings,
        )

    def forward(self, batch: ForwardBatch) -> Tensor:
        reads = batch.reads
        room, update = output_like(self._norm, (len(batch.tokens), self.config.hidden)), None
        residual = output_like(room, room.shape, torch.float32)
        cos, sin = output_like(residual, (2, len(residual), len(self._frequencies)))
        perform(self._embed, batch.tokens, batch.positions[:, None], room, residual, cos, sin)
        rotations = {True: (cos, sin)}
        if not self._all_rotate:  # a layer with no rotary embedding turns its queries and keys by an angle of 0
            one, zero = output_like(cos, (2, *cos.shape))
            rotations[False] = one, zero
            perform(one.fill_, 1)
            perform(zero.fill_, 0)
        for layer, block in enumerate(self._blocks):
            query, key, value = normed_product(block.query_key_value, residual, update, block.attention_norm, self._eps)
            if layer in batch.early_layers:
                batch.early[layer] = output_like(query, (reads, self.config.hidden))
                perform(batch.early[layer].copy_, residual[:reads])
            caches = batch.keys[layer], batch.values[layer]
            query = rotate_and_store(
                query, key, value, *rotations[block.rotates], batch.slots, *caches, block.head_norms
            )
            if block is self._blocks[-1]:  # the other rows were needed only for their keys and values
                if not reads:
                    return query.new_empty(0, self.config.hidden)
                query, residual = query[:reads], residual[:reads]
            update = block.attention_out(batch.attend(layer, query, block.softmax).flatten(1))
            update = gated_product(
                block.down, *normed_product(block.gate_up, residual, update, block.mlp_norm, self._eps)
            )
        return add_norm(residual, update, self._norm, self._eps)

    def _embed(
        self, tokens: Tensor, positions: Tensor, room: Tensor, residual: Tensor, cos: Tensor, sin: Tensor
    ) -> None:
        """From tokens [rows] and positions [rows, 1], fills `residual`, `cos` and `sin`."""
        residual.copy_(embedded(self._embedding, tokens, room))
        angles = sin.copy_(positions).mul_(self._frequencies)
        torch.cos(angles, out=cos).mul_(self._rotary_scale)
        angles.sin_().mul_(self._rotary_scale)

    def project(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
