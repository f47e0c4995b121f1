"""Our forward pass for encoder-decoder models: an encoder on whole sources, and a decoder on packed tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from faithsum_fast.models.base import Cross, ForwardBatch, ModelConfig, OwnModel, Source
from faithsum_fast.models.stack import Stack, Writer
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.attention_plan import slots_of
from faithsum_fast.ops.layer_steps import Slots
from faithsum_fast.ops.products import NATIVE_ROUTES


class EncoderDecoder(OwnModel):
    """Owns both stacks. The engine's cache holds the encoder's output, as each decoder layer's keys and values."""

    capturable = True

    @staticmethod
    def runs(config: Any) -> bool:
        return config.is_encoder_decoder

    def __init__(
        self, config: Any, weights: Weights, encoder: Stack, decoder: Stack, intermediate: int, context: int
    ) -> None:
        """`intermediate` is the width of the widest feed-forward layer."""
        super().__init__(config, weights)
        self._encoder, self._decoder, self._head = encoder, decoder, weights.products["head"]
        self.tapeable = self._head.route in NATIVE_ROUTES
        self.config = ModelConfig(
            layers=len(decoder.blocks),
            heads=decoder.heads,
            kv_heads=decoder.heads,
            head_dim=decoder.head_dim,
            hidden=config.d_model,
            intermediate=intermediate,
            vocabulary=self._head.widths[0],
            context=context,
            long_rope=False,
            tied_embeddings=config.tie_word_embeddings,
        )

    def encode(self, sources: Sequence[Source], keys: list[Tensor], values: list[Tensor]) -> None:
        states = self._encoder.encode([source.tokens for source in sources])
        slots = Slots(slots_of([span for source in sources for span in source.spans]), self.device)
        write = Writer(slots, self.config.head_dim)
        for cross, *caches in zip(self._decoder.crosses, keys, values, strict=True):
            key, value = cross.key_value.each(states)
            write(key[:, : self.config.head_dim], key, value, *caches)  # there are no queries; one head stands in
        for source, own in zip(sources, states.split([len(source.tokens) for source in sources]), strict=True):
            self._remember(source, own)

    def _remember(self, source: Source, states: Tensor) -> None:
        """Keeps what decoding needs of the encoder's states [positions, hidden], besides keys and values."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._run_decoder(batch, self._decoder.embedding(batch.tokens, batch.positions))

    def _run_decoder(self, batch: ForwardBatch, residual: Tensor) -> Tensor:
        decoder, cross, write = self._decoder, cross_of(batch), Writer(batch.slots, self.config.head_dim)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            query = write(query, key, value, batch.keys[layer], batch.values[layer])
            return batch.attend(layer, query, decoder.softmax).flatten(1)

        def attend_source(layer: int, query: Tensor) -> Tensor:
            key_weights = cross.key_weights if layer == len(decoder.blocks) - 1 else None
            query = query.view(-1, decoder.heads, decoder.head_dim)
            return batch.pool(layer, query, cross.plan, decoder.cross_softmax, key_weights).flatten(1)

        return decoder.run(residual, attend, attend_source)

    def project(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


def cross_of(batch: ForwardBatch) -> Cross:
    if batch.cross is None or batch.prefill_plan is not None:
        raise ValueError("the decoder needs a source, and a prompt of one token")
    return batch.cross
