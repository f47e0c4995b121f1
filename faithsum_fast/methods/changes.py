"""The settings that depend on the document."""

from dataclasses import replace
from typing import NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.coverage import members_of
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.columns import field_of
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.limits import ARTICLE_SENTENCES, default_sentences
from faithsum_fast.text.questions import answer_sentences
from faithsum_fast.text.sentences import Document


class Changes(NamedTuple):
    key_sentences: int
    max_sentences: int | None
    question: str | None

    @classmethod
    def of(cls, settings: Settings, most_keys: int, document: Document, result: Summary) -> "Changes":
        # Room is kept in a prompt for every key sentence, so a document asks for no more of them than it has.
        keys = min(most_keys, max(len(document.spans), Settings.key_sentences))
        question, sentences = settings.question or _question(settings, result), settings.max_sentences
        if settings.sizes_itself and sentences is None and settings.max_words is None:
            sentences = (
                answer_sentences(question) if question else default_sentences(document.text, len(members_of(result)))
            )
            if sentences == ARTICLE_SENTENCES and not (question or settings.bullets):
                sentences = None  # which leaves `Settings.length` at an article's
        return cls(keys, sentences, question)

    def applied_to(self, settings: Settings) -> Settings:
        own = replace(settings, **self._asdict())
        if settings.max_new_tokens != settings.default_new_tokens:
            return own
        # Slots are reserved for every new token, so by default a short summary asks for no more than it can use.
        return replace(own, max_new_tokens=max(own.length.most_tokens or own.max_new_tokens, own.min_new_tokens))


def _question(settings: Settings, result: Summary) -> str | None:
    """The row's own. A style that has no place for one leaves it alone, unless its column was named."""
    columns = result.settings.get("columns") or {}
    question = field_of(result.input, "question", columns) if settings.takes_question or "question" in columns else None
    if question is not None and not isinstance(question, str):
        raise FaithsumError(f"the question must be text, not {type(question).__name__}")
    if settings.needs_question and not (question and question.strip()):
        raise FaithsumError("the prompt has {question}, but the row has no `question`, and none was given")
    return question.strip() or None if question else None
