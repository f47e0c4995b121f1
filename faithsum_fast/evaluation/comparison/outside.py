"""Summaries made elsewhere, matched to the rows of the data. They are read on every run, and never stored."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from faithsum_fast.corpus.reading import Input
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.rows import columns_of, example_of, is_result
from faithsum_fast.methods.rows import Unreadable, document_of, id_of
from faithsum_fast.results.columns import Columns, could_be, field_of

Row = dict[str, Any] | Unreadable
# The reader's errors name flags that apply only to the data.
_ADVICE = re.compile(r"(?:: name the document's with --document-column|, or name its encoding with --encoding).*")


class Given(NamedTuple):
    """One article's summary, or why there is none to score."""

    summary: str = ""
    warnings: Sequence[str] = ()
    error: str | None = None


class Outside(NamedTuple):
    """A row of the table."""

    label: str
    source: dict[str, str]  # for the report: `file` and `matched_by`, or `column`
    results: list[Given]  # one for each row of the data


class _Found(NamedTuple):
    """A row of a file."""

    id: str | None  # as text, since a CSV file has no numbers
    document: str | None
    is_result: bool
    given: Given


def from_column(column: str, rows: Sequence[Row]) -> Outside:
    named = {"summary": column}
    readable = {index: row for index, row in enumerate(rows) if not isinstance(row, Unreadable)}
    values = {index: field_of(row, "summary", named) for index, row in readable.items() if _has(row, "summary", named)}
    if not values:
        names = ", ".join(dict.fromkeys(name for row in readable.values() for name in row))
        raise FaithsumError(f"the data has no column `{column}`; its columns are: {names}")
    results = [_given(values.get(index), f"row {index} of the data: `{column}`") for index in range(len(rows))]
    return Outside(column, {"column": column}, results)


@dataclass
class Data:
    """The rows that files of summaries are matched to."""

    rows: Sequence[Row]
    columns: Columns
    whole: bool  # false if --articles may have cut it, so that a file may hold more

    def matched(self, label: str, path: str) -> Outside:
        """By id if both have ids, and else by order."""
        found = self._read(path)
        ids = {i: _id(row, self.columns) for i, row in enumerate(self.rows) if not isinstance(row, Unreadable)}
        by_id = any(ids.values()) and any(each.id for each in found)
        pairs = self._by_id(ids, found, path) if by_id else self._by_order(found, path)
        for index, each in pairs.items():
            ours = _document(self.rows[index], self.columns) if each.is_result or not by_id else None
            if ours and each.document and ours.split() != each.document.split():
                whose = f"id {each.id!r}" if by_id else f"row {index}"
                hint = "" if by_id else ". Without an `id` in both, the rows must be in the same order"
                raise FaithsumError(f"{path}: the summary for {whose} is of another document than the data's{hint}")
        results = [
            pairs[i].given if i in pairs else Given(error="the row is unreadable") for i in range(len(self.rows))
        ]
        return Outside(label, {"file": path, "matched_by": "id" if by_id else "order"}, results)

    def _by_order(self, found: Sequence[_Found], path: str) -> dict[int, _Found]:
        if len(found) < len(self.rows) or (len(found) > len(self.rows) and self.whole):
            raise FaithsumError(
                f"{path} has {len(found):,} summaries for {len(self.rows):,} rows of data. "
                "Without an `id` in both they are matched by order, so each row needs one"
            )
        return dict(enumerate(found[: len(self.rows)]))

    def _by_id(self, ids: Mapping[int, str | None], found: Sequence[_Found], path: str) -> dict[int, _Found]:
        ours = _places(ids, "the data")
        theirs = _places({number: each.id for number, each in enumerate(found)}, path)
        if missing := [name for name in ours if name not in theirs]:
            raise FaithsumError(f"{path} has no summary for {_some(missing)}; its first id is {found[0].id!r}")
        unmatched = [name for name in theirs if name not in ours]
        if self.whole and len(unmatched) > len(self.rows) - len(ids):  # an unreadable row's id is not known
            raise FaithsumError(f"{path} has a summary for {_some(unmatched)}, which the data lacks")
        return {index: found[theirs[name]] for name, index in ours.items()}

    def _read(self, path: str) -> list[_Found]:
        # A table's header is found by its document's column, and here the summary's takes that part.
        source, found = Input([path], columns={"document": "summary"}, usual_format="jsonl"), []
        for number, row in enumerate(source):
            if isinstance(row, Unreadable):
                raise FaithsumError(_ADVICE.sub("", row.error))
            try:
                found.append(self._found(row))
            except FaithsumError as error:
                raise FaithsumError(f"{path}, row {number}: {error}") from None
        if not found:
            raise FaithsumError(f"{path} has no rows")
        return found

    def _found(self, row: dict[str, Any]) -> _Found:
        if is_result(row):
            given = Given(error=str(row["error"])) if row.get("error") else _from_result(row)
            columns = columns_of(row)
            # Its own `id` may be just its number, so the input's counts.
            return _Found(_id(row["input"], {**self.columns, **columns}), _document(row["input"], columns), True, given)
        if not _has(row, "summary", {}):
            raise FaithsumError(f"there is no `summary`; its fields are: {', '.join(row)}")
        document = _document(row, self.columns) or _document(row, {})
        return _Found(_id(row, self.columns), document, False, _given(field_of(row, "summary"), "`summary`"))


def _from_result(row: Mapping[str, Any]) -> Given:
    warnings = row.get("warnings")
    return Given(example_of(row).summary, list(map(str, warnings)) if isinstance(warnings, list) else ())


def _given(value: Any, where: str) -> Given:
    if not isinstance(value, str | None):
        raise FaithsumError(f"{where} must be text, not {type(value).__name__}")
    return Given(value) if value and value.strip() else Given(error="the summary is empty")


def _has(row: Mapping[str, Any], role: str, columns: Columns) -> bool:
    return any(could_be(role, name, columns) for name in row)


def _id(row: Mapping[str, Any], columns: Columns) -> str | None:
    """In the column that the user named, if the row has it, and else in `id`."""
    name = id_of(row, None, columns if _has(row, "id", columns) else None)
    return None if name is None else str(name)


def _document(row: Mapping[str, Any] | Unreadable, columns: Columns) -> str | None:
    with suppress(FaithsumError):
        return document_of(row, columns).text
    return None


def _places(ids: Mapping[int, str | None], where: str) -> dict[str, int]:
    """The row of each id."""
    places: dict[str, int] = {}
    for number, name in ids.items():
        if name is None:
            raise FaithsumError(f"row {number} of {where} has no id, though others have one")
        if places.setdefault(name, number) != number:
            raise FaithsumError(f"rows {places[name]} and {number} of {where} both have the id {name!r}")
    return places


def _some(ids: Sequence[str]) -> str:
    return f"id {ids[0]!r}" + f" and {len(ids) - 1:,} more" * (len(ids) > 1)
