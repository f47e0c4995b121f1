"""T5 as a classifier: the logits of the first token of its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.models.stack import Packed
from faithsum_fast.models.t5 import T5
from faithsum_fast.models.weights import Weights


class T5Answers(T5):
    """It runs apart from an engine, since one step needs no cache."""

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self._start = config.decoder_start_token_id

    def first_logits(self, inputs: Sequence[Mapping[str, Sequence[int]]]) -> Tensor:
        """[texts, vocabulary]."""
        texts, decoder = [each["input_ids"] for each in inputs], self._decoder
        states, lengths = self._encoder.encode(texts), [len(text) for text in texts]
        packed = Packed([[self._start]] * len(texts), decoder)
        own = packed.plan(causal=True)

        def attend_source(layer: int, query: Tensor) -> Tensor:
            keys, values = (each.split(lengths) for each in decoder.crosses[layer].key_value.each(states))
            return torch.cat(list(map(self._attend, query.split(1), keys, values)))

        hidden = decoder.run(packed.residual, lambda _, q, k, v: packed.attend(q, k, v, own), attend_source)
        return self.project(hidden)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From one query [1, heads·head_dim] to its source's rows. T5 does not scale the scores."""
        q, k, v = (each.unflatten(1, (self._decoder.heads, -1)).transpose(0, 1).float() for each in (query, key, value))
        return ((q @ k.mT).softmax(2) @ v).to(query.dtype).view(1, -1)
