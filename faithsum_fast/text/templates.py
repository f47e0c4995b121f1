"""A user's own prompt, with places for the document, its key sentences and a question."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from faithsum_fast.errors import FaithsumError
from faithsum_fast.text.prompts import Message, Style, numbered

DOCUMENT, KEY_SENTENCES, QUESTION = NAMES = "document", "key_sentences", "question"
_PLACEHOLDER = re.compile(r"\{\{([\w-]+)\}\}|\{\s*([^\W\d][\w-]*)\s*\}")  # other braces, as in JSON, are text


@dataclass(frozen=True)
class Template:
    """It is filled in one pass, so braces in a document or a question stay as they are."""

    text: str
    question: str | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def _names(self) -> list[str]:
        return [found[2] for found in _PLACEHOLDER.finditer(self.text) if found[2]]

    def check(self, option: str, allowed: Collection[str] = NAMES) -> None:
        for name in self._names:
            if name not in allowed:
                known = ", ".join(f"{{{each}}}" for each in allowed)
                raise FaithsumError(f"{option} has {{{name}}}, but takes only {known}. As text it is {{{{{name}}}}}")
            if name != QUESTION and self._names.count(name) > 1:
                raise FaithsumError(f"{option} has {{{name}}} more than once, so a citation would have no one place")

    def filled(self, document: str = "", points: Sequence[str] = ()) -> Message:
        message, done = Message(""), 0
        for found in _PLACEHOLDER.finditer(self.text):
            text, done = message.text + self.text[done : found.start()], found.end()
            if found[2] == DOCUMENT:
                message = message._replace(text=text + document, document_start=len(text))
            elif found[2] == KEY_SENTENCES:
                message = numbered(text, points)._replace(document_start=message.document_start)
            else:
                message = message._replace(text=text + (f"{{{found[1]}}}" if found[1] else self.question or ""))
        return message._replace(text=message.text + self.text[done:])


@dataclass(frozen=True)
class TemplateStyle(Style):
    """The paper's layouts, with a template in place of the instruction and the document."""

    template: Template

    def base_message(self, document: str) -> Message:
        return self.template.filled(document)

    def without_document(self) -> Message:
        return Message(self.template.filled().text)
