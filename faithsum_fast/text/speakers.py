"""Finds the turns of a transcript: the lines that begin with a speaker's name."""

import re
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from faithsum_fast.text.spans import Range, Spans, is_next_line, lines

LONGEST_LABEL = 200
MOST_WORDS = 6  # of a name
LONGEST_MEAN_TURN = 3000  # characters; labels that are further apart are captions or notes

_TIME = r"[\[(]?\d{1,2}:\d\d(?::\d\d)?(?:[.,]\d{1,3})?(?:[ ]?[AaPp][Mm])?[\])]?"
_LETTERS = r"[\w.'’\u0300-\u036f\u0900-\u0dff-]*+"  # with combining accents, and the vowel signs of Indian scripts
_LABEL = re.compile(
    rf"""
    (?:(?:>>|[-–]|{_TIME})\s+){{0,2}} [*_\#]{{0,2}}
    (?P<name> [^\W\d_] {_LETTERS} (?:[^\S\t](?!\d+:\d) \w {_LETTERS})*+ )
    [*_\#]{{0,2}}
    (?:
        \s+ {_TIME} $                                              # a name and a time, on a line of their own
      | (?P<role> ,[^:()]{{1,60}} )? (?:\s*[(\[][^:]*[)\]])? (?:\s+{_TIME})?  # a role, a remark or a time
        [*_]{{0,2}} [ ]? (?: :[*_]{{0,2}}(?=\s|$) | ： )
    )""",
    re.VERBOSE,
)
_PARTICLES = "al bin da de del della den der di dos du el for la le of ten ter the van von y"
# What stands before a colon in headers, forms and reports.
_FIELDS = """
    abstract action address age agenda amount attendees author background bcc category cc chapter conclusion
    conclusions cons date day decision description email example exhibit fig figure from id image input item keywords
    location method methods name nb note notes objective output page part participants phone photo present price pros
    ps purpose re read related result results section sent source sources status step subject summary table time tip
    title to topic total type update url venue warning watch
"""
_IS_PARTICLE, _IS_FIELD = frozenset(_PARTICLES.split()).__contains__, frozenset(_FIELDS.split()).__contains__
_FINISHED = re.compile(r"[.!?…。！？—–\])\"”]$")
_SPEECH = re.compile(r"[?？]|\b(?:I|[Ww]e|[Yy]ou)\b")


@dataclass(frozen=True)
class Turns:
    """Both are empty for a text that is no transcript."""

    labels: Spans  # from the start of a turn's line to the end of its colon
    names: list[str]

    def label_at(self, position: int) -> int | None:
        """The end of the label that begins here, if one does."""
        index = self._index(position)
        return self.labels[index][1] if index >= 0 and self.labels[index][0] == position else None

    def __contains__(self, position: object) -> bool:
        return isinstance(position, int) and self.label_at(position) is not None

    def speaker_at(self, position: int) -> str | None:
        return None if (index := self._index(position)) < 0 else self.names[index]

    def _index(self, position: int) -> int:
        return bisect_right(self.labels, position, key=lambda label: label[0]) - 1 if self.names else -1


def speakers_of(text: str, spans: Iterable[Sequence[int]]) -> list[str | None]:
    """Who speaks each of a text's sentences: None before the first turn, and for all if it is no transcript."""
    turns = turns_of(text)
    return [turns.speaker_at(start) for start, _ in spans]


def turns_of(text: str) -> Turns:
    """A text is a transcript if several people speak, and most turns are by those who speak more than once.

    A short exchange in which nobody does is one too, if all its lines are turns and it reads like speech.
    """
    turns, nothing = Turns(Spans(), []), Turns(Spans(), [])
    if ":" not in text and "：" not in text:
        return nothing
    counts = Counter(name for _, name, _ in _labels(text))
    if len(counts) < 2:
        return nothing
    for label, name, plausible in _labels(text):
        if plausible or counts[name] > 1:
            turns.labels.append(label)
            turns.names.append(sys.intern(name))
    if len(set(turns.names)) < 2 or len(text) > LONGEST_MEAN_TURN * len(turns.names):
        return nothing
    if 2 * sum(counts[name] > 1 for name in turns.names) > len(turns.names) and 2 * turns.labels[0][0] < len(text):
        return turns
    return turns if sum(1 for _ in lines(text)) == len(turns.names) and _SPEECH.search(text) else nothing


def _labels(text: str) -> Iterator[tuple[Range, str, bool]]:
    """Each label, its name, and whether it is plausible even if that name comes only once."""
    last_end, was_label = 0, True
    for start, end in lines(text):
        label = _LABEL.match(text, start, min(end, start + LONGEST_LABEL))
        name = label and _name(label)
        if label and name:
            # Wrapping can bring any word with a colon to the start of a line.
            anew = was_label or _FINISHED.match(text, last_end - 1, last_end) or not is_next_line(text, last_end, start)
            yield label.span(), name, bool(anew) and not name[0].islower()
        last_end, was_label = end, bool(name)


def _name(label: re.Match[str]) -> str | None:
    first, *others = words = label["name"].rstrip("_").split()
    if len(words) > MOST_WORDS or (_IS_FIELD(first.lower().rstrip(".")) and not any(map(str.istitle, others))):
        return None
    prose = [word for word in (*others, *(label["role"] or ",")[1:].split()) if word.islower()]
    return None if (others and first.islower()) or not all(map(_IS_PARTICLE, prose)) else " ".join(words)
