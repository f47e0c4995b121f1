"""Reads the document out of an input row, and turns a row's failure into its result."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from traceback import format_exception_only
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import several
from faithsum_fast.formats.content import FileText, Location
from faithsum_fast.formats.documents import read_path
from faithsum_fast.formats.limits import MOST_CHARACTERS, OVER_THE_LIMIT
from faithsum_fast.formats.objects import as_row, is_one, rows_in
from faithsum_fast.results.columns import Columns, could_be, field_of
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.sentences import SENTENCEX, Document, Splitter
from faithsum_fast.text.speakers import speakers_of

Fill = Callable[[Document, Summary], Recipe[None]]  # fills in the result for a document

UNEXPECTED = "unexpected "  # how the error begins if the fault is not the input's

_log = logging.getLogger("faithsum_fast")


class Unreadable(NamedTuple):
    """Stands in for a row that could not be read, so that its error keeps its place in the output."""

    row: dict[str, Any]
    error: str


def input_of(item: Any) -> dict[str, Any]:
    return item.row if isinstance(item, Unreadable) else as_row(item)


def id_of(item: Any, default: Any, columns: Columns | None = None) -> Any:
    row, columns = input_of(item), {} if isinstance(item, Unreadable) else columns or {}
    name = field_of(row, "id", several.own_columns(row, columns))
    return default if name is None or name == "" else name


def as_one(items: Any, columns: Columns) -> dict[str, Any] | Unreadable:
    """One row that has all of these as its `documents`. Reading stops as soon as the row is bound to fail."""
    documents, characters = list[Any](), 0
    for item in [items] if is_one(items) else rows_in(items):
        if isinstance(item, Unreadable):
            return Unreadable({"documents": [*documents, item.row]}, item.error)
        documents.append(item if isinstance(item, str) else as_row(item))
        characters += several.characters_in(as_row(item), columns)
        if characters > MOST_CHARACTERS:
            raise FaithsumError(several.TOO_MUCH)
    return {"documents": documents}


def result_for(item: Any, default_id: Any, settings: dict[str, Any], fill: Fill) -> Recipe[Summary]:
    """The recipe for one row. Whatever goes wrong in it, or is raised in it by the engine, becomes its `error`."""
    result = Summary(default_id, {}, dict(settings))
    by_line, columns, splitter = settings.get("preset") == "paper", settings.get("columns") or {}, Splitter.of(settings)
    try:
        result.input = input_of(item)
        result.id = id_of(item, default_id, columns)
        if isinstance(item, Unreadable):
            raise FaithsumError(item.error)
        read = _read_one if several.column_in(result.input, columns) is None else _read_several
        document, warnings = read(result, columns, by_line, splitter)
        yield from fill(document, result)
        result.warnings[:0] = warnings
    except Exception as error:
        return Summary(result.id, result.input, result.settings, error=error_text(error))
    return result


def _read_one(result: Summary, columns: Columns, by_line: bool, splitter: Splitter) -> tuple[Document, Sequence[str]]:
    """Sets the result's spans and locations. Returns the document as the model reads it, and its file's warnings."""
    result.input |= _file_read(result.input, columns)
    document = _single_document(result.input, columns, by_line, splitter)
    result.spans, result.locations = [list(span) for span in document.spans], _locations(document)
    return _for_the_model(document, by_line, splitter), _warnings(document)


def _read_several(
    result: Summary, columns: Columns, by_line: bool, splitter: Splitter
) -> tuple[Document, Sequence[str]]:
    """As `_read_one`. It sets the result's `source` too, and puts the text of each file in place of its path."""
    members, documents = _split_members(result.input, columns, by_line, splitter)
    name, titles = several.column_in(result.input, columns), [member.title for member in members]
    given = zip(result.input[name], members, strict=True)
    result.input[name] = [item if isinstance(item, str) else member.row for item, member in given]
    whole = Document.under_headings(titles, documents)
    result.source, result.spans = whole.text, [list(span) for span in whole.spans]
    result.locations, warnings = [], []
    for member, document in zip(members, documents, strict=True):
        own = _locations(document) or [{}] * len(document.spans)
        result.locations += [{"document": member.name} | location for location in own]
        warnings += [f"{member.label}: {warning}" for warning in _warnings(document)]
    return Document.under_headings(titles, [_for_the_model(each, by_line, splitter) for each in documents]), warnings


