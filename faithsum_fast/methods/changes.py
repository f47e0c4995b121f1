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

CHARACTERS_A_TOKEN = 4
LEAST_SENTENCE_TOKENS = 20  # the default length leaves room for `min_new_tokens` in sentences of this size


class Changes(NamedTuple):
    key_sentences: int
    max_sentences: int | None
    question: str | None

    @classmethod
    def of(cls, settings: Settings, context: int, document: Document, result: Summary) -> "Changes":
        # Room is kept in a prompt for every key sentence, so a document asks for no more of them than it has.
        keys = min(settings.key_sentences, context, max(len(document.spans), Settings.key_sentences))
        question = settings.question or _question(settings, result)
        if not settings.sizes_itself or settings.max_sentences or settings.max_words:
            return cls(keys, settings.max_sentences, question)
        read = document.text if settings.long == "chunk" else document.text[: CHARACTERS_A_TOKEN * context]
        sentences = answer_sentences(question) if question else default_sentences(read, len(members_of(result)))
        for_minimum = -(-settings.min_new_tokens // LEAST_SENTENCE_TOKENS)
        if sentences == ARTICLE_SENTENCES and for_minimum < sentences and not (question or settings.bullets):
            return cls(keys, None, None)  # which leaves `Settings.length` at an article's
        return cls(keys, max(sentences, for_minimum), question)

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
    if not isinstance(question, str | None):
        if "question" in columns and question == question:  # NaN is a table's empty cell
            raise FaithsumError(f"the question must be text, not {type(question).__name__}")
        question = None  # a column of that name which means something else
    if settings.needs_question and not (question and question.strip()):
        raise FaithsumError("the prompt has {question}, but the row has no `question`, and none was given")
    return question.strip() or None if question else None
