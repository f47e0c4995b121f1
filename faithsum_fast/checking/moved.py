"""Signs that a fact has moved: every word is in the document, but not where the rest of the statement is."""

import re
from collections.abc import Sequence
from itertools import groupby

from faithsum_fast.checking.numbers import numbers_in, values_in
from faithsum_fast.checking.premises import Premises
from faithsum_fast.checking.words import stems_of

OWN_SENTENCES = 3
MOST_NUMBERS = 12  # of one statement; each costs a search of the document


def stray_number(premises: Premises, statement: str) -> bool:
    """Whether the evidence for the rest of the statement lacks one of its numbers."""
    for number in numbers_in(statement)[:MOST_NUMBERS]:
        rest = f"{statement[: number.span[0]]} {statement[number.span[1] :]}"
        if not number.is_among(values_in(premises.text(premises.with_context(premises.evidence(rest, OWN_SENTENCES))))):
            return True
    return False


def other_speaker(premises: Premises, statement: str) -> float:
    """0 if its words fit best where the first speaker that it names speaks or is named, and 1 if none is there."""
    name, speakers = _first_speaker(statement, [each for each in dict.fromkeys(premises.speakers) if each])
    scores = premises.overlap.scores(set(stems_of(statement)) - name) if speakers else []
    if not any(scores):
        return 0.0

    def is_theirs(index: int) -> bool:
        reply = premises.reply_to(index)  # who answers yes to a question makes its words their own
        return bool(name & premises.stems[index]) or (reply is not None and premises.speakers[reply] in speakers)

    return 1 - max((score for index, score in enumerate(scores) if is_theirs(index)), default=0) / max(scores)


def _first_speaker(statement: str, speakers: Sequence[str]) -> tuple[set[str], list[str]]:
    """The stems of the first name that is all or part of a speaker's, and the speakers whom it can mean."""
    own = {speaker: set(stems_of(speaker)) for speaker in speakers}
    for capitalised, words in groupby(re.findall(r"[^\W_]+|[^\w\s.-]", statement), lambda word: word[0].isupper()):
        stems = set(stems_of(" ".join(words))) if capitalised else set()
        if meant := [speaker for speaker in speakers if _same_person(stems, own[speaker])]:
            return stems & set().union(*(own[speaker] for speaker in meant)), meant
    return set(), []


def _same_person(name: set[str], speaker: set[str]) -> bool:
    """One may add a title or a first name to the other, but Ann Lee is not Bob Lee."""
    return bool(name and speaker) and (name <= speaker or speaker <= name or len(name & speaker) > 1)
