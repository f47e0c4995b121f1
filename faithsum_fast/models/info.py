"""What summarising needs to know of a model, besides its forward pass."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SAMPLED_WEIGHTS = 512


@dataclass(frozen=True)
class ModelInfo:
    name: str
    fingerprint: str  # finds its calibration
    end_tokens: frozenset[int]
    generation: Mapping[str, Any] | None = None  # an encoder-decoder's generation settings that are not None
    prefix: str = ""  # goes before an encoder's text; PROM is trained with a space
    revision: str | None = None  # as the user asked for it

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "ModelInfo":
        """Of a transformers model."""
        config = model.config
        named = config.name_or_path or type(model).__name__, fingerprint(model), end_tokens(model, tokenizer)
        if not config.is_encoder_decoder:
            return cls(*named)
        # Older checkpoints keep their settings for summarisation in the model's config.
        older = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
        own = {name: value for name, value in vars(model.generation_config).items() if value is not None}
        start = {"decoder_start_token_id": config.decoder_start_token_id}
        return cls(*named, start | older | own, getattr(config, "prefix", None) or "")


def fingerprint(model: Any) -> str:
    """Names a transformers model by the signs of some of its weights, which no dtype changes and training does."""
    matrices = (each.detach().flatten() for each in model.parameters() if each.ndim > 1)
    signs = (each[:: len(each) // SAMPLED_WEIGHTS + 1].signbit().numpy(force=True).tobytes() for each in matrices)
    return hashlib.sha256(b"".join(sorted(set(signs)))).hexdigest()[:16]


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    ids = model.generation_config.eos_token_id
    ids = tokenizer.eos_token_id if ids is None else ids
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)
