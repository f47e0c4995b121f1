"""Which of `model.generate`'s arguments we cannot honour. Each is refused by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError

_ARGUMENTS = (
    "assistant_model",
    "assistant_tokenizer",
    "cache",
    "custom_generate",
    "decoder_input_ids",
    "encoder_outputs",
    "inputs_embeds",
    "past_key_values",
    "synced_gpus",
    "token_healing",
)
# Generation settings, with the values that ask for nothing we lack.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "constraints": (),
    "force_words_ids": (),
    "prompt_lookup_num_tokens": (),
    "assistant_early_exit": (),
    "use_mtp": (False,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "cache_implementation": ("dynamic", "static", "hybrid"),  # these differ only in how the same cache is laid out
    "cache_config": (),
    "compile_config": (),
    "prefill_chunk_size": (),
}
_MODEL_INPUTS = {"attention_mask", "cache", "cache_position", "logits_to_keep", "past_key_values", "use_cache"}
_MODEL_INPUTS |= {"decoder_source_ids", "encoder_outputs"}  # made from the caller's ids, which we read instead


def _refusal(name: str) -> FaithsumError:
    return FaithsumError(f"faithsum_fast.generate cannot honour `{name}`")


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    for name in _ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise _refusal(name)
    _refuse_settings(arguments)


def refuse_config(config: Any, encoder_decoder: bool, streamer: Any) -> None:
    _refuse_settings(vars(config))
    asked = {"guidance_scale": config.guidance_scale not in (None, 1), "dola_layers": config.dola_layers is not None}
    if config.num_beams > 1:
        asked |= {"do_sample": config.do_sample, "streamer": streamer is not None, "low_memory": config.low_memory}
    if (config.num_beams > 1 or encoder_decoder) and (names := [name for name, value in asked.items() if value]):
        reason = f"`num_beams={config.num_beams}`" if config.num_beams > 1 else "an encoder-decoder model"
        raise FaithsumError(f"{_refusal(names[0])} with {reason}")


def _refuse_settings(settings: Mapping[str, Any]) -> None:
    for name, harmless in _SETTINGS.items():
        if settings.get(name) is not None and settings[name] not in harmless:
            raise _refusal(f"{name}={settings[name]!r}")


def refuse_model_inputs(inputs: Mapping[str, Any], input_ids: Tensor, multimodal: bool) -> None:
    """Of what transformers would pass to the model, we take only the mask and the positions that follow from it."""
    for name, value in inputs.items():
        if name == "position_ids" and value is not None:
            mask = torch.ones_like(input_ids) if inputs.get("attention_mask") is None else inputs["attention_mask"]
            if ((value != mask.long().cumsum(1) - 1) & mask.bool()).any():
                raise _refusal(name)
        elif name in ("mm_encoder_outputs", "token_type_ids") and multimodal:  # empty for text alone
            if value.any() if isinstance(value, Tensor) else value:
                raise _refusal(name)
        elif name not in _MODEL_INPUTS and value is not None:
            raise _refusal(name)


def sources_of(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    """As `prompts_of`, for an encoder, whose positions would count padding on the left."""
    flipped = prompts_of(ids.flip(1), None if mask is None else mask.flip(1), "attention_mask", side="right")
    return [row[::-1] for row in flipped]


def prompts_of(ids: Tensor, mask: Tensor | None, mask_name: str, side: str = "left") -> list[list[int]]:
    """The rows of ids [batch, length] without their padding."""
    if mask is None:
        return ids.tolist()
    if mask.shape != ids.shape:
        raise FaithsumError(f"`{mask_name}` has shape {tuple(mask.shape)}, and its ids {tuple(ids.shape)}")
    kept = mask.bool().to(ids.device)
    if not kept[:, -1].all() or (kept[:, :-1] & ~kept[:, 1:]).any():
        raise FaithsumError(f"`{mask_name}` must pad on the {side} only: set tokenizer.padding_side = '{side}'")
    return [row[keep].tolist() for row, keep in zip(ids, kept, strict=True)]
