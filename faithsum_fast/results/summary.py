"""The result for one document."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from faithsum_fast.results.columns import field_of

FORMAT = 1  # of a result row; see docs/results.md
SUPPORTED = 0.5  # and over
_QUESTION = re.compile(r"(?<!\{)\{\s*question\s*\}|\{\s*question\s*\}(?!\})")  # in a template; doubled braces are text


@dataclass
class Summary:
    """A field that does not apply to the method is None. Offsets count characters of the original text."""

    id: Any
    input: dict[str, Any] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    summary: str | None = None
    token_ids: list[int] | None = field(default=None, repr=False)
    logprobs: list[float] | None = field(default=None, repr=False, kw_only=True)
    finish_reason: str | None = None
    draft: str | None = None
    source: str | None = field(default=None, repr=False, kw_only=True)
    spans: list[list[int]] | None = field(default=None, repr=False)
    locations: list[dict[str, Any]] | None = field(default=None, repr=False, kw_only=True)
    scores: list[float] | None = field(default=None, repr=False)
    key_sentences: list[int] | None = None
    copy_gates: list[float] | None = field(default=None, repr=False)
    quotes: list[dict[str, Any]] | None = None
    citations: list[dict[str, Any]] | None = None
    parts: list[dict[str, Any]] | None = field(default=None, repr=False)
    prompts: dict[str, str] | None = field(default=None, repr=False)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def __str__(self) -> str:
        return self.summary or ""

    def _repr_html_(self) -> str:
        from faithsum_fast.results.page import fragment  # which imports this module

        return fragment(self)

    def sentence(self, index: int) -> str:
        """The source sentence that `key_sentences` or a citation's `sources` refers to."""
        start, end = (self.spans or [])[index]
        return source_of(self)[start:end]

    def to_dict(self) -> dict[str, Any]:
        """The row that `-o` writes."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {"format": FORMAT} | {name: value for name, value in values if value is not None or name == "error"}


def source_of(result: Summary) -> str:
    """The text that its spans index."""
    if result.source is not None:
        return result.source
    document = field_of(result.input, "document", result.settings.get("columns"))
    document = field_of(result.input, "sentences") if document is None else document
    return document if isinstance(document, str) else " ".join(document)


def question_of(result: Summary) -> str | None:
    """The question that it answers, if any: the call's, or else its row's."""
    question = result.settings.get("question")
    if question is None and result.error is None and reads_questions(result.settings):
        question = field_of(result.input, "question", result.settings.get("columns"))
    return question if isinstance(question, str) and question.strip() else None


def reads_questions(settings: Mapping[str, Any]) -> bool:
    """Whether recorded settings have a place for a question. With any others, a row's `question` is only kept."""
    templates = (settings.get(name) or "" for name in ("prompt", "negative_prompt", "system"))
    in_prose = settings.get("style") == "prose" and not settings.get("prompt")
    return in_prose or any(map(_QUESTION.search, templates))
