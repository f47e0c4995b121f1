"""Loads a draft model, and refuses one that cannot guess for the main model."""

import os
from typing import Any

from faithsum_fast.engine.drafting import DraftModel
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.models.pretrained import CheckSize, load_model


def load_draft(
    name: str | os.PathLike[str], model: Model, tokenizer: Any, check_size: CheckSize | None = None
) -> DraftModel:
    """Its guesses need not be exact, so it runs in int8, except beside a GPU's unquantised model."""
    if _has_encoder(model):
        raise FaithsumError("a draft model works only with a decoder-only model, and this model has an encoder")
    quantize = "int8" if model.quantize or model.device.type == "cpu" else None
    own, draft_tokenizer, info = load_model(name, model.dtype, model.device, None, quantize, check_size)
    if _has_encoder(own):
        raise FaithsumError(f"the draft model {info.name} has an encoder: it must be decoder-only")
    if _vocabulary(draft_tokenizer) != _vocabulary(tokenizer):
        raise FaithsumError(
            f"the draft model {info.name} has another tokenizer than the model: use a smaller one of the same family"
        )
    return DraftModel(info.name, own)


def _has_encoder(model: Model) -> bool:
    return type(model).encode is not Model.encode


def _vocabulary(tokenizer: Any) -> dict[str, int]:
    """Without added tokens, since releases of one family rename those that they keep in reserve."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.get_vocab()
    return tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
