"""Describes the model in a GGUF file as we describe one in a folder: its config, end tokens and tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from faithsum_fast.models.gguf_file import Stored, read_header, read_tensor
from faithsum_fast.models.gguf_tokenizer import end_tokens_of, tokenizer_fields
from faithsum_fast.models.llama import Llama

FAMILIES = ("llama", "qwen2", "qwen3", "smollm3")  # a Mistral's file says llama
PAIRED = ("llama", "smollm3")  # llama.cpp's converter reorders the rows of their queries and keys
FREQUENCY_DIVISORS = "rope_freqs.weight"  # Llama 3.1's rotary scaling, worked out
OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def describe_gguf(path: Path) -> dict[str, Any]:
    """The config's `gguf_tensors` says where each weight lies, so that later runs need not read the header."""
    metadata, tensors = read_header(path)
    try:
        if (kind := metadata.get("general.type", "model")) != "model":
            raise ValueError(f"it holds no whole model: its type is {kind}")
        if (family := metadata["general.architecture"]) not in FAMILIES:
            raise ValueError(f"the architecture {family} is not supported in GGUF files, only {', '.join(FAMILIES)}")
        config = Llama.plain_config(_config(family, metadata, tensors))
        tokenizer, ends = tokenizer_fields(metadata), end_tokens_of(metadata)
    except KeyError as error:
        raise ValueError(f"it has no {error.args[0]}") from error
    except (TypeError, IndexError, ZeroDivisionError, StrictDataclassError) as error:
        raise ValueError(f"its metadata is damaged: {error}") from error
    if divisors := tensors.pop(FREQUENCY_DIVISORS, None):
        frequencies = torch.tensor(config["rotary_frequencies"], dtype=torch.float32, device="cpu")
        config["rotary_frequencies"] = (frequencies / read_tensor(path, divisors)).tolist()
    config["gguf_tensors"] = _renamed(tensors, SimpleNamespace(**config), family in PAIRED)
    return {"config": config, "generation": {"eos_token_id": ends}, "tokenizer": tokenizer}


def _config(family: str, metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Any:
    """transformers' config, which fills in what is the same for the whole family."""
    from transformers import AutoConfig

    def needed(key: str) -> Any:
        return metadata[f"{family}.{key}"]

    def given(key: str, default: Any = None) -> Any:
        return metadata.get(f"{family}.{key}", default)

    if given("expert_count"):
        raise ValueError("a mixture of experts is not supported in GGUF files")
    hidden, heads = needed("embedding_length"), needed("attention.head_count")
    head_dim = given("attention.key_length", hidden // heads)
    if given("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rotary embedding turns only part of each head")
    rope = {"rope_type": "default", "rope_theta": given("rope.freq_base", 10000.0)}
    factor = given("rope.scaling.factor", given("rope.scale_linear"))
    if (scaling := given("rope.scaling.type", "linear" if factor else "none")) == "linear":
        rope |= {"rope_type": scaling, "factor": factor or 1.0}
    elif scaling == "yarn":
        original = given("rope.scaling.original_context_length", needed("context_length"))
        rope |= {"rope_type": scaling, "factor": factor, "original_max_position_embeddings": original}
        rope |= {name: value for name in ("beta_fast", "beta_slow") if (value := given(f"rope.scaling.yarn_{name}"))}
    elif scaling != "none":
        raise ValueError(f"its rotary scaling is of the unknown type {scaling!r}")
    window = given("attention.sliding_window") if family == "llama" else None
    return AutoConfig.for_model(
        "mistral" if window else family,
        vocab_size=tensors["token_embd.weight"].shape[0],
        hidden_size=hidden,
        intermediate_size=needed("feed_forward_length"),
        num_hidden_layers=needed("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=given("attention.head_count_kv", heads),
        head_dim=head_dim,
        max_position_embeddings=needed("context_length"),
        rms_norm_eps=needed("attention.layer_norm_rms_epsilon"),
        rope_parameters=rope,
        sliding_window=window,
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_down.bias" in tensors,
        tie_word_embeddings="output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    )


def _renamed(tensors: Mapping[str, Stored], config: Any, paired: bool) -> dict[str, Stored]:
    """A tensor that our forward pass would not use is refused, since leaving it out would change the answer."""
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads} if paired else {}
    used, renamed = Llama.layout(config).shapes, {}
    for name, stored in tensors.items():
        match name.split("."):
            case ["blk", layer, part, kind]:
                ours = f"model.layers.{layer}.{LAYER_NAMES.get(part)}.{kind}"
                stored = stored._replace(paired_heads=heads.get(part, 0))
            case [part, *rest]:
                ours = ".".join([OUTER_NAMES.get(part, part), *rest])
        if ours not in used:
            raise ValueError(f"its tensor {name} has no place in a {config.model_type} model")
        renamed[ours] = stored
    return renamed
