"""The file that holds a model's packed weights, laid out so that it can be mapped and used in place.

It is the tensors, each padded to whole pages, then an index in JSON, then a footer. The index comes last so that
each tensor can be written as soon as it is packed.
"""

import json
import mmap
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from faithsum_fast.models.weights import Part, Weights
from faithsum_fast.ops.linear import Linear, Packed
from faithsum_fast.ops.quantised import PackedQuantised, QuantisedLinear

MAGIC = b"FSUMPAK1"  # its digit is the format's version
PAGE = 4096
FOOTER = struct.Struct("<QI8s")  # the index's length, its CRC-32, and MAGIC


class DamagedFileError(ValueError):
    pass


class PackedWriter:
    """Owns the index of a file that is being written."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tensors: dict[str, Any] = {}
        self._products: dict[str, Any] = {}

    def add(self, parts: Iterable[tuple[str, Part]]) -> None:
        written: dict[Tensor, dict[str, Any]] = {}  # a tensor hashes by identity, so tied ones are written once
        names = WeakKeyDictionary[Linear, str]()  # weakly, so that the memory of one product can hold the next
        for name, part in parts:
            if isinstance(part, Linear) and part in names:
                self._products[name] = names[part]
            elif isinstance(part, Linear):
                names[part] = name
                assert part.packed is not None
                fields = part.packed._asdict().items()
                self._products[name] = {k: self._write(v) if isinstance(v, Tensor) else v for k, v in fields}
            else:
                self._tensors[name] = written[part] = written.get(part) or self._write(part)

    def finish(self, fingerprint: str) -> None:
        index = json.dumps({"fingerprint": fingerprint, "tensors": self._tensors, "products": self._products}).encode()
        self._file.write(index + FOOTER.pack(len(index), zlib.crc32(index), MAGIC))

    def _write(self, tensor: Tensor) -> dict[str, Any]:
        data, offset = tensor.flatten().view(torch.uint8), self._file.tell()
        if padding := -len(data) % PAGE:
            data = torch.cat([data, data.new_zeros(padding)])
        self._file.write(data.numpy().data)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"offset": offset, "dtype": dtype, "shape": tensor.shape, "checksum": _checksum(data)}


def read_packed(path: Path) -> tuple[Weights, str]:
    """The weights and their fingerprint. Every byte is checked, which also makes them resident."""
    with path.open("rb") as file:
        if path.stat().st_size < FOOTER.size:
            raise DamagedFileError("it is cut short")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes only writable memory
    with suppress(AttributeError, OSError):  # where the system has huge pages for files, they save most page faults
        mapping.madvise(mmap.MADV_HUGEPAGE)
    length, crc, magic = FOOTER.unpack(mapping[-FOOTER.size :])
    if magic != MAGIC or zlib.crc32(text := mapping[-FOOTER.size - length : -FOOTER.size]) != crc:
        raise DamagedFileError("it is cut short, or its index is overwritten")
    index, mapped = json.loads(text), dict[int, Tensor]()

    def tensor_at(offset: int, dtype: str, shape: list[int], checksum: int) -> Tensor:
        if offset not in mapped:
            size = prod(shape) * getattr(torch, dtype).itemsize
            if (end := offset + size + -size % PAGE) > len(mapping):
                raise DamagedFileError("it is cut short")
            if _checksum(torch.frombuffer(mapping, dtype=torch.uint8, count=end - offset, offset=offset)) != checksum:
                raise DamagedFileError("its weights are overwritten")
            # Each tensor gets its own storage. Views of one storage would each pickle the whole file.
            flat = torch.frombuffer(mapping, dtype=getattr(torch, dtype), count=prod(shape), offset=offset)
            mapped[offset] = flat.view(shape)
        return mapped[offset]

    parts: dict[str, Part] = {name: tensor_at(**place) for name, place in index["tensors"].items()}
    for name, fields in index["products"].items():
        if isinstance(fields, str):  # another name for that product
            parts[name] = parts[fields]
            continue
        fields |= {key: tensor_at(**value) for key, value in fields.items() if isinstance(value, dict)}
        quantised = "scales" in fields
        parts[name] = QuantisedLinear(PackedQuantised(**fields)) if quantised else Linear.from_packed(Packed(**fields))
    return Weights(parts.items()), index["fingerprint"]


def _checksum(data: Tensor) -> int:
    """Of whole pages of bytes. Each page is summed first, which runs at the speed of memory where a CRC does not."""
    return zlib.crc32(data.view(torch.int64).view(-1, PAGE // 8).sum(1).numpy().data)
