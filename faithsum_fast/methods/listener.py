"""What a caller can hear of a result before it is complete."""

from typing import Protocol

from faithsum_fast.results.summary import Summary


class Listener(Protocol):
    """Called on the thread that steps the engine, so it must return quickly. Only the result's `id` is final yet."""

    def part(self, result: Summary, done: int, total: int) -> None:
        """A long document is being read. `total` grows if the notes on its parts need parts of their own."""

    def text(self, result: Summary, text: str) -> None:
        """All of the summary so far. It shrinks when the sentence being written turns out not to be kept."""
