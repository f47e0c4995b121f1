"""Reads a GGUF file through the `gguf` library: its header once, and then one tensor at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MAGIC = b"GGUF"


class Stored(NamedTuple):
    """Where a tensor lies in the file, and in which form."""

    kind: str  # such as Q4_0
    shape: Sequence[int]  # in torch's order
    offset: int
    nbytes: int
    paired_heads: int = 0  # so many heads have each rotary pair in neighbouring rows, where we keep two halves


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors, by the file's own names. It takes seconds, since the vocabulary is in there."""
    import gguf

    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError("it is a file, and not a GGUF file. Give any other model as its folder")
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"it is damaged, cut short, or too new for the gguf library ({error})") from error
    if reader.byte_order != "I":
        raise ValueError("it was written for a processor of the other byte order")
    if (parts := metadata.get("split.count", 1)) > 1:
        raise ValueError(f"it is one of {parts} parts. Join them with `llama-gguf-split --merge`")
    return metadata, {
        each.name: Stored(each.tensor_type.name, each.shape[::-1].tolist(), each.data_offset, each.n_bytes)
        for each in reader.tensors
    }


def read_tensor(path: Path, stored: Stored) -> Tensor:
    """In float32, which holds the values of every stored form."""
    import gguf

    data = np.fromfile(path, np.uint8, stored.nbytes, offset=stored.offset)
    try:
        values = gguf.dequantize(data.reshape(*stored.shape[:-1], -1), gguf.GGMLQuantizationType[stored.kind])
    except NotImplementedError:
        raise ValueError(f"the gguf library cannot read its weights of the type {stored.kind}") from None
    tensor = torch.from_numpy(values)
    if stored.paired_heads:
        tensor = tensor.unflatten(0, (stored.paired_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    return tensor


class GgufTensors:
    """The file's tensors under transformers' names, as a checkpoint's file gives them."""

    def __init__(self, path: Path, tensors: Mapping[str, Sequence[Any]]) -> None:
        self._path, self._tensors = path, {name: Stored(*fields) for name, fields in tensors.items()}
        self.shapes = {name: tuple(stored.shape) for name, stored in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        return read_tensor(self._path, self._tensors[name])
