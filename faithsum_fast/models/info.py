"""What summarising needs to know of a model, besides its forward pass."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from faithsum_fast.models.bart_layers import computed_weights
from faithsum_fast.models.t5 import trained_length

SAMPLED_WEIGHTS = 512


@dataclass(frozen=True)
class ModelInfo:
    name: str
    fingerprint: str  # finds its calibration
    end_tokens: frozenset[int]
    generation: Mapping[str, Any] | None = None  # an encoder-decoder's generation settings that are not None
    prefix: str = ""  # goes before an encoder's text; PROM is trained with a space
    revision: str | None = None  # as the user asked for it
    trained_length: int | None = None  # of the input, for an encoder that can read longer ones

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "ModelInfo":
        """Of a transformers model."""
        name = model.config.name_or_path or type(model).__name__
        return cls.from_configs(name, fingerprint(model), model.config, vars(model.generation_config), tokenizer)

    @classmethod
    def from_configs(
        cls, name: str, fingerprint: str, config: Any, generation: Mapping[str, Any], tokenizer: Any
    ) -> "ModelInfo":
        """`generation` has the fields of a generation config."""
        named = name, fingerprint, _end_tokens(generation.get("eos_token_id"), tokenizer)
        if not getattr(config, "is_encoder_decoder", False):
            return cls(*named)
        # Older checkpoints keep their settings for summarisation in the model's config.
        older = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
        own = {key: value for key, value in generation.items() if value is not None}
        start = {"decoder_start_token_id": getattr(config, "decoder_start_token_id", None)}
        prefix = getattr(config, "prefix", None) or older.get("prefix") or ""
        return cls(*named, start | older | own, prefix, trained_length=trained_length(config))


def fingerprint(model: Any) -> str:
    """Names a transformers model by the signs of some of its weights, which no dtype changes and training does."""
    trained = (each for name, each in model.named_parameters() if name not in computed_weights(model.config))
    return fingerprint_of_signs({sampled_signs(each.detach()) for each in trained if each.ndim > 1})


def sampled_signs(matrix: Tensor) -> bytes:
    sample = matrix.flatten()[:: matrix.numel() // SAMPLED_WEIGHTS + 1]
    return sample.float().signbit().numpy(force=True).tobytes()


def fingerprint_of_signs(signs: set[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(signs))).hexdigest()[:16]


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    return _end_tokens(model.generation_config.eos_token_id, tokenizer)


def _end_tokens(ids: int | list[int] | None, tokenizer: Any) -> frozenset[int]:
    ids = tokenizer.eos_token_id if ids is None else ids
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)