def _split_members(
    row: Mapping[str, Any], columns: Columns, by_line: bool, splitter: Splitter
) -> tuple[list[several.Member], list[Document]]:
    members, documents, characters = several.members_of(row, columns), [], 0
    for member in members:
        try:
            member.row.update(_file_read(member.row, member.columns))
            documents.append(_single_document(member.row, member.columns, by_line, splitter))
        except FaithsumError as error:
            raise FaithsumError(f"{member.label}: {error}") from error
        characters += len(documents[-1].text)
        if characters > MOST_CHARACTERS:
            raise FaithsumError(several.TOO_MUCH)
    return members, documents


def _for_the_model(document: Document, by_line: bool, splitter: Splitter) -> Document:
    return document.tidied(by_line, splitter) if isinstance(document.text, FileText) else document


def _warnings(document: Document) -> Sequence[str]:
    return document.text.warnings if isinstance(document.text, FileText) else ()


def _file_read(row: Mapping[str, Any], columns: Columns) -> dict[str, FileText]:
    """The file's text, if the row's document is a path."""
    paths = {name: value for name, value in row.items() if isinstance(value, os.PathLike)}
    path = field_of(row, "document", columns) if paths else None
    return {name: read_path(value) for name, value in paths.items() if value is path}


def _locations(document: Document) -> list[Location] | None:
    """Where each sentence begins. None if that is known of none."""
    text = document.text
    in_file = text.location_at if isinstance(text, FileText) and any(text.locations) else None
    if not any(speakers := speakers_of(text, document.spans)) and not in_file:
        return None
    return [
        ({"speaker": name} if name else {}) | (in_file(start) if in_file else {})
        for (start, _), name in zip(document.spans, speakers, strict=True)
    ]


def error_text(error: Exception) -> str:
    """For a result's `error`. An unexpected exception is named by its type, and its traceback is logged."""
    if isinstance(error, FaithsumError):
        return str(error)
    _log.debug("A row failed with an unexpected exception.", exc_info=error)
    return f"{UNEXPECTED}{''.join(format_exception_only(error)).strip()}"


def document_of(
    row: Mapping[str, Any] | Unreadable,
    columns: Columns | None = None,
    by_line: bool = False,
    splitter: Splitter = SENTENCEX,
) -> Document:
    """The text that a result's spans index, and its sentences."""
    if isinstance(row, Unreadable):
        raise FaithsumError(row.error)
    if several.column_in(row, columns or {}) is None:
        return _single_document(row, columns or {}, by_line, splitter)
    members, documents = _split_members(row, columns or {}, by_line, splitter)
    return Document.under_headings([member.title for member in members], documents)


def _single_document(row: Mapping[str, Any], columns: Columns, by_line: bool, splitter: Splitter) -> Document:
    text, sentences = field_of(row, "document", columns), field_of(row, "sentences", columns)
    if text is None and sentences is None:
        if any(could_be("document", name, columns) for name in row):
            raise FaithsumError("the document is empty")
        fields = ", ".join(map(str, row))
        raise FaithsumError(
            f"the row has no `document` or `sentences`; its fields are: {fields} (see --document-column)"
        )
    if isinstance(text, list | tuple) and all(isinstance(sentence, str) for sentence in text):
        if len(row) > 1 and all(isinstance(value, list | tuple) and len(value) == len(text) for value in row.values()):
            raise FaithsumError("this holds a table's columns, not one row: give a list of rows")
        text, sentences = None, text
    if text is not None and not isinstance(text, str):
        raise FaithsumError(f"the document must be text, not {type(text).__name__}")
    if text is None and not (isinstance(sentences, list | tuple) and all(isinstance(s, str) for s in sentences)):
        raise FaithsumError("`sentences` must be a list of texts")
    if (sum(map(len, sentences)) if text is None else len(text)) > MOST_CHARACTERS:
        raise FaithsumError(f"the document {OVER_THE_LIMIT}")
    document = Document.joined(sentences) if text is None else Document.split(text, by_line, splitter)
    if not document.text.replace("\ufeff", "").strip():
        raise FaithsumError("the document is empty")
    return document
