"""What has to be known of a caller's rows before they are read."""

import gc
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

MOST_OBJECTS = 2000  # that are searched for a database


def characters(item: Any, depth: int = 4) -> int:
    """About how much text a row holds, as deep as the `sentences` of one of its `documents`."""
    if isinstance(item, str):
        return len(item)
    within = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return sum(characters(each, depth - 1) for each in within) if depth else 0


def copied(item: Any) -> Any:
    """A row waits in a queue after it is read, and a generator may by then have filled the same dict with the next."""
    with suppress(Exception):  # the row's own recipe meets the same fault, and reports it
        if isinstance(item, Mapping):
            return {name: value.copy() if type(value) is list else value for name, value in dict(item).items()}
    return item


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
        if len(near) < MOST_OBJECTS and id(each) not in seen and not isinstance(each, type | ModuleType):
            seen.add(id(each))
            near += [other for other in _used_by(each)[:100] if gc.is_tracked(other)]
    return True


def _used_by(value: Any) -> list[Any]:
    """What an object holds. Of its module's globals, code is taken to hold only those that it names."""
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, *map(value.__globals__.get, value.__code__.co_names)]
    frame = value.gi_frame if isinstance(value, GeneratorType) else None
    return [*gc.get_referents(value), *(map(frame.f_globals.get, frame.f_code.co_names) if frame else ())]
