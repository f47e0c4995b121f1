"""What a caller can hear of a result before it is complete."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from faithsum_fast.results.summary import Summary


class Listener(Protocol):
    """Called on the thread that steps the engine, so it must return quickly. Only the result's `id` is final yet."""

    def part(self, result: Summary, done: int, total: int) -> None:
        """A long document is being read. `total` grows if the notes on its parts need parts of their own."""

    def text(self, result: Summary, text: str) -> None:
        """All of the summary so far. It shrinks when the sentence being written turns out not to be kept."""


@runtime_checkable
class CitationListener(Protocol):
    """A listener that also hears citations early. It costs a little time in every step."""

    def cited(self, result: Summary, citations: Sequence[dict[str, Any]]) -> None:
        """Those of all the sentences that have ended, unchecked. They index the last text and the result's spans."""


class Progress:
    """Counts one document's parts for a listener."""

    def __init__(self, listener: Listener | None, result: Summary) -> None:
        self._listener, self._result, self._done, self._total = listener, result, 0, 0

    def add(self, parts: int) -> None:
        self._total += parts
        self._tell()

    def advance(self) -> None:
        self._done += 1
        self._tell()

    def _tell(self) -> None:
        if self._listener:
            self._listener.part(self._result, self._done, self._total)
