"""Checks and conversions that the readers of all formats share."""

import json
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from faithsum_fast.methods.rows import Unreadable

Item = dict[str, Any] | Unreadable
Warn = Callable[[str], None]  # tells the user what was left out, or may have been misread


def json_safe(value: Any) -> Any:
    """The value as JSON will store it: dates and the like become text, and NaN becomes null."""
    return json.loads(json.dumps(value, default=_stand_in), parse_constant=lambda _: None)


def _stand_in(value: Any) -> float | str:
    if isinstance(value, bytes):  # some programs store their texts as bytes
        with suppress(UnicodeError):
            return value.decode()
    return float(value) if isinstance(value, Decimal) else str(value)
