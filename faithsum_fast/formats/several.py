"""The members of a row's `documents`: what each is called in a result, in an error and in the prompt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.limits import OVER_THE_LIMIT
from faithsum_fast.formats.objects import as_row
from faithsum_fast.results.columns import Columns, could_be, field_of

LONGEST_TITLE = 120  # characters
TOO_MUCH = f"the text of the documents together {OVER_THE_LIMIT}"


class Member(NamedTuple):
    row: dict[str, Any]  # a copy
    columns: Columns  # those of the user's names that hold for it
    name: str | int  # in `locations`; no other member has it
    label: str  # in a message
    title: str  # on one line, for the model; empty if it has none


def column_in(row: Mapping[str, Any], columns: Columns) -> Any:
    """The name of the row's `documents`. None if it has none, or has a document of its own."""
    if not (found := _filled(row, "documents", columns)) or _filled(row, "document", columns):
        return None
    if _filled(row, "sentences", columns):
        return None
    listed = field_of(row, "documents", columns)
    return next(name for name in found if row[name] is listed)


def own_columns(row: Mapping[str, Any], columns: Columns) -> Columns:
    """The user's names that hold for the row itself. The named id may be its members' alone."""
    if "id" in columns and not _has_id(row, columns) and (name := column_in(row, columns)) is not None:
        listed = row[name] if isinstance(row[name], list | tuple) else ()
        if any(isinstance(item, Mapping) and _has_id(item, columns) for item in listed):
            return _without("id", columns)
    return columns


def members_of(row: Mapping[str, Any], columns: Columns) -> list[Member]:
    listed = row[column_in(row, columns)]
    if not isinstance(listed, list | tuple):
        raise FaithsumError(f"`documents` must be a list of texts or of objects, not {type(listed).__name__}")
    if not listed:
        raise FaithsumError("there are no documents")
    members = [_member(item, number, columns) for number, item in enumerate(listed, 1)]
    names = _unique([member.name for member in members])
    return [member._replace(name=name) for member, name in zip(members, names, strict=True)]


def characters_in(row: Mapping[str, Any], columns: Columns) -> int:
    """The length of a member's text, as far as it shows without checking the row or opening a file."""
    values = [row[name] for role in ("document", "sentences") for name in _filled(row, role, columns)]
    texts = (value if isinstance(value, list | tuple) else [value] for value in values)
    return min((sum(len(text) for text in own if isinstance(text, str)) for own in texts), default=0)


def _member(item: Any, number: int, columns: Columns) -> Member:
    row = as_row(item)
    columns = {} if isinstance(item, str) else columns if _has_id(row, columns) else _without("id", columns)
    try:
        given, title = field_of(row, "id", columns), _one_line(field_of(row, "title", columns))
    except FaithsumError as error:
        raise FaithsumError(f"document {number}: {error}") from error
    name = given if type(given) is int else "" if given is None else str(given)
    name = title if name == "" else name
    label = f"document {number}" if name == "" else f"document {number} ({name})"
    return Member(row, columns, number if name == "" else name, label, title)


def _one_line(title: Any) -> str:
    line = "" if title is None else " ".join(str(title).split())
    return line if len(line) <= LONGEST_TITLE else line[:LONGEST_TITLE].rsplit(" ", 1)[0] + "…"


def _unique(names: Sequence[str | int]) -> Sequence[str | int]:
    """A name that several would share gets each one's number after it."""
    while max((counts := Counter(map(str, names))).values()) > 1:
        names = [f"{name} ({number})" if counts[str(name)] > 1 else name for number, name in enumerate(names, 1)]
    return names


def _filled(row: Mapping[str, Any], role: str, columns: Columns) -> list[str]:
    return [name for name in row if could_be(role, name, columns) and row[name] is not None]


def _has_id(row: Mapping[str, Any], columns: Columns) -> bool:
    return any(could_be("id", name, columns) for name in row)


def _without(role: str, columns: Columns) -> Columns:
    return {other: name for other, name in columns.items() if other != role}
