"""Byte streams, unpacked as they are read. None needs to seek, so a pipe is treated as a file is."""

import io
import re
import zlib
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits

Stream = io.BufferedReader

# Each module of the standard library, and how its files begin.
_COMPRESSIONS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9](1AY|\x17rE)", "lzma": rb"\xfd7zXZ\x00"}


def unpacked(stream: Stream) -> Stream:
    """The stream itself, unless it is compressed. Closing the result closes the stream."""
    module = next((name for name, opening in _COMPRESSIONS.items() if re.match(opening, stream.peek())), None)
    return Stream(_Unpacking(stream, module)) if module else stream


def whole(stream: Stream, most_bytes: int) -> bytes:
    data = io.BytesIO()
    while block := stream.read(2**20):
        if data.write(block) and data.tell() > most_bytes:
            raise FaithsumError(f"it {limits.over_bytes(most_bytes)}")
    return data.getvalue()


class _Unpacking(io.RawIOBase):
    def __init__(self, packed: Stream, module: str) -> None:
        library = import_module(module)
        self._packed, self._taken, self._given = packed, 0, 0
        self._file = library.open(SimpleNamespace(read=self._take, seekable=lambda: False))
        self._faults = (EOFError, OSError, getattr(library, "LZMAError", zlib.error))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._given > max(limits.FREE_BYTES, limits.MOST_PACKING * self._taken):
            raise FaithsumError(
                f"it unpacks to over {limits.FREE_BYTES // 10**6} MB and over {limits.MOST_PACKING} times its size, "
                "which is the limit: unpack it yourself if you trust it"
            )
        try:
            count: int = self._file.readinto1(buffer)
        except self._faults as error:
            raise FaithsumError(f"it is compressed, and damaged or cut short ({error})") from error
        self._given += count
        return count

    def close(self) -> None:
        self._packed.close()
        super().close()

    def _take(self, size: int) -> bytes:
        self._taken += len(data := self._packed.read(size))
        return data
