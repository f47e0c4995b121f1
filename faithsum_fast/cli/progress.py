"""The progress bar, and messages that do not break it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 60  # between reports, when standard error is no terminal


def bar(unit: str, done: int = 0, total: int | None = None, name: str | None = None) -> tqdm:
    logged = {} if sys.stderr.isatty() else {"delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "maxinterval": 3600}
    return tqdm(desc=name, total=total, unit=f" {unit}", initial=done, leave=False, smoothing=0, miniters=1, **logged)


def progress(unit: str, count: Callable[[], int | None], done: int = 0) -> tqdm:
    """A bar that starts at once. `count` runs in a thread, and the time left shows when it has found the total."""
    started = bar(unit, done)

    def set_total() -> None:
        with suppress(Exception):  # the run itself reports what is wrong with the input
            started.total = count()

    Thread(target=set_total, daemon=True).start()
    return started


def encodable(text: str, stream: Any) -> str:
    """Spells out the characters that the stream's encoding lacks."""
    return text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)


def say(text: str, stream: Any) -> None:
    text = encodable(text, stream)
    if sys.stderr.isatty():
        tqdm.write(text, file=stream)
    else:
        print(text, file=stream)
    stream.flush()
