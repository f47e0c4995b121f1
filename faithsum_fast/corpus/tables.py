"""Reads Parquet and Hugging Face data sets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from faithsum_fast.corpus.checks import Item, json_safe
from faithsum_fast.errors import FaithsumError, optional_module

PARQUET_BATCH = 64
MOST_PIPED_BYTES = 4 * 10**9  # of Parquet


@contextmanager
def seekable(stream: BinaryIO, most_bytes: int) -> Iterator[BinaryIO]:
    """Parquet and Excel keep their index at the end, so a stream that cannot seek is first copied to a file."""
    if stream.seekable():
        yield stream
        return
    with TemporaryFile() as copy:
        while block := stream.read(2**20):
            copy.write(block)
            if copy.tell() > most_bytes:
                raise FaithsumError(f"it has over {most_bytes // 10**6:,} MB, which is the limit: split it")
        copy.seek(0)
        yield copy


def parquet_rows(stream: BinaryIO) -> Iterator[Item]:
    arrow = optional_module("pyarrow", "data", "Parquet")
    from pyarrow.parquet import ParquetFile

    with seekable(stream, MOST_PIPED_BYTES) as whole:
        try:
            with ParquetFile(whole, buffer_size=2**20, pre_buffer=False) as file:
                for batch in file.iter_batches(PARQUET_BATCH, use_threads=False):
                    yield from map(json_safe, batch.to_pylist())
        except (arrow.ArrowException, ValueError, OverflowError) as error:  # such as a date past the year 9999
            raise FaithsumError(str(error)) from error


def is_saved_data_set(path: str) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    has = {
        name: os.path.exists(os.path.join(path, f"{name}.json")) for name in ("dataset_dict", "dataset_info", "state")
    }
    return has["dataset_dict"] or (has["dataset_info"] and has["state"])


@dataclass
class DataSet:
    """A Hugging Face data set, on the hub or in a folder."""

    name: str
    subset: str | None = None
    split: str | None = None

    def rows(self) -> Iterator[Item]:
        with self._reading():
            yield from map(json_safe, self._loaded.with_format(None))

    def count(self) -> int | None:
        if hasattr(self._loaded, "__len__"):
            return len(self._loaded)
        known = (self._loaded.info.splits or {}).get(str(self._loaded.split))
        return getattr(known, "num_examples", None) or None

    @cached_property
    def _loaded(self) -> Any:
        datasets = optional_module("datasets", "data", "a data set")
        with self._reading():
            if is_saved_data_set(self.name):
                found = datasets.load_from_disk(self.name)
            else:
                found = datasets.load_dataset(self.name, self.subset, streaming=True)
        if not isinstance(found, dict):
            return found
        if (split := self.split or (next(iter(found)) if len(found) == 1 else None)) not in found:
            raise FaithsumError(f"name a split of {self.name} with --dataset and --split: it has {', '.join(found)}")
        return found[split]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FaithsumError:
            raise
        except Exception as error:  # the library and those under it raise many kinds
            raise FaithsumError(f"cannot read the data set {self.name}: {error}") from error
