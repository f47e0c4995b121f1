"""The wording of the prompts. Text is joined, never formatted, so braces in a document stay as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from faithsum_fast.text.limits import Length
from faithsum_fast.text.sentences import Range

_FOCUS = "You should pay attention to the following main points:"
_FACTS = "Give only the most important facts, with their names and numbers."
_KEY_POINTS = "Key points: "


class Message(NamedTuple):
    """A prompt's text, and where the source stands in it."""

    text: str
    document_start: int | None = None
    points: Sequence[Range] = ()


def about(document: str, request: str) -> Message:
    """The request comes last, so all requests about one document share its cache."""
    return Message(f"{document}\n\n{request}", 0)


def numbered(opening: str, points: Sequence[str]) -> Message:
    """Each point has a line, the last of which also ends in a line break."""
    text, spans = opening, []
    for number, point in enumerate(points, 1):
        text += f"{number}. {point}\n"
        spans.append((len(text) - 1 - len(point), len(text) - 1))
    return Message(text, None, spans)


@dataclass(frozen=True)
class Style:
    """The paper's layouts: the instruction, the document, and key sentences as a numbered list."""

    instruction: str
    points_instruction: str  # for key sentences with no document
    length: str  # how the extraction prompt asks for the summary's length

    def instructed(self, instruction: str) -> "Style":
        return replace(self, instruction=instruction, points_instruction=instruction)

    def asking_for(self, length: Length) -> "Style":
        return _sized(f" {length.phrase()}")

    def base_message(self, document: str) -> Message:
        return Message(f"{self.instruction}\n{document}", len(self.instruction) + 1)

    def base(self, document: str) -> str:
        return self.base_message(document).text

    def without_document(self) -> Message:
        sentence = f"{self.instruction[:-1]}." if self.instruction.endswith(":") else self.instruction
        return Message(f"{sentence}\nSummary:")

    def focus_after(self, document: str, points: Sequence[str]) -> Message:
        base = self.base_message(document)
        return numbered(f"{base.text}\n{_FOCUS}\n", points)._replace(document_start=base.document_start)

    def focus_before(self, document: str, points: Sequence[str]) -> Message:
        return _joined(numbered(f"{_FOCUS}\n", points), "\n", self.base_message(document))

    def points_only(self, points: Sequence[str]) -> Message:
        return numbered(f"{self.points_instruction}\n", points)

    def extraction(self, document: str, count: int) -> str:
        return (
            f"Extract a list of {count} sentences from the input document and then generate a summary{self.length} "
            f"only based on the extracted facts: {document}\n\nHere is the output format.\n"
            "Key Sentences:\n1. sentence1, 2. sentence2, ...\nSummary:\n[summary]\n"
        )


@dataclass(frozen=True)
class Prose(Style):
    """The document, key sentences as a paragraph, and the instruction last. A small model echoes a numbered list."""

    @classmethod
    def saying(cls, instruction: str, length: str = "") -> "Prose":
        return cls(instruction, instruction, length)

    def asking_for(self, length: Length) -> "Prose":
        # A small model told only the number of sentences makes each as long as it likes.
        words = "" if length.words else f", about {5 + 15 * length.expected_sentences} words in all"
        request = f"Write a summary of the text above {length.phrase('short')}{words}. {_FACTS}"
        return Prose.saying(request, f" {length.phrase()}")

    def base_message(self, document: str) -> Message:
        return about(document, self.instruction)

    def without_document(self) -> Message:
        return Message(self.instruction)

    def focus_after(self, document: str, points: Sequence[str]) -> Message:
        return self._asked(_paragraph(about(document, _KEY_POINTS), points))

    def focus_before(self, document: str, points: Sequence[str]) -> Message:
        return _joined(_paragraph(Message(_KEY_POINTS), points), "\n\n", self.base_message(document))

    def points_only(self, points: Sequence[str]) -> Message:
        return self._asked(_paragraph(Message(""), points))

    def _asked(self, message: Message) -> Message:
        return message._replace(text=about(message.text, self.instruction).text)


def _paragraph(opening: Message, points: Sequence[str]) -> Message:
    spans, start = [], len(opening.text)
    for point in points:
        spans.append((start, start + len(point)))
        start += len(point) + 1
    return Message(opening.text + " ".join(points), opening.document_start, spans)


def _joined(focus: Message, gap: str, base: Message) -> Message:
    return Message(focus.text + gap + base.text, len(focus.text + gap) + (base.document_start or 0), focus.points)


def _sized(length: str) -> Style:
    return Style(f"Summarise the document below{length}:", f"Summarise the following points{length}:", length)


STYLES = {
    "prose": Prose.saying("").asking_for(Length(3)),
    "brief": _sized(" in two or three sentences"),
    "xsum": _sized(" in one sentence"),
    "ccsum": _sized(" in one sentence or two sentences"),
    "cnndm": Style("Summarise the document below:", "Summarise the following points by sentences:", ""),
}
