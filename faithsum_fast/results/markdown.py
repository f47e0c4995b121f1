"""Keeps a user's text from being read as Markdown."""

import re


def code_span(value: object) -> str:
    """The value on one line, between more backticks than it has in a row."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (not text or "`" in text)
    return f"{fence}{space}{text}{space}{fence}"
