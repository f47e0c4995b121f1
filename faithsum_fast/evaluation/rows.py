"""Reads an example out of one of our result rows, or out of a plain row."""

from collections.abc import Mapping
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Example
from faithsum_fast.methods.rows import Unreadable, document_of
from faithsum_fast.results.columns import Columns, field_of
from faithsum_fast.results.summary import FORMAT


def settings_of(row: Mapping[str, Any] | Unreadable) -> dict[str, Any]:
    """Those that decided a result's summary. A plain row has none."""
    if isinstance(row, Unreadable) or not is_result(row):
        return {}
    return {name: value for name, value in row.get("settings", {}).items() if name != "columns" and value is not None}


def is_result(row: Mapping[str, Any]) -> bool:
    return "format" in row and isinstance(row.get("input"), Mapping)


def columns_of(result: Mapping[str, Any]) -> Columns:
    """Those that its input was read by."""
    settings = result.get("settings", {})
    if not isinstance(settings, Mapping) or not isinstance(columns := settings.get("columns", {}), Mapping):
        raise FaithsumError("the result's `settings` are damaged")
    return columns


def example_of(row: Mapping[str, Any] | Unreadable, columns: Columns | None = None) -> Example:
    if isinstance(row, Unreadable):
        raise FaithsumError(row.error)
    ours = is_result(row)
    if ours and row["format"] != FORMAT:
        raise FaithsumError(f"the result has format {row['format']!r}, and this version reads format {FORMAT}")
    if row.get("error"):
        raise FaithsumError(f"the row had already failed: {row['error']}")
    source, stored = (row["input"], columns_of(row)) if ours else (row, {})
    columns = {**stored, **(columns or {})}
    document, reference = document_of(source, columns).text, field_of(source, "reference", columns)
    given = field_of(source, "summary", columns)
    summary = row.get("summary") if ours else given
    # `cite` copies its input's summary, and generates no tokens. That summary is not its own reference.
    if ours and reference is None and ("token_ids" in row or given != summary):
        reference = given
    if summary is None:
        raise FaithsumError(f"the row has no `summary`; its fields are: {', '.join(row)}")
    for name, text in (("summary", summary), ("reference", reference)):
        if not isinstance(text, str | None):
            raise FaithsumError(f"`{name}` must be text, not {type(text).__name__}")
    return Example(document, summary, reference)
