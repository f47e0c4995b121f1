"""Chooses a statement's evidence, and words it so that it can be read apart from its document."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

from faithsum_fast.checking.words import stems_of
from faithsum_fast.text.overlap import Overlap, ranked
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.speakers import turns_of

LOOK_BACK = 3  # sentences, for one that a pronoun can refer to
ALIKE = 0.25  # the worth of a word that is already covered

_LEANS = re.compile(r"\b(?:he|she|his|her|him|they|their|them)\b|^\W*(?:it|its|this|that|these|those|both)\b", re.I)
_REPLY = re.compile(r"(?:yes|yeah|yep|no|sure|ok|okay|fine|agreed|absolutely|of course|will do|i will|i can)\b", re.I)
_ROLE = re.compile(r"\s*(?:,[^:(\d]+|\([^\W\d][^:]*\))")


class Premises:
    """A document, indexed once for all its claims."""

    def __init__(self, document: Document) -> None:
        self.speakers: list[str | None] = []
        self._sentences: list[str] = []  # without their speakers' labels
        self._passages: list[str] = []  # with who said them
        self._firsts: set[int] = set()  # the sentences that open a document, of which there may be several
        for member in _members(document):
            self._firsts.add(len(self._sentences))
            for name, label, sentence in _spoken(member):
                self.speakers.append(name)
                self._sentences.append(sentence)
                verb = "asked" if sentence.endswith("?") else "said"
                self._passages.append(f'{label} {verb}: "{sentence}"' if label else sentence)
        self.stems = [set(stems_of(passage)) for passage in self._passages]
        self.overlap = Overlap([" ".join(stems) for stems in self.stems])

    def evidence(self, statement: str, count: int, cited: Sequence[int] = ()) -> list[int]:
        """The cited sentences, then those with most of the words that are still not covered, then the most alike."""
        chosen, stems = list(cited), set(stems_of(statement))
        alike = self.overlap.scores(stems)
        while len(chosen) < min(count, len(self.stems)):
            new = self.overlap.scores(stems.difference(*(self.stems[index] for index in chosen)))
            gains = [gain + ALIKE * score for gain, score in zip(new, alike, strict=True)]
            chosen.append(next(index for index in ranked(gains) if index not in chosen))
        return chosen

    def with_context(self, evidence: Iterable[int]) -> list[int]:
        """Each sentence, followed by what its pronouns need, and by the yes or no that answers it."""
        wanted = (each for index in evidence for each in (index, self._antecedent(index), self.reply_to(index)))
        return [index for index in dict.fromkeys(wanted) if index is not None]

    def text(self, evidence: Collection[int]) -> str:
        return " ".join(self._passages[index] for index in sorted(evidence))

    def reply_to(self, index: int) -> int | None:
        following = index + 1
        if following == len(self.speakers) or following in self._firsts or not self._sentences[index].endswith("?"):
            return None
        by_another = self.speakers[following] != self.speakers[index]
        return following if by_another and _REPLY.match(self._sentences[following]) else None

    def _antecedent(self, index: int) -> int | None:
        """The nearest sentence before it that has no such pronoun itself, or else the one before."""
        if index in self._firsts or not _LEANS.search(self._sentences[index]):
            return None
        for earlier in range(index - 1, index - 1 - LOOK_BACK, -1):
            if not _LEANS.search(self._sentences[earlier]):
                return earlier
            if earlier in self._firsts:
                break
        return index - 1


def _members(document: Document) -> Iterator[Document]:
    """Documents that were taken together have headings between them, which are no sentences."""
    count = len(document.spans)
    starts = [index for index in range(1, count) if any(map(str.isalnum, document.separator(index)))]
    if not starts:
        yield document
        return
    for first, end in pairwise([0, *starts, count]):
        yield document.part(first, end)


def _spoken(document: Document) -> Iterator[tuple[str | None, str, str]]:
    """For each sentence its speaker's name, that name with any role that the turn gives, and its words."""
    turns, turn, text = turns_of(document.text), -1, document.text
    for start, end in document.spans:
        while turn + 1 < len(turns.names) and turns.labels[turn + 1][0] <= start:
            turn += 1
        if turn < 0:
            yield None, "", text[start:end]
            continue
        name, (low, high) = turns.names[turn], turns.labels[turn]
        role = _ROLE.match(text[low:high].partition(name)[2])
        yield name, name + (role[0].rstrip(" *_") if role else ""), text[max(start, high) : end].strip()
