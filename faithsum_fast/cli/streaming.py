"""Shows a summary on the terminal while it is written, and takes it away again."""

import sys
from collections.abc import Iterator

from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.text import Text

from faithsum_fast.cli.progress import encodable
from faithsum_fast.results.terminal import printable

MARGIN = 3  # columns, so that an echoed ^C, or a character that is wider than we think, begins no new line
REDRAWS_A_SECOND = 15


class GrowingText:
    """Set `text` from any thread. Only the end that fits is shown: a line that scrolls off cannot be erased."""

    def __init__(self, text: str) -> None:
        self.text, self.footer = text, ""
        console = Console(file=sys.stdout, color_system=None)
        self._live = Live(
            self,
            console=console,
            transient=True,
            refresh_per_second=REDRAWS_A_SECOND,
            redirect_stdout=False,
            redirect_stderr=sys.stderr.isatty(),  # a warning then goes above the text
        )

    def show(self) -> None:
        self._live.start(refresh=True)
        self._live.console.show_cursor()  # or Ctrl-Z and a kill would leave the shell without one

    def erase(self) -> None:
        self._live.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        text = Text(encodable(printable(self.text + self.footer), console.file))
        lines = list(text.wrap(console, max(2, options.max_width - MARGIN)))
        yield from lines[-max(1, options.size.height - 2) :]
