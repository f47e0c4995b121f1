"""What is kept of a generated text: whole sentences, or the attribution paper's clean-up."""

import re

from faithsum_fast.text.sentences import SENTENCEX, Document, Range, Splitter, split_sentences

_STOPS = ".!?。！？"
_ENDS_SENTENCE = re.compile(rf"[{_STOPS}…।۔؟][\"'”“’»«)\]*_]*$")
_LIST_NUMBER = re.compile(r"\d{1,2}\.")


def whole_sentences(text: str, splitter: Splitter = SENTENCEX) -> str:
    """Drops the unfinished end of a text that was cut off. Returns "" if no sentence in it is finished."""
    # An abbreviation at the cut looks like an ending; it shows itself by joining the word after it.
    continued = Document.split(f"{text} Name", splitter=splitter)
    for start, end in reversed(continued.spans):
        sentence = continued.text[start:end]
        if end <= len(text) and _ENDS_SENTENCE.search(sentence) and not _LIST_NUMBER.fullmatch(sentence):
            return text[:end]
    return text[: max(map(text.rfind, "。！？")) + 1]  # Punkt does not know these marks


def paper_clean_up(text: str, style: str) -> list[Range]:
    """The ranges that are kept. The summary joins them with spaces."""
    spans = split_sentences(text, by_line=True)
    if style == "xsum":
        return list(spans[:1])
    if style == "cnndm":
        return [(start, end) for start, end in spans if text[end - 1] in _STOPS]
    return [(len(text) - len(text.rpartition("\n\n")[2]), len(text))]
