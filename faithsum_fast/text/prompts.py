"""The wording of the prompts. Text is joined, never formatted, so braces in a document stay as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Style:
    instruction: str
    points_instruction: str  # for key sentences with no document
    length: str  # how the extraction prompt asks for the summary's length

    def instructed(self, instruction: str) -> "Style":
        return replace(self, instruction=instruction, points_instruction=instruction)

    @property
    def document_start(self) -> int:
        """Where the document begins in `base`."""
        return len(self.instruction) + 1

    def base(self, document: str) -> str:
        return f"{self.instruction}\n{document}"

    def without_document(self) -> str:
        sentence = f"{self.instruction[:-1]}." if self.instruction.endswith(":") else self.instruction
        return f"{sentence}\nSummary:"

    def focus_after(self, document: str, points: Sequence[str]) -> str:
        return f"{self.base(document)}\n{_focus(points)}"

    def focus_before(self, document: str, points: Sequence[str]) -> str:
        return f"{_focus(points)}\n{self.base(document)}"

    def points_only(self, points: Sequence[str]) -> str:
        return f"{self.points_instruction}\n{_numbered(points)}"

    def extraction(self, document: str, count: int) -> str:
        return (
            f"Extract a list of {count} sentences from the input document and then generate a summary{self.length} "
            f"only based on the extracted facts: {document}\n\nHere is the output format.\n"
            "Key Sentences:\n1. sentence1, 2. sentence2, ...\nSummary:\n[summary]\n"
        )


def _sized(length: str) -> Style:
    return Style(f"Summarise the document below{length}:", f"Summarise the following points{length}:", length)


STYLES = {
    "brief": _sized(" in two or three sentences"),
    "xsum": _sized(" in one sentence"),
    "ccsum": _sized(" in one sentence or two sentences"),
    "cnndm": Style("Summarise the document below:", "Summarise the following points by sentences:", ""),
}


def _numbered(points: Sequence[str]) -> str:
    return "".join(f"{number}. {point}\n" for number, point in enumerate(points, 1))


def _focus(points: Sequence[str]) -> str:
    return f"You should pay attention to the following main points:\n{_numbered(points)}"
