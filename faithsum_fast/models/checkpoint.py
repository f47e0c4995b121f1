"""Reads weights from a checkpoint's files, one tensor at a time."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.info import fingerprint_of_signs, sampled_signs
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.loading import loading
from faithsum_fast.models.snapshot import Snapshot
from faithsum_fast.models.weights import WeightSource
from faithsum_fast.ops.buffers import discard

FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
BODY = "model."  # a checkpoint of a model without its output layer leaves this off its names


def fetch_weights(snapshot: Snapshot, named: str | None = None) -> list[Path]:
    """The files of the first format that the model has, or those of the file that its config has `named`."""
    names = [named] if named else FILES
    if (path := next(filter(None, map(snapshot.fetch, names)), None)) is None:
        raise FaithsumError(f"cannot load the model {snapshot.name}: it has no {' or '.join(names[::2])}")
    if path.suffix != ".json":
        return [path]
    try:
        shards = sorted(set(map(str, json.loads(path.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FaithsumError(f"cannot load the model {snapshot.name}: {path.name} is no index of shards") from None
    paths = []
    for shard in shards:
        if (found := snapshot.fetch(shard)) is None:
            raise FaithsumError(f"cannot load the model {snapshot.name}: its shard {shard} is missing")
        paths.append(found)
    return paths


class TensorFile(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str) -> Tensor: ...


def open_file(path: Path) -> TensorFile:
    return _Safetensors(path) if path.suffix == ".safetensors" else _Pickled(path)


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        with safe_open(path, "pt") as file:
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def read(self, name: str) -> Tensor:
        # Pages of an open file stay resident, so each tensor gets a mapping of its own, which ends with it.
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name)


class _Pickled:
    def __init__(self, path: Path) -> None:
        self._mapped = zipfile.is_zipfile(path)  # torch's older format can only be read whole
        try:
            self._tensors = torch.load(path, "cpu", weights_only=True, mmap=self._mapped)
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        except (UnpicklingError, EOFError, AttributeError):
            raise ValueError(f"{path.name} is damaged, or holds more than tensors") from None

    def read(self, name: str) -> Tensor:
        if not self._mapped:
            return self._tensors[name]
        copy = self._tensors[name].clone()
        discard(self._tensors[name])  # harmless here, since the pages come back from the file
        return copy


class CheckpointWeights(WeightSource):
    """Owns the open files, and the tensors that the model keeps unpacked. It checks every name and shape up front."""

    def __init__(
        self, name: str, files: Sequence[TensorFile], layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._name, self._layout, self._dtype, self._device = name, layout, dtype, device
        self._kept: dict[str, Tensor] = {}
        self._signs: set[bytes] = set()
        stored = {key: file for file in files for key in file.shapes}
        self._places: dict[str, tuple[TensorFile, str]] = {}
        for wanted, shape in layout.shapes.items():
            for key in (wanted, wanted.removeprefix(BODY), BODY + wanted):
                if key in stored:
                    if (found := stored[key].shapes[key]) != shape:
                        raise self._error(f"{key} has the shape {list(found)}, and its config asks for {list(shape)}")
                    self._places[wanted] = stored[key], key
                    break
        self._aliases = self._find_aliases()
        if missing := sorted(layout.shapes.keys() - {*self._places, *self._aliases, *layout.buffers}):
            raise self._error(f"it has no weights for {missing[0]}")

    @property
    def fingerprint(self) -> str:
        """That of the same model loaded in transformers, once every tensor has been read."""
        return fingerprint_of_signs(self._signs)

    def __contains__(self, name: str) -> bool:
        return name in self._layout.shapes

    def read(self, name: str) -> Tensor:
        keep, name = name in self._layout.tensors, self._aliases.get(name, name)
        if name in self._kept:
            return self._kept[name]
        if name not in self._places:
            return torch.zeros(self._layout.shapes[name], dtype=self._dtype, device=self._device)
        stored = self._read_stored(name)
        if not stored.is_floating_point():
            raise self._error(f"quantised weights are not supported: {name} is {stored.dtype}")
        if stored.ndim > 1 and name not in self._layout.buffers:
            self._signs.add(sampled_signs(stored))
        # What is kept is copied, so that the model does not depend on a file that may be saved over.
        tensor = stored.to(self._device, self._dtype, copy=keep).contiguous()
        if keep:
            self._kept[name] = tensor
        return tensor

    def _find_aliases(self) -> dict[str, str]:
        """Maps tied names to the first that is stored. As in transformers, one stored with other values stays apart."""
        if (first := next((name for name in self._layout.tied if name in self._places), None)) is None:
            return {}
        return {
            name: first
            for name in self._layout.tied
            if name != first
            and (name not in self._places or torch.equal(self._read_stored(name), self._read_stored(first)))
        }

    def _read_stored(self, name: str) -> Tensor:
        file, key = self._places[name]
        with loading(self._name):
            return file.read(key)

    def _error(self, problem: str) -> FaithsumError:
        return FaithsumError(f"cannot load the model {self._name}: {problem}")
