"""Reads the document out of an input row, and turns a row's failure into its result."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.sentences import Document


class FileText(str):
    """A text file's content. Its line ends are only how it was saved, so the model reads them all as \\n."""


class Unreadable(NamedTuple):
    """Stands in for a row that could not be read, so that its error keeps its place in the output."""

    row: dict[str, Any]
    error: str


def result_for(
    item: Any, default_id: Any, settings: dict[str, Any], fill: Callable[[Document, Summary], Recipe[None]]
) -> Recipe[Summary]:
    row = item.row if isinstance(item, Unreadable) else dict(item) if isinstance(item, Mapping) else {"document": item}
    name = default_id if row.get("id") is None else row["id"]
    result = Summary(name, row, dict(settings))
    try:
        document = document_of(item if isinstance(item, Unreadable) else row)
        result.spans = [list(span) for span in document.spans]
        if isinstance(document.text, FileText) and "\r" in document.text:
            document = Document.split(re.sub("\r\n?", "\n", document.text))  # the same sentences
        yield from fill(document, result)
    except FaithsumError as error:
        return Summary(name, row, result.settings, error=str(error))
    return result


def document_of(row: Mapping[str, Any] | Unreadable) -> Document:
    if isinstance(row, Unreadable):
        raise FaithsumError(row.error)
    text, sentences = row.get("document"), row.get("sentences")
    if text is None and sentences is None:
        raise FaithsumError(f"the row has no `document` or `sentences`; its fields are: {', '.join(map(str, row))}")
    if text is not None and not isinstance(text, str):
        raise FaithsumError(f"the document must be text, not {type(text).__name__}")
    if text is None and not (isinstance(sentences, list | tuple) and all(isinstance(s, str) for s in sentences)):
        raise FaithsumError("`sentences` must be a list of texts")
    document = Document.joined(row["sentences"]) if text is None else Document.split(text)
    if not document.text.replace("\ufeff", "").strip():
        raise FaithsumError("the document is empty")
    return document
