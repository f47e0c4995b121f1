"""What has to be known of a caller's rows before they are read."""

import gc
import sys
from collections.abc import Iterable
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

MOST_OBJECTS = 2000  # that are searched for a database


def characters(item: Any) -> int:
    """About how much text a row holds."""
    texts = item.values() if isinstance(item, dict) else [item]
    return sum(len(text) for text in texts if isinstance(text, str))


def needs_thread(items: Iterable[Any]) -> bool:
    """Whether the rows may block, and can be read in a thread of their own.

    SQLite's connections raise in any thread but their maker's, so rows that come from one are read where they are.
    """
    if isinstance(items, list | tuple):
        return False
    if (sqlite := sys.modules.get("sqlite3")) is None:
        return True
    near, seen = [items], set()
    for each in near:
        if isinstance(each, sqlite.Connection | sqlite.Cursor):
            return False
        if len(near) < MOST_OBJECTS and id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            near += [other for other in _used_by(each)[:100] if gc.is_tracked(other)]
    return True


def _used_by(value: Any) -> list[Any]:
    frame = value.gi_frame if isinstance(value, GeneratorType) else None
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names] if frame else []
    return gc.get_referents(value) + named
