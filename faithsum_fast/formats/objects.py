"""Takes rows from other libraries' objects. None of those libraries is imported: a caller who has one has done so."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.columns import USUAL_NAMES


def is_one(item: Any) -> bool:
    """Whether this is one document or row. A LangChain Document can be iterated over too, by its fields."""
    if _is(item, "datasets", "DatasetDict") or _is(item, "datasets", "IterableDatasetDict"):
        raise FaithsumError(f"choose one of the data set's splits, which are: {', '.join(map(str, item))}")
    return isinstance(item, str | Mapping | os.PathLike) or _is_langchain(item) or _is_pandas_row(item)


def as_row(item: Any) -> dict[str, Any]:
    """A path stays a path, so that its file is read only when its turn comes."""
    if isinstance(item, os.PathLike):
        return {"id": os.fsdecode(item), "document": item}
    if _is_langchain(item):
        name = {"id": item.id} if getattr(item, "id", None) else {}
        return name | {"document": item.page_content, "metadata": getattr(item, "metadata", {})}
    if _is_pandas_row(item):
        return _plain(item.to_dict())
    return dict(item) if isinstance(item, Mapping) else {"document": item}


def rows_in(items: Any) -> Iterable[Any]:
    """Iterating over a table gives its columns, or their names, and a formatted data set gives arrays or tables."""
    if _is(items, "pandas", "DataFrame"):
        if not items.columns.is_unique:
            raise FaithsumError(f"two columns are named `{items.columns[items.columns.duplicated()][0]}`: rename one")
        return list(map(_plain, items.to_dict("records")))
    if _is(items, "polars", "DataFrame"):
        return list(items.iter_rows(named=True))
    if _is(items, "pyarrow", "Table"):
        return list(items.to_pylist())
    if _is(items, "datasets", "Dataset") or _is(items, "datasets", "IterableDataset"):
        items = items.with_format(None)
    if isinstance(items, bytes) or not isinstance(items, Iterable):
        raise FaithsumError(f"expected a text, a row or an iterable of them, not {type(items).__name__}")
    return items


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_langchain(item: Any) -> bool:
    return isinstance(getattr(item, "page_content", None), str)


def _is_pandas_row(item: Any) -> bool:
    """A row of a DataFrame is a Series, as a column is, but its labels are the columns' names."""
    names = (*USUAL_NAMES["document"], *USUAL_NAMES["sentences"], *USUAL_NAMES["documents"])
    return _is(item, "pandas", "Series") and any(str(label).casefold() in names for label in item.index)


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    """With None for each of pandas' missing values, and lists for arrays."""
    pandas = sys.modules["pandas"]
    return {
        name: value.tolist() if _is(value, "numpy", "ndarray") else None if pandas.isna(value) is True else value
        for name, value in row.items()
    }
