"""One engine for each transformers model that a user hands us, shared by all that are given that model."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.threads import Guard
from faithsum_fast.models.prepare import convert, state_of
from faithsum_fast.ops.products import check_quantize

_engines: WeakKeyDictionary[Any, tuple[Hashable, dict[str | None, Engine]]] = WeakKeyDictionary()
_guard = Guard()


def engine_for(model: Any, quantize: str | None = None) -> Engine:
    """It lives as long as the model. Changed weights get a new one, and so an empty cache."""
    check_quantize(quantize)
    with _guard.lock:
        state = state_of(model)
        if model not in _engines or _engines[model][0] != state:
            release(model)  # frees the old packed weights first
            _engines[model] = state, {}
        if quantize not in (engines := _engines[model][1]):
            engines[quantize] = Engine(convert(model, quantize=quantize))
        return engines[quantize]


def release(model: Any) -> None:
    """Drops our copy of the model's weights and its cache. Calls under way keep theirs until they end."""
    for engine in _engines.pop(model, (None, {}))[1].values():
        engine.clear_cache()
