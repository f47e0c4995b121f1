"""Generative attribution: the model itself lists the key sentences, and we find them in the document."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

NEW_TOKENS = 1024
LEAST_OVERLAP = 0.8  # a quote matches a source sentence that has this share of its words, in order

_MARKER = re.compile(r"(?:(\d+)\.|[-*] )\s*")


def parse(output: str, count: int) -> tuple[list[str], str]:
    """The first `count` listed sentences and the summary after them; nothing if there is no `Summary:`."""
    listed, found, summary = output.partition("Summary:")
    quotes = []
    for line in map(str.strip, listed.splitlines() if found else ()):
        if marker := _MARKER.match(line):
            rest = line[marker.end() :]
            quotes += _one_line_list(rest, int(marker[1])) if marker[1] else [rest]
    return [quote for quote in quotes if quote][:count], summary.strip()


def _one_line_list(text: str, number: int) -> list[str]:
    """Splits `a, 2. b, 3. c`. Only the next number after punctuation splits, so `on May 2. It` stays whole."""
    items = []
    while split := re.search(rf"(?:[,;]|(?<=[.!?\"”]))\s+{number + 1}\.\s+", text):
        items.append(text[: split.start()])
        text, number = text[split.end() :], number + 1
    return [*items, text]


def locate(quote: str, sentences: Sequence[str]) -> int | None:
    """The sentence that a quote repeats, whatever its case and punctuation, or None for a free paraphrase."""
    if quote in sentences:
        return sentences.index(quote)
    words = _words(quote)
    matcher = SequenceMatcher(b=words, autojunk=False)
    best, best_fit = None, (0, 0.0)
    for index, sentence in enumerate(sentences):
        matcher.set_seq1(theirs := _words(sentence))
        shared = sum(block.size for block in matcher.get_matching_blocks())
        # A quote may be part of a sentence, or run on past one.
        enough = shared >= LEAST_OVERLAP * len(words) or (shared == len(theirs) and 2 * shared >= len(words))
        if enough and shared and (fit := (shared, matcher.ratio())) > best_fit:
            best, best_fit = index, fit
    return best


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
