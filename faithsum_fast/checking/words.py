"""Words as the checker compares them: without case, accents or endings."""

import re
import unicodedata
from functools import lru_cache

_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|e|s|y)$")
_FUNCTION_WORDS = """
    a about after also am an and any are as at be because been before being but by can could d did do does during for
    from had has have he her hers him his how i if in into is it its ll m may me might mr mrs ms my of on or our out
    over re s said say says she should so some such t than that the their them then there these they this those to
    told up us ve was we were what when where which while who whom whose will with would you your
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
STEM = 6  # letters


def plain(word: str) -> str:
    """Without case, accents or dots."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.casefold())))


@lru_cache(2**16)
def stem(word: str) -> str:
    """A number stays one word."""
    return word.replace(",", "").replace(".", "_") if word[0].isdigit() else _ENDING.sub("", plain(word))[:STEM]


def tokens_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).casefold())


def stems_of(text: str) -> list[str]:
    """Of the words that carry meaning, in order."""
    return [stem(word) for word in tokens_of(text) if word not in FUNCTION_WORDS]
