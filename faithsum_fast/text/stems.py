"""A rough match of the words that carry meaning, in any language, and a rough test for English."""

import re

from faithsum_fast.text.overlap import words_of

LEAST_LETTERS = 4  # shorter words are mostly grammar
STEM = 5  # letters that the forms of a word share
LEAST_ENGLISH = 0.1  # of its words that are these
_ENGLISH = words_of(
    """the of to and is was are were be been has have had will would can that this it its he she they you his her
    their with for from at by after than not who which"""
)


def stems_of(text: str) -> set[str]:
    return {word[:STEM] for word in words_of(text) if len(word) >= LEAST_LETTERS or word.isdigit()}


def share_in(stems: set[str], text: str) -> float:
    """How many of them the text has, from 0 to 1. Of none it has 0."""
    return len(stems & stems_of(text)) / max(1, len(stems))


def looks_english(text: str) -> bool:
    words = re.findall(r"\w+", text.casefold())
    return sum(word in _ENGLISH for word in words) >= LEAST_ENGLISH * max(1, len(words))
