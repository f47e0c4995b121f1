"""Converts a checkpoint in the PROM authors' layout, which transformers 3.5 wrote."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.loading import load_tokenizer, loading
from faithsum_fast.models.prom import PromConfig, PromForConditionalGeneration
from faithsum_fast.prom.examples import PREFIX

_RENAMED = {"model.copy_indicator.0.": "copy_indicator.", "p_gen.0.": "copy_gate.", "copy_dist.0.": "copy_weight."}
_TIED = ("lm_head.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
_TOKENS = ("bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id")
_SIZES = (
    *("vocab_size", "max_position_embeddings", "d_model", "activation_function", "scale_embedding"),
    *("dropout", "attention_dropout", "activation_dropout", "init_std"),
    *(f"{side}_{size}" for side in ("encoder", "decoder") for size in ("layers", "ffn_dim", "attention_heads")),
)
_DECODING = ("min_length", "length_penalty", "no_repeat_ngram_size", "early_stopping", "repetition_penalty")


def import_checkpoint(folder: Path, output: Path, tokenizer_name: str | None) -> None:
    with loading(folder):
        old = json.loads((folder / "config.json").read_text("utf-8"))
        try:
            tensors = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError) as error:
            raise FaithsumError(f"{folder / 'pytorch_model.bin'} is damaged or holds more than tensors") from error
    if tokenizer_name is None and not any((folder / name).exists() for name in ("vocab.json", "tokenizer.json")):
        raise FaithsumError(f"{folder} has no tokenizer: name BART's, as in --tokenizer facebook/bart-base")
    tokenizer = load_tokenizer(tokenizer_name or folder)

    config = PromConfig(prefix=PREFIX, **{name: old[name] for name in (*_SIZES, *_TOKENS) if old.get(name) is not None})
    model, tensors = PromForConditionalGeneration(config), {_new_name(key): value for key, value in tensors.items()}
    if "model.shared.weight" in tensors:
        tensors = dict.fromkeys(_TIED, tensors["model.shared.weight"]) | tensors
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise FaithsumError(
            f"{folder} is not in the PROM authors' layout: {' '.join(str(error).split())[:400]}"
        ) from error
    model.generation_config = _generation_config(old, config)
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


def _new_name(key: str) -> str:
    return next((new + key.removeprefix(old) for old, new in _RENAMED.items() if key.startswith(old)), key)


def _generation_config(old: dict[str, Any], config: PromConfig) -> GenerationConfig:
    """The authors decode with 4 beams up to 142 tokens; the rest is the checkpoint's setting for summarisation."""
    settings = old | (old.get("task_specific_params") or {}).get("summarization", {})
    return GenerationConfig(
        **{name: settings[name] for name in _DECODING if name in settings},
        **{name: getattr(config, name) for name in _TOKENS},
        num_beams=4,
        max_length=142,
        forced_bos_token_id=config.bos_token_id if settings.get("force_bos_token_to_be_generated") else None,
        forced_eos_token_id=config.eos_token_id,
    )
