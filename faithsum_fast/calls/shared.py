"""One engine for each transformers model that a user hands us, shared by all that are given that model."""

import os
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from faithsum_fast.calls.drafts import load_draft
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.threads import Guard
from faithsum_fast.models.prepare import convert, state_of
from faithsum_fast.ops.products import check_quantize

_engines: WeakKeyDictionary[Any, tuple[Hashable, dict[Hashable, Engine]]] = WeakKeyDictionary()
_guard = Guard()


def engine_for(
    model: Any, quantize: str | None = None, draft_model: str | os.PathLike[str] | None = None, tokenizer: Any = None
) -> Engine:
    """It lives as long as the model. Changed weights get a new one, and so an empty cache.

    A draft model must share the model's `tokenizer`. It gets an engine of its own, on the same weights.
    """
    check_quantize(quantize)
    with _guard.lock:
        state = state_of(model)
        if model not in _engines or _engines[model][0] != state:
            release(model)  # frees the old packed weights first
            _engines[model] = state, {}
        if quantize not in (engines := _engines[model][1]):
            engines[quantize] = Engine(convert(model, quantize=quantize))
        if draft_model is None:
            return engines[quantize]
        if (key := (quantize, os.fspath(draft_model))) not in engines:
            own = engines[quantize].model
            engines[key] = Engine(own, draft=load_draft(draft_model, own, tokenizer))
        return engines[key]


def release(model: Any) -> None:
    """Drops our copy of the model's weights and its cache. Calls under way keep theirs until they end."""
    for engine in _engines.pop(model, (None, {}))[1].values():
        engine.clear_cache()
