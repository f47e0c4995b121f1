"""The progress bar, and messages that do not break it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 60  # between reports, when standard error is no terminal


def progress(unit: str, count: Callable[[], int | None], done: int = 0) -> tqdm:
    """A bar that starts at once. `count` runs in a thread, and the time left shows when it has found the total."""
    logged = {} if sys.stderr.isatty() else {"delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "maxinterval": 3600}
    bar = tqdm(unit=f" {unit}", initial=done, leave=False, smoothing=0, miniters=1, **logged)

    def set_total() -> None:
        with suppress(Exception):  # the run itself reports what is wrong with the input
            bar.total = count()

    Thread(target=set_total, daemon=True).start()
    return bar


def say(text: str, stream: Any) -> None:
    text = text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    if sys.stderr.isatty():
        tqdm.write(text, file=stream)
    else:
        print(text, file=stream)
    stream.flush()
