"""Turns bytes into text. Nothing is guessed."""

import codecs
import io
import re
from typing import Any, TextIO

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.streams import Stream


def encoding_of(stream: Stream, given: str) -> str:
    """A byte-order mark names the encoding, whatever was given. UTF-32 has to be given: its mark begins as UTF-16's."""
    from w3lib.encoding import read_bom

    marked = None if codecs.lookup(given).name.startswith("utf-32") else read_bom(stream.peek())[0]
    return marked.removesuffix("-le").removesuffix("-be") if marked else given  # the codec that skips the mark


def decoded(stream: Any, encoding: str, newline: str | None = None) -> TextIO:
    """A byte that does not decode becomes a lone surrogate, so that it costs only its own row."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)


def text_of(data: bytes, encoding: str) -> str:
    """With a line feed for each line end."""
    check_decoded(text := decoded(io.BytesIO(data), encoding).read(), encoding)
    return text.removeprefix("\ufeff")


def undecodable(encoding: str) -> str:
    name = encoding.upper().removesuffix("-SIG")
    return f"not {name} text: save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"


def check_decoded(text: str, encoding: str) -> None:
    """Refuses undecoded bytes, and the zeros of a binary file or of UTF-16 that was read as something else."""
    if found := re.search("[\0\udc80-\udcff]", text):
        raise FaithsumError("it holds a zero byte, so it is " * (found[0] == "\0") + undecodable(encoding))
