"""How long a summary may be, how a prompt asks for that, and what is kept of a text that runs over."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple
from unicodedata import category

from faithsum_fast.text.endings import whole_sentences
from faithsum_fast.text.sentences import Range, Splitter

ARTICLE_WORDS = 2000  # a longer document gets a longer summary, and is read in sections
ARTICLE_SENTENCES = 3
MOST_SENTENCES = 12  # of a summary whose length nobody set
SENTENCE_WORDS = 30  # about what a summary's sentence has
LEAST_SENTENCE_WORDS = 6  # with fewer words left, no further sentence is begun
BULLET = "- "

_NUMBERS = "one two three four five six seven eight nine ten eleven twelve"
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: two characters count as a word
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_FILLERS = frozenset({"a", "an", "the", "also"})
_MARKER = re.compile(r"[-*•]\s+|(\d{1,2})[.)]\s+")
_ABOUT_ITSELF = r"summary|highlights|(?:key|main|bullet|important) (?:points?|sentences|facts)|摘要|要約"
_LABEL = re.compile(rf"[#*_\s]*(?:answer|{_ABOUT_ITSELF})[*_]*(?:[:：]|$)[*_]*\s*", re.I)
_PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|of course)(?:[!.]|,(?= here))\s*)?"
    rf"(?:here(?: is| are|['’]s)\b[^:.\n]*(?:{_ABOUT_ITSELF}|sentence)[^:.\n]*[:.](?:\s+|$))?",
    re.I,
)
_AGENCY = r"\((?:AFP|AP|CNN|Reuters)\)"
_DATELINE = re.compile(rf"(?:{_AGENCY} |(?:[A-Z][\w.,' ]{{0,30}})?{_AGENCY}(?:\s*[-–—]+\s*)?)(?=[A-Z0-9\"“])")
# A whole line: a heading, or one that announces the summary.
_NO_SENTENCE = re.compile(rf"#+ .*|\*\*[^*]*[^*.!?]\*\*|.*(?:{_ABOUT_ITSELF}).*[:：][*_]*", re.I)


def count_words(text: str, enough: int | None = None) -> int:
    return sum(1 for _ in islice(_WORD.finditer(text), enough))


def repeats(sentence: str, earlier: Sequence[str]) -> bool:
    """Whether it is an earlier sentence, or most of one from its start. One other word may make another fact."""
    own = _words(sentence)
    return any(theirs[: len(own)] == own and 2 * len(own) >= len(theirs) for theirs in map(_words, earlier))


def _words(text: str) -> list[str]:
    words = ("".join(each for each in word if category(each)[0] in "LMN") for word in text.casefold().split())
    return [word for word in words if word and word not in _FILLERS]


def default_sentences(document: str, members: int = 1) -> int:
    """Three for an article, two more each time that the text doubles, and one at least for each of its documents."""
    doublings = math.log2(max(1, count_words(document, 32 * ARTICLE_WORDS) / ARTICLE_WORDS))
    return min(MOST_SENTENCES, max(members, ARTICLE_SENTENCES + math.ceil(2 * doublings)))


class Kept(NamedTuple):
    """What a summary keeps of a generated text."""

    sentences: list[Range]
    full: bool  # nothing that the model might add would be kept
    cut: bool = False  # its only sentence was cut at the limit of words


@dataclass(frozen=True)
class Length:
    """The most sentences and words of a summary, and whether it is a list. None is no limit."""

    sentences: int | None = None
    words: int | None = None
    bullets: bool = False
    enough_words: int | None = None  # two sentences that have so many get no third

    def __bool__(self) -> bool:
        return bool(self.sentences or self.words or self.bullets)

    @property
    def expected_sentences(self) -> int:
        by_words = max(1, self.words // SENTENCE_WORDS) if self.words else None
        return min(filter(None, (self.sentences, by_words)), default=ARTICLE_SENTENCES)

    @property
    def most_tokens(self) -> int | None:
        """More than such a summary needs, unless the model never ends a sentence."""
        limits = (self.sentences and 64 * self.sentences + 32, self.words and 4 * self.words + 32)
        return min(filter(None, limits), default=None)

    def phrase(self, adjective: str = "") -> str:
        """Such as "in three short sentences and at most 50 words"."""
        unit, count = f"{adjective} {'bullet point' if self.bullets else 'sentence'}".strip(), self.sentences
        parts = [f"{_spelled(count)} {unit}{'s' * (count > 1)}"] if count else [f"{unit}s"] * self.bullets
        return "in " + " and ".join(parts + [f"at most {self.words} words"] * bool(self.words))

    @property
    def cut_warning(self) -> str:
        return f"the summary's first sentence was cut at the limit of {self.words} words"

    def keep(self, text: str, splitter: Splitter, finished: bool = True) -> Kept:
        """The first sentences that fit, without a preamble, list markers or repetitions.

        If the text is not `finished`, its last sentence may yet grow, and is kept only for as long as it fits.
        """
        kept: list[Range] = []
        words_left = self.words or math.inf
        for start, end in _sentences(text, splitter):
            size = count_words(text[start:end]) + self.bullets
            if self._is_met(text, kept) or (kept and words_left < max(size, LEAST_SENTENCE_WORDS)):
                return Kept(kept, full=True)
            if size > words_left:
                last = list(_WORD.finditer(text, start, end))[max(0, int(words_left) - self.bullets - 1)]
                return Kept([(start, last.end())], full=True, cut=True)
            is_whole = finished or end < len(text.rstrip())
            if is_whole and repeats(text[start:end], [text[low:high] for low, high in kept]):
                continue
            kept.append((start, end))
            words_left -= size
        ends_line = bool(kept) and "\n" in text[kept[-1][1] :] and bool(whole_sentences(text[slice(*kept[-1])]))
        return Kept(kept, full=ends_line and self._is_met(text, kept))

    def _is_met(self, text: str, kept: Sequence[Range]) -> bool:
        words = sum(count_words(text[start:end]) for start, end in kept)
        return len(kept) == self.sentences or (len(kept) > 1 and words >= (self.enough_words or math.inf))

    def laid_out(self, sentences: Sequence[str]) -> tuple[str, list[Range]]:
        """The summary, and the range of each sentence in it, which includes its bullet."""
        text, spans = "", list[Range]()
        for sentence in sentences:
            if not self.bullets and re.search("[a-z0-9]$", text):  # it was an item of a list
                text, spans[-1] = f"{text}.", (spans[-1][0], len(text) + 1)
            text += ("\n" if self.bullets else " ") if text else ""
            spans.append((len(text), len(text := text + BULLET * self.bullets + sentence)))
        return text, spans


# After two full sentences, a third mostly pads, and takes a third of the time.
ARTICLE = Length(ARTICLE_SENTENCES, enough_words=25)


def _spelled(count: int) -> str:
    return (_NUMBERS.split()[count - 1 :] or [str(count)])[0]


def _sentences(text: str, splitter: Splitter) -> Iterator[Range]:
    """Those that say something: no preamble, heading, label, list marker or dateline."""
    first, items = True, 0
    # Many languages write an ordinal as "1.", so there one number alone makes no list.
    may_count = splitter.language == "en" or "\n2" in text
    for start, end in splitter.spans(text):
        opens_line = first or text[:start].rstrip(" \t").endswith("\n")
        is_line = opens_line and not text[end:].partition("\n")[0].strip()
        if is_line and _NO_SENTENCE.fullmatch(text, start, end):
            continue
        for pattern in (_PREAMBLE,) * first + (_LABEL,) * opens_line:
            start = found.end() if (found := pattern.match(text, start, end)) else start
        marker = _MARKER.match(text, start, end) if opens_line else None
        if marker and (not marker[1] or (may_count and int(marker[1]) == items + 1)):
            start, items = marker.end(), items + bool(marker[1])
        if first and (dateline := _DATELINE.match(text, start, end)):
            start = dateline.end()
        if any(map(str.isalnum, text[start:end])):
            first = False
            yield start, end
