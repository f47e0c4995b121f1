"""All that `summarize` and `cite` show: progress, a summary as it is written, and each result."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tqdm import tqdm

from faithsum_fast.cli.progress import bar, progress, say
from faithsum_fast.results.summary import Summary, question_of
from faithsum_fast.results.terminal import as_text, printable

if TYPE_CHECKING:
    from faithsum_fast.cli.streaming import GrowingText


class Display:
    """The Listener of a command. It hears nothing outside `running`."""

    _rows: tqdm

    def __init__(self, with_text: bool, with_headings: bool, only_one: bool) -> None:
        self._with_text, self._with_headings = with_text, with_headings
        self._streams = with_text and only_one and sys.stdout.isatty()
        self._has_shown = False
        self._growing: GrowingText | None = None
        # A failed row comes back as a new result with the same input, so these are found by their input.
        self._reading: dict[int, tuple[Summary, int, int]] = {}
        self._parts: tqdm | None = None
        self._parts_of: int | None = None

    @contextmanager
    def running(self, count: Callable[[], int | None], done: int) -> Iterator[None]:
        """If the run stops in the middle of a summary, what was written of it stays on the screen."""
        with progress("documents", count, done) as self._rows:
            try:
                yield
            finally:
                self._reading.clear()
                self._show_parts()
                if unfinished := self._erase():
                    say(printable(unfinished), sys.stdout)

    def part(self, result: Summary, done: int, total: int) -> None:
        self._reading[id(result.input)] = result, done, total
        self._show_parts()

    def text(self, result: Summary, text: str) -> None:
        if not self._streams or not (text or self._growing):
            return
        text = "\n".join([*_question_lines(result), text])
        if self._growing is not None:
            self._growing.text = text
            return
        from faithsum_fast.cli.streaming import GrowingText  # most runs need not wait for its library

        self._growing = GrowingText(text)
        self._show_parts()
        self._rows.close()  # a bar and the text would draw over each other
        self._growing.show()

    def result(self, result: Summary) -> None:
        self._reading.pop(id(result.input), None)
        self._show_parts()
        self._erase()
        if result.error is not None:
            name = _name(result)
            say(printable(f"Error: {result.error if name in result.error else f'{name}: {result.error}'}"), sys.stderr)
        elif self._with_text:
            above = [""] * self._has_shown + [f"== {result.id} =="] * self._with_headings + _question_lines(result)
            say("\n".join([*map(printable, above), as_text(result, with_heading=False)]), sys.stdout)
            self._has_shown = True
        self._rows.update()

    def _show_parts(self) -> None:
        """One bar, for the long document that has waited longest. Below a growing summary, a line takes its place."""
        first = next(iter(self._reading), None)
        if first is not None and self._growing is not None and sys.stderr.isatty():
            _, done, total = self._reading[first]
            self._growing.footer, first = f"\n{done} of {total} parts read" * (done < total), None
        if self._parts is not None and first != self._parts_of:
            self._parts.close()
            self._parts = None
        if first is not None:
            result, done, total = self._reading[first]
            if self._parts is None:
                name = printable(" ".join(_name(result).split()))[-30:]
                self._parts, self._parts_of = bar("parts", done, total, name), first
            self._parts.total = total
            self._parts.update(done - self._parts.n)

    def _erase(self) -> str:
        """Returns the text that stood there."""
        if (growing := self._growing) is None:
            return ""
        self._growing = None
        growing.erase()
        return growing.text


def _name(result: Summary) -> str:
    return f"row {result.id}" if isinstance(result.id, int) else str(result.id)


def _question_lines(result: Summary) -> list[str]:
    question = question_of(result)
    return [] if question is None else [f"Question: {' '.join(question.split())}"]
