"""Answers `/v1/summarize` and `/v1/cite` with a result row, or with events as it is made."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response

from faithsum_fast.engine.requests import Recipe, started
from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.methods.rows import UNEXPECTED
from faithsum_fast.methods.tasks import Task
from faithsum_fast.ops.backend import native
from faithsum_fast.results.markup import article
from faithsum_fast.results.page import whole_page
from faithsum_fast.results.summary import Summary
from faithsum_fast.server import streams
from faithsum_fast.server.bodies import form_of, is_form, json_object
from faithsum_fast.server.config import BACKGROUND_TOKENS, MOST_FIELDS
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.service import Job, Service
from faithsum_fast.server.summary_schema import RowRequest, parsed
from faithsum_fast.server.uploads import Uploads

Json = dict[str, Any]


async def answer(service: Service, uploads: Uploads, request: Request, task: Task) -> Response:
    service.require_ready()
    form = await form_of(request) if is_form(request) else None
    given = await asyncio.to_thread(json_object, request.state.body) if form is None else _fields(form)
    if len(given) > MOST_FIELDS:
        raise ApiError(400, f"the request has over {MOST_FIELDS} fields, which is the limit")
    asked, row, keywords = await asyncio.to_thread(parsed, task, given, form is not None)
    if form is not None:
        row = await _with_files(row, form, uploads, asked.encoding, request.state.hold)
    job = Job(service.metrics)
    events = _Events(job)
    recipe, background = await asyncio.to_thread(_start, service, task, row, keywords, events if asked.stream else None)
    speculate = keywords.get("speculate", True)
    service.submit(job, recipe, request.state.cleanup, asked.cache_salt, background, speculate)
    if asked.stream:
        return streams.streamed(events.stream(service, asked), "error")
    return await asyncio.to_thread(streams.whole, _succeeded(service, await job.result()).to_dict())


def _fields(form: FormData) -> Json:
    return {name: value for name, value in form.multi_items() if isinstance(value, str) and value}


async def _with_files(row: Json, form: FormData, uploads: Uploads, encoding: str, hold: Callable[[int], None]) -> Json:
    """One file is the row's document. Several, or a file beside a text, are its `documents`."""
    members: list[Json] = []
    for _, file in form.multi_items():
        if isinstance(file, UploadFile):
            name = file.filename or "file"
            members.append({"id": name, "document": await uploads.text_of(name, await file.read(), encoding)})
            hold(len(members[-1]["document"]))  # a small file can unpack to much text
    if len(members) + ("document" in row) < 2:
        return members[0] | row if members else row
    pasted = [{"id": "text", "document": row.pop("document")}] if "document" in row else []
    return row | {"documents": pasted + members}


def _start(
    service: Service, task: Task, row: Json, keywords: Mapping[str, Any], events: "_Events | None"
) -> tuple[Recipe[Summary], bool]:
    """The recipe, and whether it is long work. It splits and tokenises here, where no step waits for it."""
    try:
        method, text, most = service.method(task, keywords, events), "\n".join(_texts(row)), service.limits.input_tokens
        if service.encoder.exceeds(text, most):
            raise FaithsumError(f"{TOO_LONG}: it has over {most:,} tokens, which is this server's limit")
        # ContextCite reads a document dozens of times.
        repeats = str(keywords.get("attribution")).startswith("contextcite")
        return started(method.recipe(row, 0)), repeats or service.encoder.exceeds(text, BACKGROUND_TOKENS)
    finally:
        native.release_threads()  # idle threads of this one's would slow the engine's kernels


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _succeeded(service: Service, result: Summary) -> Summary:
    if result.error is not None:
        raise ApiError(500, result.error) if result.error.startswith(UNEXPECTED) else FaithsumError(result.error)
    service.metrics.tokens.labels("completion").inc(len(result.token_ids or ()))
    return result


class _Events:
    """A listener that keeps only the latest state. A slow reader gets fewer events, each with more in it."""

    def __init__(self, job: Job) -> None:
        self._job, self._progress, self._text = job, Json(), ""
        self._citations: Sequence[Json] = ()
        self._sent_progress, self._sent_text, self._sent_citations = Json(), "", dict[int, Json]()

    def part(self, result: Summary, done: int, total: int) -> None:
        self._progress = {"done": done, "total": total}
        self._job.touch()

    def text(self, result: Summary, text: str) -> None:
        self._text = text
        self._job.wrote()

    def cited(self, result: Summary, citations: Sequence[Json]) -> None:
        self._citations = [_with_evidence(result, index, each) for index, each in enumerate(citations)]
        self._job.touch()

    async def stream(self, service: Service, asked: RowRequest) -> AsyncIterator[bytes]:
        async for changed in self._job.changes():
            if news := self._news() if changed else streams.HEARTBEAT:
                yield news
        result = _succeeded(service, self._job.handle.result())
        self._text = str(result)
        self.cited(result, result.citations or ())
        yield self._news()
        yield await asyncio.to_thread(_ending, result, asked.html)

    def _news(self) -> bytes:
        citations, text, progress, events = self._citations, self._text, self._progress, []
        if progress != self._sent_progress:
            events.append(streams.event(progress, "progress"))
        if text != self._sent_text:
            start = sum(takewhile(bool, map(str.__eq__, text, self._sent_text)))
            events.append(streams.event({"start": start, "text": text[start:]}, "text"))
        self._sent_progress, self._sent_text = progress, text
        for index, citation in enumerate(citations):
            if citation != self._sent_citations.get(index) and citation["span"][1] <= len(text):
                events.append(streams.event(citation, "citation"))
                self._sent_citations[index] = citation
        return b"".join(events)


def _with_evidence(result: Summary, index: int, citation: Json) -> Json:
    """A stream's reader does not have the result's `spans` yet."""
    spans, places = result.spans or [], result.locations
    evidence = [
        {"span": spans[each], "text": result.sentence(each), **(places[each] if places else {})}
        for each in citation["sources"]
    ]
    return {"index": index, **citation, "evidence": evidence}


def _ending(result: Summary, with_html: bool) -> bytes:
    last = streams.event(result.to_dict(), "result")
    if not with_html:
        return last
    markup = article(result, "r1")
    return streams.event({"article": markup, "page": whole_page(markup)}, "html") + last
