"""Checks and conversions that the readers of all formats share."""

import json
import re
from decimal import Decimal
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import Unreadable

Item = dict[str, Any] | Unreadable


def undecodable(encoding: str) -> str:
    name = encoding.upper().removesuffix("-SIG")
    return f"not {name} text: save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"


def check_decoded(text: str, encoding: str) -> None:
    """Refuses undecoded bytes, and the zeros of a binary file or of UTF-16 that was read as something else."""
    if found := re.search("[\0\udc80-\udcff]", text):
        raise FaithsumError("it holds a zero byte, so it is " * (found[0] == "\0") + undecodable(encoding))


def json_safe(value: Any) -> Any:
    """The value as JSON will store it: dates and the like become text, and NaN becomes null."""
    text = json.dumps(value, default=lambda other: float(other) if isinstance(other, Decimal) else str(other))
    return json.loads(text, parse_constant=lambda _: None)
