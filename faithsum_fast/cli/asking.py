"""Turns a command's input into the rows that it runs, by --together, --summary and a repeated --question."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from faithsum_fast.corpus.reading import Input
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import as_one
from faithsum_fast.results.columns import Columns, could_be


class Asked(NamedTuple):
    rows: Iterator[Any]
    total: Callable[[], int | None]  # counts the rows, which may take a pass over the input
    several_inputs: bool  # before each is repeated for its questions


def rows_asked(source: Input, together: bool, summary: str | None, questions: Sequence[str]) -> Asked:
    """Reads no more than it needs to tell one row from several."""
    rows = iter([as_one(source, source.columns)] if together else source)
    # A pipe's writer may wait for the first result before it sends a second row.
    streamed = source.piped and not together and summary is None and source.format_of(source.files[0]) != "text"
    if not (first := list(islice(rows, 1 if streamed else 2))):
        raise FaithsumError("the input has no rows")
    if summary is not None:
        if len(first) > 1:
            raise FaithsumError("--summary goes with one document; for several, give each row its own `summary`")
        first = [row | {"summary": summary} if isinstance(row, dict) else row for row in first]

    def count() -> int | None:
        inputs = 1 if together else source.count()
        return inputs and inputs * max(1, len(questions))

    rows = chain(first, rows)
    return Asked(_for_each(questions, rows, source.columns) if questions else rows, count, streamed or len(first) > 1)


def _for_each(questions: Sequence[str], rows: Iterable[Any], columns: Columns) -> Iterator[Any]:
    """A row's copies stand side by side, so that they share its cache. They keep its id, or its number as their id."""
    for number, item in enumerate(rows):
        row = item if isinstance(item, dict) else item.row
        named = "id" in columns or any(could_be("id", name, columns) and row[name] not in (None, "") for name in row)
        for question in questions:
            copy = row | ({} if named else {"id": number}) | {"question": question}
            yield copy if isinstance(item, dict) else item._replace(row=copy)
