"""Forward passes of sequence classifiers: BART's on our kernels with no padding, any other in transformers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from faithsum_fast.models.bart_layers import SIDES, add_body, stack_of
from faithsum_fast.models.base import context_of
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.stack import Packed
from faithsum_fast.models.weights import ModuleWeights, Weights, prepared_parts
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.products import product_of

Inputs = Sequence[Mapping[str, Sequence[int]]]  # what a tokenizer gives for each text
XLNET_TOKENS = 512  # what it was trained on; its config names no limit


def most_tokens_of(model: Any, tokenizer: Any) -> int:
    """The longest input that an encoder and its tokenizer take."""
    positions = XLNET_TOKENS if model.config.model_type == "xlnet" else context_of(model.config)
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    # RoBERTa and its kind number positions from after the padding token's id, so the table's first rows hold none.
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return min(tokenizer.model_max_length, positions if padding is None else positions - padding - 1)


def reads_segments(config: Any) -> bool:
    """Whether the model needs `token_type_ids` to tell a pair's texts apart."""
    return getattr(config, "type_vocab_size", 0) > 1 or config.model_type == "xlnet"


class BartClassifier:
    """Owns the weights of BART with a classification head."""

    @staticmethod
    def layout(config: Any) -> Layout:
        layout, width, head = Layout(), config.d_model, "classification_head"
        add_body(layout, config)
        layout.add_product("dense", width, {f"{head}.dense": width}, bias=True)
        layout.add_product("out", width, {f"{head}.out_proj": len(config.id2label)}, bias=True, float_out=True)
        return layout

    @classmethod
    def from_module(cls, module: Any, quantize: str | None) -> "BartClassifier":
        return cls(module.config, Weights(prepared_parts(cls.layout(module.config), ModuleWeights(module), quantize)))

    def __init__(self, config: Any, weights: Weights) -> None:
        self.config, self.device, self.weight_bytes = config, weights.device, weights.nbytes
        self._encoder, self._decoder = (stack_of(config, weights, side) for side in SIDES)
        self._start = config.decoder_start_token_id
        self._dense, self._out = weights.products["dense"], weights.products["out"]

    def __call__(self, inputs: Inputs) -> Tensor:
        """Logits [texts, labels], from the last state of the decoder, which reads the tokens one place later."""
        texts = [each["input_ids"] for each in inputs]
        states, crosses = self._encoder.encode(texts), self._decoder.crosses
        packed = Packed([[self._start, *text[:-1]] for text in texts], self._decoder)
        own, cross = packed.plan(causal=True), packed.plan(causal=False)

        def attend_source(layer: int, query: Tensor) -> Tensor:
            key, value = crosses[layer].key_value.each(states)
            return packed.attend(query, key, value, cross)

        x = self._decoder.run(packed.residual, lambda _, q, k, v: packed.attend(q, k, v, own), attend_source)
        last = np.array([span.slot + span.length - 1 for span in packed.spans])
        return self._out(self._dense(x[upload(last, x.device)]).tanh())


class PaddedClassifier:
    def __init__(self, model: Any, tokenizer: Any, quantize: str | None) -> None:
        """Takes the model over. On the CPU its linear layers then multiply by packed weights."""
        self._model, self._tokenizer = model, tokenizer
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        for module in model.modules():
            if type(module) is nn.Linear and (quantize or model.device.type == "cpu"):
                linear = product_of(
                    (module.weight.detach(), None if module.bias is None else module.bias.detach()), quantize=quantize
                )
                module.forward = partial(_multiply, linear)  # type: ignore[method-assign]

    def __call__(self, inputs: Inputs) -> Tensor:
        padded = self._tokenizer.pad(list(inputs), return_tensors="pt", verbose=False)
        return self._model(**padded.to(self._model.device)).logits


def _multiply(linear: Linear, x: Tensor) -> Tensor:
    return linear(torch.flatten(torch.atleast_2d(x), 0, -2).contiguous()).view(*x.shape[:-1], -1)
