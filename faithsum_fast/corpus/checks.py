"""Checks and conversions that the readers of all formats share."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import Unreadable

Item = dict[str, Any] | Unreadable
Warn = Callable[[str], None]  # tells the user what was left out, or may have been misread


def undecodable(encoding: str) -> str:
    name = encoding.upper().removesuffix("-SIG")
    return f"not {name} text: save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"


def check_decoded(text: str, encoding: str) -> None:
    """Refuses undecoded bytes, and the zeros of a binary file or of UTF-16 that was read as something else."""
    if found := re.search("[\0\udc80-\udcff]", text):
        raise FaithsumError("it holds a zero byte, so it is " * (found[0] == "\0") + undecodable(encoding))


def json_safe(value: Any) -> Any:
    """The value as JSON will store it: dates and the like become text, and NaN becomes null."""
    return json.loads(json.dumps(value, default=_stand_in), parse_constant=lambda _: None)


def _stand_in(value: Any) -> float | str:
    if isinstance(value, bytes):  # some programs store their texts as bytes
        with suppress(UnicodeError):
            return value.decode()
    return float(value) if isinstance(value, Decimal) else str(value)
