"""What the checker is asked, and what it answers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from faithsum_fast.text.sentences import Document, Range, after_marker

_PLACE = r"(?:(?:(?:source|doc|document|ref|sentence)s?|cite|s|pp?)[.:]?[ ]?)?(?!(?:1[5-9]|20)\d\d\b)\d{1,5}"  # no year
_PLACES = rf"{_PLACE}(?:(?:[ ]?[,;–-][ ]?|,?[ ]and[ ]){_PLACE})*"
_MARK = re.compile(
    rf"""
      \[\[?\^?[ ]?{_PLACES}[ ]?\]\]?(?:\([^\s()]*\))?  # [1], [2-4], [^5] or a Markdown link
    | (?<!\d)(?<!\b\w)(?<!\b[ckm]m)<sup>\[?{_PLACES}\]?</sup>  # but no power, as of 10 or km
    | \((?:source|doc|ref)s?[.:]?[ ]\d{{1,3}}(?:,[ ]?\d{{1,3}})*\)
    | 【\d[^【】]{{0,40}}】
    | (?<=[.,;:!?"”])[⁰¹²³⁴-⁹]+
    """,
    re.IGNORECASE | re.VERBOSE,
)
_BULLET = re.compile(r"\s*[-*+•]\s+")


class Claim(NamedTuple):
    """A summary's sentence, and the document that should support it."""

    text: str
    document: Document
    cited: Sequence[int] = ()  # the source sentences that it cites, best first

    @property
    def unmarked(self) -> str:
        """The text with blanks for its citation marks, so that offsets hold."""
        return _MARK.sub(lambda found: " " * len(found[0]), self.text)

    @property
    def statement(self) -> str:
        """What it asserts: the text without citation marks, a bullet or its number in a list."""
        *pieces, last = _MARK.split(self.text)
        text = ("".join(map(str.rstrip, pieces)) + last).strip()
        bullet = _BULLET.match(text)
        return text[after_marker(text) or (bullet.end() if bullet else 0) :]

    @property
    def is_only_marks(self) -> bool:
        return self.unmarked != self.text and not any(map(str.isalnum, self.unmarked))


class Signals(NamedTuple):
    """What is known for and against a claim. Its support is a logistic function of these."""

    best: float  # the highest log-odds of entailment over its premises
    mean: float
    other_speaker: float  # from 0 to 1: how much better its words fit a turn of someone whom it does not name
    stray_number: float  # 1 if a number is not in the evidence for the rest of the claim


class Verdict(NamedTuple):
    support: float
    missing: list[Range]  # where the claim has a name or a number that the document lacks
    evidence: list[int]  # the source sentences of the longest premise, best first
    cut: bool  # whether the claim and its best sentence were too long for the model
    entailment: float = 0.0  # the highest probability over the premises
    signals: Signals | None = None
