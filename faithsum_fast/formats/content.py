"""A file's text, which knows where in the file each part of it was."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits

Location = dict[str, Any]  # what applies of `document`, `page`, `time` and `speaker`
PARAGRAPH = "\n\n"  # a single line end could be taken for one that only wraps
RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")  # or a note mark and an exponent would change the number before them


class Piece(NamedTuple):
    """Some text, and what parts it from the text before."""

    separator: str
    text: str
    location: Location


class FileText(str):
    """A file's content. Its white space is tidied for the model, so line endings and wrapping do not matter."""

    starts: Sequence[int] = ()  # the offset from which each of `locations` holds
    locations: Sequence[Location] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, pieces: Iterable[Piece], warnings: Sequence[str] = ()) -> "FileText":
        parts, starts, locations, length = list[str](), list[int](), list[Location](), 0
        for separator, text, location in pieces:
            parts.append(separator + text if parts else text)
            length += len(parts[-1])
            if length > limits.MOST_CHARACTERS:
                raise FaithsumError(f"it {limits.OVER_THE_LIMIT}")
            if not locations or location != locations[-1]:
                starts.append(length - len(text))
                locations.append(location)
        whole = cls("".join(parts))
        whole.starts, whole.locations, whole.warnings = starts, locations, warnings
        return whole

    def location_at(self, offset: int) -> Location:
        index = bisect_right(self.starts, offset)
        return self.locations[index - 1] if index else {}
