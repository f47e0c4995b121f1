"""Splits text into sentences, and holds a text together with them. docs/sentences.md gives the rules."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate, chain
from typing import Any

from faithsum_fast.text import punkt
from faithsum_fast.text.boundaries import sentences_in
from faithsum_fast.text.hyphens import SOFT_HYPHEN, joins
from faithsum_fast.text.lengths import bounded, grouped
from faithsum_fast.text.spans import Range, Spans, lines
from faithsum_fast.text.speakers import turns_of
from faithsum_fast.text.wrapping import soft_breaks

_MARKER = re.compile(r"[#>*_+•\s-]*(?:\d{1,3}(?:\.\d{1,3})*|[a-z]|[ivx]{2,4}|[IVX]{2,4})[.)][*_]*\s+")  # no initials


@dataclass(frozen=True)
class Splitter:
    """A way to find sentences: the settings `splitter` and `language`."""

    name: str = "sentencex"
    language: str = "en"

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Splitter":
        """A region, as in pt-BR, does not change where sentences end."""
        return cls(settings.get("splitter", cls.name), re.split("[-_]", settings.get("language", "en"))[0].lower())

    def load(self) -> None:
        """Imports its library."""
        if self.name == PUNKT.name:
            punkt.tokenizer()
        else:
            import_module("sentencex")

    def spans(self, text: str) -> Sequence[Range]:
        """The character range of each sentence, without surrounding white space."""
        if self.name == PUNKT.name:
            return punkt.spans(_blanked(text, soft_breaks(text)), keep_numbers=True)
        turns = turns_of(text)
        unwrapped, spans = _blanked(text, soft_breaks(text, turns, any_script=True)), Spans()
        for start, end in lines(unwrapped):
            for sentence in sentences_in(unwrapped, start, end, self.language, turns.label_at(start) or 0):
                for piece in bounded(text, *sentence):
                    spans.append(piece)
        return grouped(spans, turns)

    def unwrapping(self, text: str) -> list[tuple[int, int, str]]:
        """The replacements that join wrapped lines, in order."""
        if self.name == PUNKT.name:
            return [(*span, " ") for span in soft_breaks(text)]
        return list(joins(text, soft_breaks(text, turns_of(text), any_script=True)))


SENTENCEX, PUNKT = Splitter(), Splitter("punkt")
SPLITTERS = (SENTENCEX.name, PUNKT.name)


def split_sentences(text: str, by_line: bool = False, splitter: Splitter = SENTENCEX) -> Sequence[Range]:
    """A line break ends a sentence, unless it only wraps prose.

    `by_line` is the attribution paper's rule: Punkt splits, every line break ends a sentence, and a list item's number
    may be one of its own.
    """
    return punkt.spans(text, keep_numbers=False) if by_line else splitter.spans(text)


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


def _blanked(text: str, ranges: Iterable[Range]) -> str:
    return _edited(text, [(start, end, " " * (end - start)) for start, end in ranges])


def _tidy(text: str) -> str:
    *ended, last = re.split(r"\r\n?|\n", unicodedata.normalize("NFC", text).replace("\xa0", " "))
    return "\n".join([*map(str.rstrip, ended), last])


@dataclass(frozen=True)
class Document:
    """A text and the ranges of its sentences."""

    text: str
    spans: Sequence[Range]
    titles: Sequence[tuple[int, str]] = ()  # if it is several documents: each one's first sentence, and its title or ""

    @classmethod
    def split(cls, text: str, by_line: bool = False, splitter: Splitter = SENTENCEX) -> "Document":
        return cls(text, split_sentences(text, by_line, splitter))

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

    @classmethod
    def under_headings(cls, titles: Sequence[str], documents: Sequence["Document"]) -> "Document":
        """Several as one, each under its title or else its number. A heading gets a line, and is no sentence."""
        pieces, spans, starts, length = list[str](), Spans(), [], 0
        for number, (title, document) in enumerate(zip(titles, documents, strict=True), 1):
            pieces += ["\n\n" * (number > 1) + (title or f"Document {number}") + "\n", document.text]
            length += len(pieces[-2])
            starts.append((len(spans), title))
            for start, end in document.spans:
                spans.append((length + start, length + end))
            length += len(document.text)
        return cls("".join(pieces), spans, starts)

    def part(self, first: int, end: int) -> "Document":
        """These sentences and what lies between them, under the title of the document in which they begin."""
        before = bisect_right(self.titles, first, key=lambda entry: entry[0])
        heading = f"{title}\n" if before and (title := self.titles[before - 1][1]) else ""
        spans = self.spans[first:end]
        text, shift = heading + self.text[spans[0][0] : spans[-1][1]], spans[0][0] - len(heading)
        return Document(text, [(start - shift, stop - shift) for start, stop in spans])

    def opening(self, characters: int) -> "Document":
        """So many characters from its first sentence on. The last sentence may be cut."""
        shift = self.spans[0][0]
        kept = self.spans[: bisect_right(self.spans, shift + characters - 1, key=lambda span: span[0])]
        spans = [(start - shift, min(end - shift, characters)) for start, end in kept]
        return Document(self.text[shift : shift + characters], spans)

    def tidied(self, by_line: bool, splitter: Splitter = SENTENCEX) -> "Document":
        """The same sentences, free of how a file was saved. Unless `by_line`, wrapped lines are joined."""
        document = self if by_line else self._replacing(splitter.unwrapping(self.text))
        pairs = ((document.separator(index), sentence) for index, sentence in enumerate(document.sentences))
        pieces = list(map(_tidy, chain(*pairs)))[1:]
        if not by_line and splitter.name != PUNKT.name:
            pieces = [piece.replace(SOFT_HYPHEN, "") or piece for piece in pieces]  # no sentence may become empty
        bounds = list(accumulate(map(len, pieces), initial=0))
        return Document("".join(pieces), Spans(zip(bounds[:-1:2], bounds[1::2], strict=True)))

    def _replacing(self, edits: Sequence[tuple[int, int, str]]) -> "Document":
        """No sentence may start or end inside an edit."""
        if not edits:
            return self
        ends = [end for _, end, _ in edits]
        shifts = list(accumulate((end - start - len(new) for start, end, new in edits), initial=0))
        spans = Spans((a - shifts[bisect_right(ends, a)], b - shifts[bisect_right(ends, b)]) for a, b in self.spans)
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
