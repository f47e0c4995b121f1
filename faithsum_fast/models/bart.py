"""BART, mBART and Pegasus on our forward pass."""

from typing import Any

from faithsum_fast.models.bart_layers import SIDES, add_body, stack_of
from faithsum_fast.models.encoder_decoder import EncoderDecoder
from faithsum_fast.models.layout import Layout, Product
from faithsum_fast.models.weights import Weights


class Bart(EncoderDecoder):
    @staticmethod
    def plain_config(config: Any, module: Any = None) -> dict[str, Any]:
        plain = config.to_dict()
        if module is not None:  # distilling often drops layers from a loaded model
            plain |= {f"{side}_layers": len(getattr(module.model, side).layers) for side in SIDES}
        return plain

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
        encoder, decoder = (stack_of(config, weights, side) for side in SIDES)
        intermediate = max(config.encoder_ffn_dim, config.decoder_ffn_dim)
        super().__init__(config, weights, encoder, decoder, intermediate, config.max_position_embeddings)
