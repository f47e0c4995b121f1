"""Splits text into sentences with NLTK's Punkt algorithm and our own word lists, so nothing is downloaded."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain
from typing import Any

from faithsum_fast.text.punkt import punkt
from faithsum_fast.text.wrapping import soft_breaks

Range = tuple[int, int]  # start and end, the end exclusive

_ABBREVIATIONS = """
    mr mrs ms dr prof sr jr st rev fr hon gov sen rep pres gen col lt maj capt cmdr adm sgt cpl pvt det insp supt
    jan feb aug sept sep oct nov dec inc corp co ltd bros dept univ ave blvd mt ft vs v e.g i.e cf approx
    u.s u.k u.n u.s.a d.c l.a n.y n.j a.m p.m ph.d p.l u.s.c h.r calif fla
"""
# After an abbreviation or an initial, these words, capitalised, begin a new sentence.
_SENTENCE_STARTERS = """
    the he she it they we but however in this that there these those his her their when while if some many
"""
# Such as 1. or 2.3. or iv., with any Markdown around it. Punkt takes its dot for a sentence's end.
_ITEM_NUMBER = re.compile(r"[#>*_+•\s-]*(?:\d{1,3}(?:\.\d{1,3})*|[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})\.[*_]*")
_MARKER = re.compile(r"[#>*_+•\s-]*(?:\d{1,3}(?:\.\d{1,3})*|[a-z]|[ivx]{2,4}|[IVX]{2,4})[.)][*_]*\s+")  # no initials


@cache
def splitter() -> Any:
    module = punkt()
    parameters = module.PunktParameters()
    parameters.abbrev_types, parameters.sent_starters = set(_ABBREVIATIONS.split()), set(_SENTENCE_STARTERS.split())
    return module.PunktSentenceTokenizer(parameters)


def split_sentences(text: str, by_line: bool = False) -> list[Range]:
    """The character range of each sentence, without surrounding white space.

    A line break ends one, unless it only wraps prose. With `by_line`, the attribution paper's rule, it always does,
    and a list item's number may be a sentence of its own.
    """
    spans: list[Range] = []
    line_start = 0
    if not by_line:
        text = _edited(text, [(start, end, " " * (end - start)) for start, end in soft_breaks(text)])
    for line in text.splitlines(keepends=True):
        # Punkt misses sentence ends among no-break and other Unicode spaces.
        for start, end in splitter().span_tokenize(re.sub(r"\s", " ", line)):
            sentence = line[start:end]
            if stripped := sentence.strip():
                first = line_start + start + len(sentence) - len(sentence.lstrip())
                last = first + len(stripped)
                if not by_line and spans and spans[-1][0] >= line_start and _ITEM_NUMBER.fullmatch(text, *spans[-1]):
                    first = spans.pop()[0]
                spans.append((first, last))
        line_start += len(line)
    return spans


def after_marker(sentence: str) -> int:
    """Where a sentence starts, after its number in a list."""
    marker = _MARKER.match(sentence)
    return marker.end() if marker else 0


def _edited(text: str, edits: Sequence[tuple[int, int, str]]) -> str:
    """With these ranges, which are in order, replaced."""
    ends = [0, *(end for _, end, _ in edits)]
    return (
        "".join(text[done:start] + new for done, (start, _, new) in zip(ends, edits, strict=False)) + text[ends[-1] :]
    )


def _tidy(text: str) -> str:
    *ended, last = re.split(r"\r\n?|\n", unicodedata.normalize("NFC", text).replace("\xa0", " "))
    return "\n".join([*map(str.rstrip, ended), last])


@dataclass(frozen=True)
class Document:
    """A text and the ranges of its sentences."""

    text: str
    spans: Sequence[Range]

    @classmethod
    def split(cls, text: str, by_line: bool = False) -> "Document":
        return cls(text, split_sentences(text, by_line))

    @classmethod
    def joined(cls, sentences: Sequence[str]) -> "Document":
        spans, start = [], 0
        for sentence in sentences:
            spans.append((start, start + len(sentence)))
            start += len(sentence) + 1
        return cls(" ".join(sentences), spans)

    @classmethod
    def in_paragraphs(cls, paragraphs: Sequence[Sequence[str]]) -> "Document":
        """Each is some sentences, and gets a line."""
        return cls("\n".join(map(" ".join, paragraphs)), cls.joined(list(chain(*paragraphs))).spans)

    def part(self, first: int, end: int) -> "Document":
        """These sentences and what lies between them."""
        shift, spans = self.spans[first][0], self.spans[first:end]
        return Document(self.text[shift : spans[-1][1]], [(start - shift, stop - shift) for start, stop in spans])

    def tidied(self, by_line: bool) -> "Document":
        """The same sentences, free of how a file was saved. Unless `by_line`, a line end that only wraps is a space."""
        document = self if by_line else self._replacing([(*span, " ") for span in soft_breaks(self.text)])
        pairs = ((document.separator(index), sentence) for index, sentence in enumerate(document.sentences))
        pieces = list(map(_tidy, chain(*pairs)))[1:]
        bounds = list(accumulate(map(len, pieces), initial=0))
        return Document("".join(pieces), list(zip(bounds[:-1:2], bounds[1::2], strict=True)))

    def _replacing(self, edits: Sequence[tuple[int, int, str]]) -> "Document":
        """No sentence may start or end inside an edit."""
        ends = [end for _, end, _ in edits]
        shifts = list(accumulate((end - start - len(new) for start, end, new in edits), initial=0))
        spans = [(a - shifts[bisect_right(ends, a)], b - shifts[bisect_right(ends, b)]) for a, b in self.spans]
        return Document(_edited(self.text, edits), spans)

    def sentence(self, index: int) -> str:
        start, end = self.spans[index]
        return self.text[start:end]

    def separator(self, index: int) -> str:
        """The text between this sentence and the one before."""
        return self.text[self.spans[index - 1][1] if index else 0 : self.spans[index][0]]

    @property
    def sentences(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def keeping(self, mask: Sequence[bool]) -> str:
        """The kept sentences, each but the first after its own separator."""
        kept = [index for index, keep in enumerate(mask) if keep]
        return "".join((self.separator(i) if n else "") + self.sentence(i) for n, i in enumerate(kept))

    def masking(self, hidden: Sequence[str]) -> str:
        """The text with every sentence that equals one of `hidden` replaced by [MASK]."""
        shown = ("[MASK]" if sentence in hidden else sentence for sentence in self.sentences)
        return "".join(self.separator(index) + sentence for index, sentence in enumerate(shown))
