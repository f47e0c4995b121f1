"""Which of a row's columns holds what."""

from collections.abc import Mapping
from typing import Any

from faithsum_fast.errors import FaithsumError

USUAL_NAMES = {
    "document": ("document", "article", "text"),
    "sentences": ("sentences",),
    "reference": ("reference", "highlights"),
    "summary": ("summary",),
    "id": ("id",),
    "documents": ("documents",),
    "title": ("title",),  # of one of those
    "question": ("question",),
    "key_sentences": (),  # a data set's own `scores` would mean something else, so these are read only when named
    "scores": (),
}
INPUT_ROLES = ("document", "reference", "summary", "id")  # every command that reads rows has flags for these
STEERING_ROLES = ("question", "key_sentences", "scores")  # only `summarize` has flags for these
NAMEABLE = (*INPUT_ROLES, *STEERING_ROLES)

Columns = Mapping[str, str]  # for some of NAMEABLE, the name that the user gave


def _plain(name: Any) -> str:
    return str(name).strip().casefold()


def flag_of(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def take_columns(options: dict[str, Any]) -> dict[str, str]:
    """Removes options such as `document_column`, and returns those that were given."""
    given = {role: name for role in NAMEABLE if (name := options.pop(f"{role}_column", None)) is not None}
    for role, name in given.items():
        if not isinstance(name, str):
            raise FaithsumError(f"{role}_column must be a column's name, not {name!r}")
    return given


def could_be(role: str, name: Any, columns: Columns) -> bool:
    if role in columns:
        return _plain(name) == _plain(columns[role])
    return _plain(name) in USUAL_NAMES[role] and _plain(name) not in map(_plain, columns.values())


def field_of(row: Mapping[str, Any], role: str, columns: Columns | None = None) -> Any:
    """None if the row has no such column. Our own spelling, or the user's, wins over other candidates."""
    columns = columns or {}
    found = [name for name in row if could_be(role, name, columns) and row[name] is not None]
    if (exact := columns.get(role, role)) in found:
        return row[exact]
    if len(found) > 1:
        flag = f": name one with {flag_of(role)}" if role in NAMEABLE else ""
        raise FaithsumError(f"the {role} could be in `{found[0]}` or in `{found[1]}`{flag}")
    if role in columns and not any(could_be(role, name, columns) for name in row):
        raise FaithsumError(f"the row has no `{columns[role]}`; its fields are: {', '.join(map(str, row))}")
    return row[found[0]] if found else None
