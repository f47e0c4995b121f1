"""Reads CSV, TSV, Parquet and Hugging Face data sets."""

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, TextIO

from faithsum_fast.corpus.checks import Item, check_decoded, json_safe
from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.methods.rows import MOST_CHARACTERS, Unreadable
from faithsum_fast.results.columns import Columns, could_be

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # for a single column, whose commas are text
HEADER_WITHIN = 30  # lines at the top of a file that are searched for the header
PARQUET_BATCH = 64


def delimited_rows(file: TextIO, name: str, columns: Columns) -> Iterator[Item]:
    """Reads CSV or TSV. The header and the delimiter are found by looking for the document's column."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_CHARACTERS))
    if not any(map(str.strip, opening := list(islice(file, HEADER_WITHIN)))):
        return
    start, delimiter, header = _header(opening, file.encoding, columns)
    reader = csv.reader(chain(opening[start + 1 :], file), delimiter=delimiter, strict=True)
    in_step = True  # False after a broken row, while the lines that follow may be the rest of its text
    while True:
        place, cells = f"{name}, line {start + 2 + reader.line_num}", []
        try:
            if (read := next(reader, None)) is None:
                return
            cells = read
            if not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == header:
                continue
            in_step = not any(map(str.strip, cells[len(header) :])) and (in_step or len(cells) >= len(header))
            check_decoded("".join(cells), file.encoding)
            if not in_step:
                raise FaithsumError(
                    f"the header has {len(header)} cells and this row {len(cells)}: put text that holds "
                    f"{delimiter!r} or a line break in double quotes"
                )
        except (csv.Error, FaithsumError) as error:
            hint = ": a cell that starts with a quote must end with one, and double those inside it"
            in_step &= not isinstance(error, csv.Error)
            yield Unreadable({"cells": cells}, f"{place}: {error}{hint * isinstance(error, csv.Error)}")
        else:
            padded = cells + [""] * (len(header) - len(cells))
            pairs = enumerate(zip(header, padded, strict=False), 1)
            yield {column or f"column {number}": cell for number, (column, cell) in pairs if column or cell}


def _header(lines: Sequence[str], encoding: str, columns: Columns) -> tuple[int, str, list[str]]:
    found = []
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS if len(line) < 100_000 else ():
            with suppress(csv.Error):
                cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                if any(could_be("document", cell, columns) for cell in cells):
                    found.append((index, delimiter if len(cells) > 1 else NO_DELIMITER, cells))
    if not found:
        check_decoded(first := next(filter(str.strip, lines)).strip(), encoding)
        wanted = f"`{columns['document']}`" if "document" in columns else "`document`, `article` or `text`"
        raise FaithsumError(f"no header names {wanted} (see --document-column). It begins: {first[:120]}")
    # A title line such as "Article" also matches, so prefer a line with several cells.
    best = next((each for each in found if sum(map(bool, each[2])) > 1), found[0])
    if twice := next((cell for index, cell in enumerate(best[2]) if cell and cell in best[2][:index]), None):
        raise FaithsumError(f"two columns are named `{twice}`: rename one")
    return best


def parquet_rows(path: str) -> Iterator[Item]:
    arrow = optional_module("pyarrow", "data", "Parquet")
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(PARQUET_BATCH):
                yield from map(json_safe, batch.to_pylist())
    except arrow.ArrowException as error:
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
