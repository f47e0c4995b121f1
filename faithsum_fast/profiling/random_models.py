"""Random models that need no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from faithsum_fast.profiling.stand_ins import END_TOKEN

BART_LARGE = {
    "vocab_size": 50265,
    "d_model": 1024,
    "encoder_layers": 12,
    "decoder_layers": 12,
    "encoder_ffn_dim": 4096,
    "decoder_ffn_dim": 4096,
    "encoder_attention_heads": 16,
    "decoder_attention_heads": 16,
}
# The weights are large enough for attention to be uneven and for the tokens to depend on it.
TINY = {
    "vocab_size": 600,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
TINY_BART = {
    "vocab_size": 600,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 48,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "init_std": 0.3,
}


def decoder_shape(bart: dict[str, Any]) -> dict[str, Any]:
    """BART's decoder in the words of a Llama config."""
    heads = bart["decoder_attention_heads"]
    sizes = {"hidden_size": bart["d_model"], "intermediate_size": bart["decoder_ffn_dim"]}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": bart["d_model"] // heads}
    return sizes | {"vocab_size": bart["vocab_size"]}


def random_model(family: str, shape: dict[str, Any], dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END_TOKEN} | shape)
    with torch.device(device):
        kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = kind.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)  # norms start at 1 and biases at 0, which would hide a missed one
    return model
