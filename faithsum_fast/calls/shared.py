"""One engine for each transformers model that a user hands us, shared by all that are given that model."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.threads import Guard
from faithsum_fast.models.prepare import convert, state_of

_engines: WeakKeyDictionary[Any, tuple[Hashable, Engine]] = WeakKeyDictionary()
_guard = Guard()


def engine_for(model: Any) -> Engine:
    """It lives as long as the model. Changed weights get a new one, and so an empty cache."""
    with _guard.lock:
        state = state_of(model)
        if model not in _engines or _engines[model][0] != state:
            release(model)  # frees the old packed weights first
            _engines[model] = state, Engine(convert(model))
        return _engines[model][1]


def release(model: Any) -> None:
    """Drops our copy of the model's weights and its cache. Calls under way keep theirs until they end."""
    if known := _engines.pop(model, None):
        known[1].clear_cache()
