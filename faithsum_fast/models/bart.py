"""Our forward pass for BART: an encoder on whole sources, and a decoder on packed tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from faithsum_fast.models.bart_layers import (
    DecoderBlock,
    Embedding,
    Encoder,
    Writer,
    add_body,
    block_names,
    plain_bart_config,
)
from faithsum_fast.models.base import Cross, ForwardBatch, ModelConfig, OwnModel, Source
from faithsum_fast.models.layout import Layout, Product
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention_plan import slots_of
from faithsum_fast.ops.layer_steps import Slots


def is_bart(config: Any) -> bool:
    return config.is_encoder_decoder and config.model_type in ("bart", "faithsum_prom")


class Bart(OwnModel):
    """Owns BART's weights. The engine's cache holds the encoder's output, as each decoder layer's keys and values."""

    capturable = True
    runs = staticmethod(is_bart)
    plain_config = staticmethod(plain_bart_config)

    @staticmethod
    def layout(config: Any) -> Layout:
        weight, bias = "lm_head.weight", "final_logits_bias"
        layout = Layout(
            shapes={weight: (config.vocab_size, config.d_model), bias: (1, config.vocab_size)},
            products={"head": Product(((weight, bias),), float_out=True)},
            tied=(weight,) if config.tie_word_embeddings else (),
            buffers=(bias,),
        )
        add_body(layout, config)
        return layout

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self._encoder, self._embedding = Encoder(config, weights), Embedding(config, weights, "decoder")
        self._decoder = [DecoderBlock(config, weights, name) for name in block_names(config, "decoder")]
        self._head = weights.products["head"]
        self.config = ModelConfig(
            layers=len(self._decoder),
            heads=config.decoder_attention_heads,
            kv_heads=config.decoder_attention_heads,
            head_dim=config.d_model // config.decoder_attention_heads,
            hidden=config.d_model,
            intermediate=max(config.encoder_ffn_dim, config.decoder_ffn_dim),
            vocabulary=self._head.widths[0],
            context=config.max_position_embeddings,
            long_rope=False,
            tied_embeddings=config.tie_word_embeddings,
        )

    def encode(self, sources: Sequence[Source], keys: list[Tensor], values: list[Tensor]) -> None:
        states = self._encoder([source.tokens for source in sources])
        slots = Slots(slots_of([span for source in sources for span in source.spans]), self.device)
        write = Writer(slots, self.config.head_dim)
        for block, *caches in zip(self._decoder, keys, values, strict=True):
            key, value = block.cross_key_value.each(states)
            write(key[:, : self.config.head_dim], key, value, *caches)  # there are no queries; one head stands in
        for source, own in zip(sources, states.split([len(source.tokens) for source in sources]), strict=True):
            self._remember(source, own)

    def _remember(self, source: Source, states: Tensor) -> None:
        """Keeps what decoding needs of the encoder's states [positions, hidden], besides keys and values."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._run_decoder(batch, self._embedding(batch.tokens, batch.positions))

    def _run_decoder(self, batch: ForwardBatch, residual: Tensor) -> Tensor:
        cross, write = cross_of(batch), Writer(batch.slots, self.config.head_dim)
        x = self._embedding.norm(residual, None)
        for layer, block in enumerate(self._decoder):
            caches = batch.keys[layer], batch.values[layer]
            query, key, value = block.query_key_value.each(x)
            attended = batch.attend(layer, write(query, key, value, *caches), block.softmax)
            x = block.attention_norm(residual, block.attention_out(attended.flatten(1)))
            query = block.cross_query(x).view_as(attended)
            key_weights = cross.key_weights if block is self._decoder[-1] else None
            attended = batch.pool(layer, query, cross.plan, block.softmax, key_weights)
            x = block.feed_forward(residual, block.cross_norm(residual, block.cross_out(attended.flatten(1))))
        return x

    def project(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


def cross_of(batch: ForwardBatch) -> Cross:
    if batch.cross is None or batch.prefill_plan is not None:
        raise ValueError("BART's decoder needs a source, and a prompt of one token")
    return batch.cross
