"""Our forward pass for BART: an encoder on whole sources, and a decoder on packed tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from faithsum_fast.models.bart_layers import DecoderBlock, Embedding, Encoder, Writer
from faithsum_fast.models.base import Cross, ForwardBatch, Model, ModelConfig, Source
from faithsum_fast.models.prom import PromConfig
from faithsum_fast.ops.attention_plan import slots_of
from faithsum_fast.ops.layer_steps import Slots
from faithsum_fast.ops.linear import Linear


def is_bart(config: Any) -> bool:
    return config.is_encoder_decoder and config.model_type in ("bart", PromConfig.model_type)


class Bart(Model):
    capturable = True

    def __init__(self, model: Any) -> None:
        config, encoder, decoder = model.config, model.model.encoder, model.model.decoder
        self._encoder, self._embedding = Encoder(encoder, config), Embedding(decoder)
        self._decoder = [DecoderBlock(block, config.activation_function) for block in decoder.layers]
        self._head = Linear((model.lm_head.weight.detach(), model.final_logits_bias[0].to(model.dtype)), float_out=True)
        self.dtype, self.device = model.dtype, model.device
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
        self.weight_bytes = self._head.nbytes + sum(parameter.nbytes for parameter in model.parameters())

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
