"""The table of attribution sources. `faithsum --help` reads it, so it must not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """A way to find the sentences behind a summary. One that neither pools nor quotes ablates, as ContextCite does."""

    pools: bool = False  # sums the attention on each sentence while the summary is written or read
    calibrated: bool = False  # pools only the heads that the model's calibration names
    masks_cache: bool = False  # ablates by hiding sentences of one cached prompt, and encodes no shorter ones
    quotes: bool = False  # asks the model to list the key sentences, so it cannot explain a given summary


SOURCES = {
    "heads": Source(pools=True, calibrated=True),
    "attention": Source(pools=True),
    "contextcite": Source(),
    "contextcite-cached": Source(masks_cache=True),
    "generative": Source(quotes=True),
}
CITE_SOURCES = tuple(name for name, source in SOURCES.items() if not source.quotes)
