"""Words as spaCy's English tokenizer cuts them, which is what context-cite calls a word."""

from functools import cache
from typing import Any

from faithsum_fast.errors import optional_module
from faithsum_fast.text.sentences import Range


@cache
def _tokenizer() -> Any:
    return optional_module("spacy", "contextcite", "splitting into words").blank("en").tokenizer


def split_words(text: str) -> list[Range]:
    return [(token.idx, token.idx + len(token)) for token in _tokenizer()(text)]
