"""A rough match of the words that carry meaning, which needs no list of words and so serves any language."""

from faithsum_fast.text.overlap import words_of

LEAST_LETTERS = 4  # shorter words are mostly grammar
STEM = 5  # letters that the forms of a word share


def stems_of(text: str) -> set[str]:
    return {word[:STEM] for word in words_of(text) if len(word) >= LEAST_LETTERS or word.isdigit()}


def share_in(stems: set[str], text: str) -> float:
    """How many of them the text has, from 0 to 1. Of none it has 0."""
    return len(stems & stems_of(text)) / max(1, len(stems))
