"""Chooses the row of the table that the differences are from."""

from collections import Counter
from collections.abc import Sequence

from faithsum_fast.errors import FaithsumError


def baseline_among(labels: Sequence[str], wanted: str | None, has_plain: bool) -> int:
    """`wanted` is a whole label, or some parts of one, and then the first row that has them counts."""
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise FaithsumError(f"two rows of the table would be named {label!r}: name a file with --outside NAME=FILE")
    if wanted is None:
        return next(number for number, label in enumerate(labels) if not has_plain or "plain" in _parts(label)[:1])
    if wanted in labels:
        return labels.index(wanted)
    for number, label in enumerate(labels):
        if {*_parts(wanted)} <= {*_parts(label)}:
            return number
    raise FaithsumError(f"no row of the table matches --baseline {wanted!r}; the rows are: {'; '.join(labels)}")


def _parts(label: str) -> list[str]:
    return [part.strip().removeprefix("α ") for part in label.split(",")]
